"""q in 8 bits, out of preprocess and into attention, and 8-bit rows into `write_cache`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.mla_preprocess.reference import q_codes
from mla_jax.ops.quant_matmul.cpu import narrow_to_fp8
from mla_jax.tools.cases import stack
from tests import reference
from tests.batches import filled, layout_for, queries
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    SMALL_V4,
    SMALL_V32,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    on_host,
    small_weights,
    token_errors,
    used_cache,
)

# A GPU's cluster of two shares each of these heads.
CLUSTERED = changed(SMALL_V3, num_attention_heads=2, q_lora_rank=512, qk_nope_head_dim=64)
NO_ROPE = changed(SMALL_V3, qk_rope_head_dim=0)


@pytest.mark.parametrize(
    ("config", "tokens", "dtype", "scale", "options"),
    [
        (SMALL_V3, 5, FP8, 0.004, {}),
        (CLUSTERED, 5, INT8, None, {}),
        pytest.param(SMALL_V3, 70, FP8, None, {"head_major": True}, marks=SLOW_IN_KERNELS),
        pytest.param(SMALL_V3, 5, INT8, 0.02, {"absorbed": False}, marks=SLOW_IN_KERNELS),
        pytest.param(SMALL_V3, 5, FP8, None, {"absorbed": False}, marks=SLOW_IN_KERNELS),
        pytest.param(NO_ROPE, 5, INT8, 0.01, {}, marks=SLOW_IN_KERNELS),
        pytest.param(NO_ROPE, 5, FP8, None, {}, marks=SLOW_IN_KERNELS),
    ],
    ids=["one scale", "by head", "head-major", "unabsorbed", "both", "no rope", "no rope, by head"],
)
def test_q_is_the_float_q_in_codes(backend, config, tokens, dtype, scale, options):
    """The static scales are small enough to clip."""
    weights, (x, cos, sin) = small_weights(config, None), inputs(config, tokens)
    x[1] = 0
    floats = mla.mla_preprocess(x, weights, cos, sin, **options, **backend)
    got = mla.mla_preprocess(
        x, weights, cos, sin, q_dtype=dtype, q_scale=scale, **options, **backend
    )
    q_nope, q_scale = q_codes(floats.q_nope, dtype, scale)
    q_rope = floats.q_rope if scale is None else q_codes(floats.q_rope, dtype, scale)[0]
    assert_same_bytes((got.q_nope, got.q_rope, got.latent), (q_nope, q_rope, floats.latent))
    assert np.abs(q_nope.astype(F32)).max() >= (127 if dtype == INT8 else 448)
    if scale is not None:
        assert got.q_scale is None
        return
    assert got.q_scale.dtype == F32
    np.testing.assert_allclose(got.q_scale, q_scale, rtol=2e-7)
    zeros = (slice(None), 1) if options.get("head_major") else 1
    assert not q_nope[zeros].astype(F32).any() and (got.q_scale[zeros] > 0).all()


@pytest.mark.refused_on("gpu", "heads of just 16 bytes")
@SLOW_ON_TPU
@pytest.mark.parametrize(
    ("nope", "dtype"),
    [(16, FP8), pytest.param(8, None, marks=pytest.mark.refused_on("tpu", "head width, 8,"))],
    ids=str,
)
def test_heads_that_a_gpu_would_store_over_each_other(backend, nope, dtype):
    """No interpreter shows it: the compiled copy takes a tile's padding along."""
    weights, x = small_weights(changed(SMALL_V3, qk_nope_head_dim=nope), None), normal(5, 256)
    options = dict(absorbed=False, q_dtype=dtype, **backend)
    got = mla.mla_preprocess(x, weights, None, None, head_major=True, **options)
    want = mla.mla_preprocess(x, weights, None, None, **options)
    assert_same_bytes(got.q_nope, want.q_nope.swapaxes(0, 1))


def test_the_cpus_own_rounding_to_fp8_is_the_casts():
    """Every bfloat16, among them all ties and NaN, and the float32 on either side of it."""
    bits = (np.arange(2**16, dtype=np.uint32) << 16)[:, None] + np.uint32([0, 1, 0xFFFF])
    values = bits.view(F32)
    with np.errstate(invalid="ignore"):
        want = np.clip(values, -448, 448).astype(FP8)
    assert_same_bytes(jax.jit(narrow_to_fp8)(values), want)


