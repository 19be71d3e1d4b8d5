"""An x that is quantised already."""

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from mla_jax.ops.quant_matmul.reference import apply, f32, saturate, take_input
from mla_jax.tools.cases import stack
from mla_jax.tools.compare import qkv_op
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    on_host,
    small_weights,
    token_errors,
)

BY_BLOCK = pytest.mark.refused_on("tpu", "TPU kernels do not")
NO_RANK, WIDE_V4 = changed(SMALL_V3, q_lora_rank=None), changed(SMALL_V4, q_lora_rank=128)
SQUARE_V3 = changed(SMALL_V3, qk_nope_head_dim=64)


def any_codes(tokens, width, dtype, columns=1):
    """Their peaks are not the largest code, so to quantise them again would change them."""
    scale = np.random.default_rng(0).uniform(0.01, 0.04, (tokens, columns)).astype(F32)
    return saturate(normal(tokens, width, dtype=F32) * 20, dtype), scale


@pytest.mark.parametrize(
    ("quant", "dtype", "tokens", "columns"),
    [
        ("int8", INT8, 3, 1),
        ("fp8", FP8, 70, 1),
        pytest.param("fp8_block_w8a8", FP8, 13, 2, marks=BY_BLOCK),
        pytest.param("mxfp8", FP8, 8, 8, marks=BY_BLOCK),
    ],
    ids=str,
)
def test_the_matmul_multiplies_the_very_codes(backend, quant, dtype, tokens, columns):
    projection = mla.quantize(normal(64, 256) / 16, quant, bias=normal(64))
    codes, scale = any_codes(tokens, 256, dtype, columns)
    scale = 2 ** np.round(np.log2(scale)) if quant == "mxfp8" else scale
    got = mla.quant_matmul(codes, projection, x_scale=scale, **backend)
    assert got.dtype == BF16
    assert_close(got, apply(codes, scale, projection).astype(BF16))


def test_batch_axes_one_scale_and_another_dtype():
    projection, (codes, scale) = mla.quantize(normal(8, 32), "int8"), any_codes(6, 32, INT8)
    batched = codes.reshape(2, 3, 32), projection
    got = mla.quant_matmul(*batched, x_scale=scale.reshape(2, 3, 1), out_dtype=F32)
    np.testing.assert_allclose(got.reshape(6, 8), apply(codes, scale, projection), rtol=1e-6)
    got = mla.quant_matmul(*batched, x_scale=0.25, out_dtype=F32)
    np.testing.assert_allclose(got.reshape(6, 8), apply(codes, f32(0.25), projection), rtol=1e-6)


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_static_weights_follow_the_scale_that_is_given(quant):
    w, (codes, scale) = normal(8, 32), any_codes(4, 32, INT8 if quant == "int8" else FP8)
    got, want = (
        mla.quant_matmul(codes, mla.quantize(w, quant, **static), x_scale=scale, out_dtype=F32)
        for static in ({"input_scale": 0.07}, {})
    )
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize(
    ("config", "quant", "tokens", "dtype"),
    [
        (SMALL_V3, "int8", 8, BF16),
        pytest.param(SMALL_V4, "fp8", 13, BF16, marks=SLOW_ON_GPU),
        pytest.param(NO_RANK, "int8", 3, BF16, marks=SLOW_IN_KERNELS),
        pytest.param(WIDE_V4, "fp8_block_w8a8", 3, BF16, marks=[BY_BLOCK, SLOW_ON_GPU]),
        pytest.param(SQUARE_V3, "mxfp8", 3, BF16, marks=[BY_BLOCK, SLOW_ON_GPU]),
        pytest.param(
            SMALL_V3, "int8", 3, F16, marks=[pytest.mark.refused_on("tpu", "float16"), SLOW_ON_GPU]
        ),
    ],
    ids=["preprocess", "prolog", "no q rank", "by block", "mxfp8", "float16"],
)
def test_codes_give_what_their_floats_would(backend, config, quant, tokens, dtype):
    weights, (x, cos, sin) = (
        small_weights(config, quant, dtype=dtype),
        inputs(config, tokens, dtype),
    )
    x[1] = 0
    codes, scale = take_input(f32(x), weights.down.kv_down, dtype)
    op, slots = qkv_op(weights), np.arange(tokens)
    cache = mla.init_cache(config, 1, layout="packed", dtype=dtype)
    want = on_host(op(x, weights, cos, sin, cache, slots))
    cache = mla.init_cache(config, 1, layout="packed", dtype=dtype)
    got = op(codes, weights, cos, sin, cache, slots, x_scale=scale, out_dtype=dtype, **backend)
    for name, value in vars(want).items():
        if name != "cache" and value is not None:
            assert getattr(got, name).dtype == value.dtype
            assert_close(getattr(got, name), value, has_codes=True)
            assert name == "qr_scale" or not f32(getattr(got, name))[1].any()
    rows = (mla.read_cache(result.cache, slots)[0] for result in (got, want))
    assert_close(*rows, has_codes=True)


