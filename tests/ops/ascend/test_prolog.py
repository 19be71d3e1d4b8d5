import functools

import numpy as np
import pytest

import mla_jax as mla
from mla_jax import ascend
from tests.ops.ascend import golden
from tests.support import BF16, F32, SLOW_ON_GPU, assert_same_bytes, token_errors

pytestmark = SLOW_ON_GPU


def uniform(bound, *shape, seed=0):
    return ((np.random.default_rng([seed, *shape]).random(shape, F32) * 2 - 1) * bound).astype(BF16)


@functools.cache
def weights(hidden, rank, heads, width):
    wq_b = uniform(0.1, rank, heads * width).astype(F32)
    scale = np.abs(wq_b).max(0) / 127
    return {
        "wq_a": uniform(0.1, hidden, rank),
        "wq_b": np.rint(wq_b / scale).astype(np.int8),
        "wkv": uniform(0.1, hidden, width),
        "gamma_cq": uniform(1, rank),
        "gamma_ckv": uniform(1, width),
        "wq_b_scale": scale[:, None],
    }


def arguments(tokens, sizes=(256, 64, 2, 128)):
    tables = {"cos": uniform(1, tokens, 64), "sin": uniform(1, tokens, 64, seed=1)}
    return {"x": uniform(1, tokens, sizes[0]), **tables, **weights(*sizes)}


def assert_upstream_close(got, want, atol, rtol):
    got, want = np.asarray(got).astype(F32), want.astype(F32)
    assert got.shape == want.shape
    assert np.isfinite(got).all()
    assert (np.abs(got - want) > atol + rtol * np.abs(want)).sum() <= round(0.005 * got.size)


@pytest.mark.timeout(1800)  # The GPU interpreter takes a minute for every 64 tokens.
@pytest.mark.parametrize("tokens", [4, 16, 512])
def test_upstream_case_c(backend, tokens):
    a = arguments(tokens, (4096, 1024, 64, 512))
    order = "x", "wq_a", "wq_b", "wkv", "cos", "sin", "gamma_cq", "gamma_ckv", "wq_b_scale"
    q, kv, qr, qr_scale = ascend.mla_prolog_quant(*(a[name] for name in order), **backend)
    want_q, want_kv, unrounded, want_scale = golden.prolog(**a, codes=np.asarray(qr))
    # A code may differ from the golden one only where its value lies on a tie.
    assert qr.dtype == np.int8
    assert np.abs(np.asarray(qr) - unrounded).max() < 0.5 + 2e-4
    assert_upstream_close(q, want_q, 1e-4, 2**-7)
    assert_upstream_close(kv, want_kv, 1e-4, 2**-7)
    assert_upstream_close(qr_scale, want_scale, 2.5e-5, 0.005)
    if tokens <= 16 or not backend["interpret"]:
        order = *order[:4], "gamma_cq", "gamma_ckv", "cos", "sin", "wq_b_scale"
        raw = ascend.mla_prolog_v4(*(a[name] for name in order), **backend)
        assert_same_bytes(raw, (q, kv, qr, qr_scale))


def test_other_forms_of_the_same_call():
    a = arguments(8)
    want = ascend.mla_prolog_quant(**a)
    for shape in ((1, -1), (-1,)):
        scale = a["wq_b_scale"].reshape(shape)
        assert_same_bytes(ascend.mla_prolog_v4(**a | {"wq_b_scale": scale}), want)
    tables = {name: a[name][:, None, None] for name in ("cos", "sin")}
    assert_same_bytes(ascend.mla_prolog_quant(**a | tables), want)
    out = mla.mla_prolog(
        a["x"], ascend.prepare_prolog(**weights(256, 64, 2, 128)), a["cos"], a["sin"]
    )
    assert_same_bytes((out.q, out.kv, out.qr, out.qr_scale), want)
    errors = token_errors(ascend.mla_prolog_v4(**a, eps=1.0)[1], want[1])
    assert errors.min() > 0.1 and np.isfinite(errors).all()


def test_wq_b_s_sums_must_fit_int32():
    with pytest.raises(ValueError, match="wq_b has 131072 rows, expected at most 131071"):
        ascend.prepare_prolog(**weights(1, 131_072, 1, 2), rope_head_dim=2)


def test_float_wq_b_has_no_scale():
    a = arguments(8)
    wq_b = (a["wq_b"] * a["wq_b_scale"].T).astype(BF16)
    q, _, qr, qr_scale = ascend.mla_prolog_quant(**a | {"wq_b": wq_b, "wq_b_scale": None})
    assert (qr.dtype, qr_scale) == (BF16, None)
    a |= {"wq_b": wq_b, "wq_b_scale": np.ones(1, F32)}
    _, _, unrounded, step = golden.prolog(**a, codes=np.asarray(qr))
    assert_upstream_close(qr, unrounded * step, 1e-4, 2**-7)
    assert_upstream_close(q, golden.prolog(**a, codes=np.asarray(qr) / step)[0], 1e-4, 2**-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wq_b_scale": None}, "wq_b_scale is None, with int8 wq_b"),
        ({"wq_b_scale": np.ones((2, 128), F32)}, "wq_b_scale has shape"),
        ({"wkv": uniform(1, 128, 256)}, "wkv has shape"),
        ({"wq_b": np.zeros((64, 200), np.int8)}, "wq_b has 200 columns"),
        ({"gamma_cq": uniform(1, 128)}, "gamma_cq has shape"),
        ({"sin": uniform(1, 7, 64)}, "sin has shape"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        ascend.mla_prolog_quant(**arguments(8) | change)