def test_nan_and_a_missing_layer_show_in_the_scales():
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, 3)
    x[1, 5] = np.nan
    got = mla.mla_preprocess(x, weights, cos, sin, q_dtype=INT8)
    assert np.isnan(got.q_scale).all(axis=(1, 2)).tolist() == [False, True, False]
    stacked = stack([weights, weights])
    got = mla.mla_preprocess(x, stacked, None, None, q_dtype=INT8, layer=jnp.int32(2))
    assert got.q_nope.dtype == INT8 and np.isnan(got.q_scale).all()


def test_a_new_scale_is_no_new_program_and_a_wrong_one_gives_nan(compiles):
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, 3)
    right, zero = jnp.float32(0.1), jnp.float32(0)
    mla.mla_preprocess(x, weights, cos, sin, q_dtype=FP8, q_scale=right)
    compiles.clear()
    got = mla.mla_preprocess(x, weights, cos, sin, q_dtype=FP8, q_scale=zero)
    assert not compiles and np.isnan(np.asarray(got.q_nope).astype(F32)).all()


def coded_queries(config, tokens, dtype, scale):
    q_nope, q_rope = queries(config, tokens)
    sizes = 2.0 ** np.random.default_rng(0).uniform(-2, 1, (*q_nope.shape[:2], 1))
    q_nope, q_scale = q_codes(q_nope * sizes.astype(BF16), dtype, scale)
    return q_nope, q_rope if scale is None else q_codes(q_rope, dtype, scale)[0], q_scale


@pytest.mark.parametrize(
    ("heads", "dtype", "scale", "cache_dtype"),
    [
        (3, FP8, 0.03, FP8),
        pytest.param(72, INT8, None, BF16, marks=SLOW_ON_TPU),
        pytest.param(8, FP8, None, "fp8_ds_mla", marks=SLOW_IN_KERNELS),
    ],
    ids=str,
)
def test_attention_takes_it(backend, heads, dtype, scale, cache_dtype):
    config = changed(SMALL_V3, num_attention_heads=heads)
    cache, batch = filled(config, [(1, 130), (2, 9)], cache_dtype, layout=layout_for(backend))
    *q, q_scale = coded_queries(config, 4, dtype, scale)
    got = mla.paged_attention(*q, cache, *batch, sm_scale=0.2, q_scale=q_scale, **backend)
    want = reference.paged_attention(*q, cache, *batch, sm_scale=0.2, q_scale=q_scale)
    assert got.out.dtype == BF16 and token_errors(got.out, want.out).max() < 4e-3
    np.testing.assert_allclose(got.lse, want.lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("scale", [0.03, None])
def test_with_a_selection_and_sinks(scale):
    cache, batch = filled(SMALL_V32, [(3, 200), (1, 40)])
    *q, q_scale = coded_queries(SMALL_V32, 5, FP8, scale)
    indices = np.random.default_rng(0).integers(0, 40, (5, 24))
    options = dict(sm_scale=0.2, q_scale=q_scale, indices=indices, sinks=normal(3, dtype=F32))
    got = mla.paged_attention(*q, cache, *batch, **options)
    assert (
        token_errors(got.out, reference.paged_attention(*q, cache, *batch, **options).out).max()
        < 4e-3
    )


def test_v4s_q_and_the_dtype_of_the_result():
    cache = mla.write_cache(mla.init_cache(SMALL_V4, 1, dtype=F16), normal(9, 128), None, range(9))
    (codes, scale), batch = q_codes(normal(2, 3, 128), FP8, None), ([[0]], [9], [0, 2])
    got = mla.paged_attention(
        codes, None, cache, *batch, sm_scale=0.1, q_scale=scale, out_dtype=F16
    )
    floats = (codes.astype(F32) * scale).astype(F16)
    assert_same_bytes(got, mla.paged_attention(floats, None, cache, *batch, sm_scale=0.1))


@pytest.mark.parametrize(("dtype", "scale", "most"), [(FP8, 0.02, 6e-2), (INT8, None, 1.5e-2)])
def test_from_preprocess_to_attention(dtype, scale, most):
    """The limits are a little over each quantiser's noise."""
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, 9)

    def attend(**options):
        cache = mla.init_cache(SMALL_V3, 1)
        front = mla.mla_preprocess(x, weights, cos, sin, cache, range(9), **options)
        q_scale = options.get("q_scale") or front.q_scale
        rest = front.cache, [[0]], [9], [0, 9]
        return mla.paged_attention(front.q_nope, front.q_rope, *rest, sm_scale=0.1, q_scale=q_scale)

    assert token_errors(attend(q_dtype=dtype, q_scale=scale).out, attend().out).max() < most


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"q_scale": 0.1}, ValueError, "q_scale was given without q_dtype"),
        ({"q_dtype": BF16}, TypeError, "q_dtype is bfloat16, expected float8_e4m3fn or int8"),
        (
            {"q_dtype": FP8, "q_scale": 0},
            ValueError,
            "q_scale is 0.0, expected finite and positive",
        ),
        ({"q_dtype": FP8, "q_scale": jnp.ones(3)}, ValueError, "q_scale has 3 values, expected 1"),
    ],
)
def test_bad_input_to_preprocess_leaves_the_cache(options, error, message):
    cache = mla.init_cache(SMALL_V3, 1)
    with pytest.raises(error, match=message):
        mla.mla_preprocess(normal(1, 256), small_weights(), None, None, cache, [0], **options)
    assert not cache.arrays[0].is_deleted()