def test_a_stack_of_static_weights_takes_codes():
    def static(seed):
        arrays = random_arrays(jax.random.key(seed), SMALL_V3, BF16, False)
        for name in ("q_a_proj", "kv_a_proj_with_mqa"):
            arrays[name] = mla.quantize(arrays[name], "int8", input_scale=0.03 + seed)
        return mla.make_weights(SMALL_V3, quant="int8", **arrays)

    (codes, scale), (_, cos, sin) = any_codes(3, 256, INT8), inputs(SMALL_V3, 3)
    stacked = stack([static(0), static(1)])
    got = mla.mla_preprocess(codes, stacked, cos, sin, x_scale=scale, layer=1)
    want = mla.mla_preprocess(codes, small_weights(seed=1), cos, sin, x_scale=scale)
    assert token_errors(got.q_nope, want.q_nope).max() < 5e-3


CODES, SCALE = any_codes(2, 256, INT8)


@pytest.mark.parametrize("config", [SMALL_V3, SMALL_V4], ids=["preprocess", "prolog"])
@pytest.mark.parametrize(
    ("x", "options", "weights", "error", "message"),
    [
        (CODES, {}, {}, ValueError, "x_scale is missing, but x holds int8 codes"),
        (
            normal(2, 256),
            {"x_scale": SCALE},
            {},
            ValueError,
            "x_scale was given, but x is bfloat16",
        ),
        (normal(2, 256), {"out_dtype": F32}, {}, ValueError, "out_dtype was given"),
        (CODES, {"x_scale": SCALE, "out_dtype": INT8}, {}, TypeError, "out_dtype is int8"),
        (CODES, {"x_scale": SCALE.T}, {}, ValueError, r"x_scale has shape \(1, 2\), expected"),
        (CODES, {"x_scale": CODES[:, :1]}, {}, TypeError, "x_scale has dtype int8"),
        (CODES, {"x_scale": -1.0}, {}, ValueError, "x_scale is -1.0, expected finite and positive"),
        (
            CODES,
            {"x_scale": SCALE},
            {"quant": "fp8"},
            TypeError,
            "x has dtype int8, expected float8",
        ),
        (CODES, {"x_scale": SCALE}, {"quant": None}, ValueError, "x holds .* weights stay floats"),
        (CODES, {"x_scale": SCALE}, {"quant": "int8_static"}, ValueError, "x holds .* no offset"),
        (CODES, {"x_scale": SCALE}, {"input_norm": True}, ValueError, "x holds .* an input norm"),
        (
            CODES.astype(FP8),
            {"x_scale": SCALE},
            {"quant": "mxfp8"},
            ValueError,
            r"x_scale has shape \(2, 1\), expected \[tokens=2, scales=8\]",
        ),
    ],
)
def test_bad_input_leaves_the_cache(config, x, options, weights, error, message):
    weights, cache = small_weights(config, **weights), mla.init_cache(config, 1)
    with pytest.raises(error, match=message):
        qkv_op(weights)(x, weights, None, None, cache, [0, 1], **options)
    assert not cache.arrays[0].is_deleted()


def test_the_prologs_codes_go_on_to_a_matmul():
    """As they would to an indexer's projection."""
    weights, (x, cos, sin) = small_weights(WIDE_V4, "mxfp8"), inputs(WIDE_V4, 3)
    projection = mla.quantize(normal(32, 128), "mxfp8")
    codes, floats = (mla.mla_prolog(x, weights, cos, sin, float_qr=flag) for flag in (False, True))
    got = mla.quant_matmul(codes.qr, projection, x_scale=codes.qr_scale)
    assert_same_bytes(got, mla.quant_matmul(floats.qr, projection))
