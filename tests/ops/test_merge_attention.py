import jax
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.support import BF16, F16, F32, INT8, assert_close, assert_same_bytes, normal, stages_of


def random_parts(parts, dtype=BF16):
    return normal(parts, 5, 3, 40, dtype=dtype), 2 * normal(parts, 5, 3, dtype=F32)


def assert_matches_reference(out, lse, backend):
    got, (want, want_lse) = (
        mla.merge_attention(out, lse, **backend),
        reference.merge_attention(out, lse),
    )
    assert (got.out.dtype, got.lse.dtype) == (out.dtype, F32)
    assert_close(got.out, want)
    np.testing.assert_allclose(got.lse, want_lse, rtol=1e-6, atol=2e-6)
    return got


def test_it_gives_attention_over_all_keys_in_one_merge_or_two():
    scores, values = 3 * normal(5, 3, 20, dtype=F32).astype(float), normal(20, 8, dtype=F32)

    def attend(keys):
        odds = np.exp(scores[..., keys])
        return odds @ values[keys] / odds.sum(2, keepdims=True), np.log(odds.sum(2))

    def merge(*parts):
        merged = mla.merge_attention(*map(np.stack, zip(*parts, strict=True)))
        return merged.out, merged.lse

    a, b, c = map(attend, (slice(0, 1), slice(1, 13), slice(13, 20)))
    want, want_lse = attend(slice(None))
    for out, lse in (merge(a, b, c), merge(merge(a, b), c)):
        assert_close(out, want)
        np.testing.assert_allclose(lse, want_lse, atol=2e-6)


@pytest.mark.parametrize(("dtype", "parts"), [(BF16, 2), (F16, 3), (F32, 8), (BF16, 33)])
def test_matches_the_reference(backend, dtype, parts):
    assert_matches_reference(*random_parts(parts, dtype), backend)


@pytest.mark.parametrize("offset", [1e4, -1e4, 3e38, -3e38])
def test_an_lse_of_any_size(backend, offset):
    out, lse = random_parts(3, F32)
    assert_matches_reference(out, lse + np.float32(offset), backend)


def test_one_part_comes_back_as_it_was(backend):
    out, lse = random_parts(1)
    assert_same_bytes(mla.merge_attention(out, lse, **backend), (out[0], lse[0]))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_a_part_without_keys_counts_for_nothing(backend, garbage):
    out, lse = random_parts(3)
    out[1], lse[1] = garbage, -np.inf
    out[:, 2, 1], lse[:, 2, 1] = garbage, -np.inf
    got = assert_matches_reference(out, lse, backend)
    assert not got.out[2, 1].any() and got.lse[2, 1] == -np.inf


def test_a_nan_shows_in_its_own_row_alone(backend):
    out, lse = random_parts(3)
    lse[1, 0, 0] = np.nan
    lse[:, 1, 1], lse[2, 1, 1] = -np.inf, np.nan  # The row's other parts have no keys.
    out[0, 2, 2, 7] = np.nan
    out[0, 3, 0, 7], lse[0, 3, 0] = np.nan, -1e4  # This part's weight underflows to zero.
    got = mla.merge_attention(out, lse, **backend)
    is_nan = np.isnan(np.asarray(got.out, F32))
    assert np.argwhere(is_nan.any(2)).tolist() == [[0, 0], [1, 1], [2, 2], [3, 0]]
    assert np.argwhere(np.isnan(got.lse)).tolist() == [[0, 0], [1, 1]]


def test_no_tokens_and_no_parts(backend):
    out, lse = random_parts(2)
    got = mla.merge_attention(out[:, :0], lse[:, :0], **backend)
    assert (got.out.shape, got.lse.shape) == ((0, 3, 40), (0, 3))
    nothing = np.zeros_like(out[0]), np.full_like(lse[0], -np.inf)
    assert_same_bytes(mla.merge_attention(out[:0], lse[:0], **backend), nothing)


def test_vmap_works_and_grad_raises():
    out, lse = random_parts(2, F32)
    got = jax.vmap(mla.merge_attention)(out[None], lse[None])
    assert_close(got.out[0], reference.merge_attention(out, lse)[0])
    with pytest.raises(TypeError, match="inference"):
        jax.grad(lambda out: mla.merge_attention(out, lse).out.sum())(out)


def test_naming_a_kernel_is_no_fallback(backend):
    (stage,) = stages_of(mla.merge_attention, *random_parts(2), **backend).values()
    assert (stage.implementation, stage.is_fallback) == ("xla", False)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"out": normal(5, 3, 40)}, ValueError, r"out has shape \(5, 3, 40\), expected \[parts, "),
        ({"out": [normal(5, 3, 40)] * 2}, TypeError, "out must be an array, got list"),
        ({"out": np.ones((2, 5, 3, 40), INT8)}, TypeError, "out has dtype int8, expected bfloat16"),
        ({"lse": np.ones((2, 3, 5), F32)}, ValueError, r"lse .*\[parts=2, tokens=5, heads=3\]"),
        ({"lse": normal(2, 5, 3)}, TypeError, "lse has dtype bfloat16, expected float32"),
        ({"lse": None}, TypeError, "lse must be an array, got None"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        mla.merge_attention(**dict(zip(("out", "lse"), random_parts(2), strict=True)) | change)