@pytest.mark.parametrize(
    ("dtypes", "options", "error", "message"),
    [
        ((FP8, FP8), {}, ValueError, "q_scale is missing, but q_nope holds float8_e4m3fn codes"),
        ((BF16, BF16), {"q_scale": 0.1}, ValueError, "q_scale was given, but q_nope is bfloat16"),
        ((BF16, BF16), {"out_dtype": F32}, ValueError, "out_dtype was given"),
        ((FP8, BF16), {"q_scale": 0.1}, TypeError, r"q_rope \(with one q_scale\) has dtype bf"),
        ((FP8, FP8), {"q_scale": normal(2, 3, 1)}, TypeError, r"q_rope \(with a q_scale for each"),
        ((FP8, BF16), {"q_scale": normal(3, 2, 1)}, ValueError, r"q_scale has shape \(3, 2, 1\)"),
        ((FP8, BF16), {"q_scale": np.ones((2, 3))}, ValueError, "q_scale has 6 values, expected 1"),
    ],
)
def test_bad_input_to_attention(dtypes, options, error, message):
    q = [part.astype(dtype) for part, dtype in zip(queries(SMALL_V3, 2), dtypes, strict=True)]
    with pytest.raises(error, match=message):
        mla.paged_attention(
            *q, mla.init_cache(SMALL_V3, 1), [[0]], [2], [0, 2], sm_scale=1, **options
        )


@SLOW_ON_GPU
def test_write_cache_takes_the_rows_that_preprocess_encoded(backend):
    weights, (x, cos, sin), slots = small_weights(), inputs(SMALL_V3, 3), [5, 130, 2]
    rows = mla.mla_preprocess(x, weights, cos, sin, kv_dtype=FP8, kv_scale=0.05)
    cache, before = used_cache(SMALL_V3, dtype=FP8, scale=0.05, layout=layout_for(backend))
    want = mla.mla_preprocess(x, weights, cos, sin, jax.tree.map(jnp.array, before), slots).cache
    assert_same_bytes(mla.write_cache(cache, rows.latent, rows.k_rope, slots, **backend), want)


def test_an_int8_cache_takes_its_own_codes():
    cache = mla.init_cache(SMALL_V3, 1, dtype=INT8, scale=0.5)
    rows, before = ((normal(2, 128) * 30).astype(INT8), normal(2, 32)), on_host(cache)
    cache = mla.write_cache(cache, *rows, [0, 1])
    assert_same_bytes(cache, reference.write_cache(before, *rows, [0, 1]))
    np.testing.assert_array_equal(mla.read_cache(cache, [0, 1])[0], rows[0] * 0.5)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(BF16, None), (INT8, 0.1), ("fp8_ds_mla", None)], ids=str
)
def test_another_cache_refuses_codes(dtype, scale):
    cache = mla.init_cache(SMALL_V3, 1, dtype=dtype, scale=scale)
    with pytest.raises(TypeError, match="latent has dtype float8_e4m3fn, expected bfloat16"):
        mla.write_cache(cache, normal(1, 128, dtype=FP8), normal(1, 32, dtype=FP8), [0])
    assert not cache.arrays[0].is_deleted()
