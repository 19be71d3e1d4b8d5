import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.support import (
    BF16,
    F32,
    FP8,
    NO_FLOAT32_ON_GPU,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V4,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    changed,
    inputs,
    small_weights,
    used_cache,
)


@pytest.mark.parametrize(
    ("quant", "dtype", "input_norm", "tokens", "fields"),
    [
        pytest.param(None, F32, True, 5, {}, marks=NO_FLOAT32_ON_GPU),
        pytest.param(None, BF16, False, 9, {"rope_order": "halves"}, marks=SLOW_IN_KERNELS),
        pytest.param("int8", BF16, True, 300, {"num_attention_heads": 10}, marks=SLOW_IN_KERNELS),
        ("int8", BF16, True, 5, {"head_dim": 512, "qk_rope_head_dim": 64}),
        pytest.param(
            "int8_static",
            F32,
            False,
            3,
            {"num_attention_heads": 1, "head_dim": 32},
            marks=[NO_FLOAT32_ON_GPU, SLOW_ON_TPU],
        ),
        ("fp8", BF16, False, 9, {}),
        pytest.param("fp8_block", BF16, True, 4, {"hidden_size": 288}, marks=SLOW_ON_GPU),
        pytest.param(
            "fp8_block", F32, True, 4, {"hidden_size": 288}, marks=[NO_FLOAT32_ON_GPU, SLOW_ON_TPU]
        ),
    ],
)
def test_matches_the_reference(backend, quant, dtype, input_norm, tokens, fields):
    config = changed(SMALL_V4, **fields)
    weights = small_weights(config, quant, dtype=dtype, input_norm=input_norm)
    x, cos, sin = inputs(config, tokens, dtype)
    assert_matches_reference(x, weights, cos, sin, backend)


@pytest.mark.parametrize(
    ("layout", "dtype"), [("packed", FP8), pytest.param("nz", BF16, marks=SLOW_IN_KERNELS)]
)
def test_writes_the_cache(backend, layout, dtype):
    weights, (x, cos, sin) = small_weights(SMALL_V4), inputs(SMALL_V4, 5)
    cache, before = used_cache(SMALL_V4, dtype=dtype, layout=layout)
    slots = [3, 200, -1, 2, 3]
    got = mla.mla_prolog(x, weights, cos, sin, cache, slots, **backend)
    kv = reference.mla_prolog(x, weights, cos, sin).kv
    want = reference.write_cache(before, kv, None, slots)
    rows, no_rope = mla.read_cache(got.cache, slots)
    assert got.kv is None
    assert no_rope is None
    assert_close(rows, reference.read_cache(want, slots)[0], has_codes=True)
    assert_same_bytes(reference.write_cache(got.cache, kv, None, slots), want)


def test_a_zero_row_gives_zeros_and_a_finite_scale(backend):
    x, _, _ = inputs(SMALL_V4, 4)
    x[2] = 0
    got = assert_matches_reference(x, small_weights(SMALL_V4), None, None, backend)
    assert np.isfinite(got.qr_scale).all()
    assert not any(np.asarray(values[2]).any() for values in (got.q, got.kv, got.qr))


def test_no_tokens(backend):
    x, cos, sin = inputs(SMALL_V4, 0)
    got = mla.mla_prolog(x, small_weights(SMALL_V4), cos, sin, **backend)
    shapes = got.q.shape, got.kv.shape, got.qr.shape, got.qr_scale.shape
    assert shapes == ((0, 3, 128), (0, 128), (0, 64), (0, 1))
