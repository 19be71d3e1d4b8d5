"""Codes in, codes out and scaled rows, compiled for an H100: what they launch and keep."""

import functools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.ascend import npu_prolog_prepared
from mla_jax.ascend.npu_prolog import caches
from mla_jax.ascend.npu_prolog.cases import mode_options
from mla_jax.ascend.npu_prolog.modes import RowMode, WeightMode
from mla_jax.tools.compare import qkv_op
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import TENSOR_OPS, compile_, on_gpu, tensor_ops
from tests.shapes import MODELS, V3, V4, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import BF16, F32, FP8, INT8, SLOW, changed, sampled

ROWS, E8M0 = "fp8_ds_mla", jnp.dtype(jnp.float8_e8m0fnu)
FLOAT_LAUNCHES = 4


def cache_of(config, dtype):
    return jax.eval_shape(lambda: mla.init_cache(config, 4096, dtype=dtype, layout="rows"))


def step(x, weights, cos, sin, cache, slots, scales, **options):
    return qkv_op(weights)(x, weights, cos, sin, cache, slots, **scales, **options)


def front(config=V3, quant="int8", tokens=32, x=BF16, rows=BF16, scales=None, **options):
    cache, table = cache_of(config, rows), spec((tokens, 64), F32)
    arguments = spec((tokens, config.hidden_size), x), weight_shapes(config, quant), table, table
    arguments += cache, spec((tokens,), jnp.int32), scales or {}
    program = compile_(functools.partial(step, **options), *arguments, donate=(4,))
    assert program.aliased_bytes >= nbytes(cache)
    return program


@sampled(1, case=[("v3", "int8", INT8), ("v3", "fp8", FP8), ("v4", "int8", INT8)])
def test_x_in_codes_saves_a_launch(case):
    model, quant, codes = case
    program = front(MODELS[model], quant, x=codes, scales={"x_scale": spec((32, 1), F32)})
    assert program.launches == len(program.kernels) == FLOAT_LAUNCHES - 1


def product_of_codes(x, projection, scale):
    return mla.quant_matmul(x, projection, x_scale=scale)


def test_a_product_of_codes_is_one_launch():
    projection = jax.eval_shape(lambda w: mla.quantize(w, "int8"), spec((24576, 1536), BF16))
    program = compile_(product_of_codes, spec((32, 1536), INT8), projection, spec((32, 1), F32))
    assert program.launches == len(program.kernels) == 1


@sampled(2, dtype=[FP8, INT8], scales=[{"q_scale": spec((), F32)}, None])
def test_q_in_codes_adds_no_launch_and_no_float_copy(dtype, scales):
    program = front(scales=scales, q_dtype=dtype)
    assert program.launches == len(program.kernels) == FLOAT_LAUNCHES
    assert program.temporary_bytes < 32 * 128 * 64 * 2  # q's smaller part, in floats


@sampled(1, model=["v3", "v4"])
def test_scaled_rows_add_no_launch_and_no_float_copy(model):
    config = MODELS[model]
    program, floats = front(config, rows=ROWS), front(config)
    assert program.launches == len(program.kernels) == floats.launches == FLOAT_LAUNCHES
    assert program.temporary_bytes <= floats.temporary_bytes + 1024


@SLOW
@pytest.mark.parametrize("quant", ["int8", "fp8"])
@pytest.mark.parametrize("scales", [{"q_scale": spec((), F32)}, None], ids=["static", "by head"])
def test_a_long_batch_keeps_no_q_in_floats(quant, scales):
    program = front(quant=quant, tokens=4096, rows=ROWS, scales=scales, q_dtype=FP8)
    assert program.temporary_bytes < 4096 * 128 * 64 * 2


@sampled(1, model=["v3", "v4"], tokens=[32, 256])
def test_mxfp8_is_widened_in_the_kernels(model, tokens):
    program = front(MODELS[model], "mxfp8", tokens, implementation="gpu")
    assert program.launches == len(program.kernels) == FLOAT_LAUNCHES
    assert tensor_ops(program, "down") == tensor_ops(program, "heads") == {"HGMMA"}


@SLOW
def test_mxfp8_is_widened_ahead_for_a_long_batch():
    program = front(V3, "mxfp8", 512)
    assert (program.launches, len(program.kernels)) == (FLOAT_LAUNCHES + 4, FLOAT_LAUNCHES)


@sampled(1, kind=["keys", "V3", "V4"])
def test_a_write_of_scaled_rows_is_one_launch(kind):
    config = {"keys": mla.preset("deepseek-v3.2"), "V3": V3, "V4": V4}[kind]
    cache = cache_of(config, ROWS)
    cache = cache.indexer if kind == "keys" else cache
    latent, *rope = (spec((32, width), BF16) for width in cache.widths)
    arguments = cache, latent, rope[0] if rope else None, spec((32,), jnp.int32)
    program = compile_(mla.write_cache, *arguments, donate=(0,))
    assert program.launches == len(program.kernels) == 1
    assert program.aliased_bytes >= nbytes(cache)


def attend(q_nope, q_rope, cache, q_scale, *batch, **options):
    return mla.paged_attention(
        q_nope, q_rope, cache, *batch, sm_scale=0.1, q_scale=q_scale, **options
    )


@sampled(1, by_head=[True, False], case=[(128, FP8, FP8), (20, INT8, BF16)])
def test_attention_widens_q_in_its_kernel(by_head, case):
    (heads, codes, rows), batch = case, batch_shapes(64, 32)
    q = spec((64, heads, 512), codes), spec((64, heads, 64), BF16 if by_head else codes)
    scale = spec((64, heads, 1) if by_head else (), F32)
    program = compile_(on_gpu(attend), *q, cache_shapes(V3, "rows", rows), scale, *batch)
    assert tensor_ops(program, "mla_attention") == {"HGMMA"}


def npu_step(x, weights, sin, cos, kv_cache, kr_cache, arrays, **options):
    results = npu_prolog_prepared(x, weights, sin, cos, kv_cache, kr_cache, **arrays, **options)
    return [result for result in results if result.size]  # A copy of nothing would count too.


@pytest.mark.parametrize(
    ("modes", "cache_mode", "launches"),
    [
        ((2, 1), "PA_NZ", 5),
        pytest.param((3, 0), "PA_BSND", 4, marks=SLOW),
        pytest.param((3, 1), "PA_BSND", 6, marks=SLOW),
        pytest.param((0, 0), "PA_BSND", 3, marks=SLOW),
        pytest.param((2, 3), "PA_BSND", 4, marks=SLOW),
        pytest.param((3, 3), "PA_BSND", 4, marks=SLOW),
    ],
    ids=str,
)
def test_the_modes_that_vllm_ascend_calls(modes, cache_mode, launches):
    """What XLA launches is in docs/ascend.md."""
    mode, rows = WeightMode(modes[0]), RowMode(modes[1])
    quant = {0: None, 2: "int8", 3: "mxfp8"}[mode]
    weights, table = weight_shapes(V3, quant), spec((32, 64), BF16)
    weights = changed(weights, down=changed(weights.down, keeps_float32=quant is not None))
    stored = [
        spec((4096, 128, 1, n), dtype) for _, n, dtype in caches.stored_fields(V3, mode, rows)
    ]
    arrays = {"cache_index": spec((32,), jnp.int32)}
    if quant is not None:
        arrays["dequant_scale_x"] = spec((32, 1), F32) if mode == 2 else spec((32, 224), E8M0)
    if modes in ((2, 1), (3, 1), (2, 3)):
        arrays["quant_scale_ckv" if rows == 1 else "k_nope_clip_alpha"] = spec((1,), F32)
    options = mode_options(rows) | {"cache_mode": cache_mode, "query_norm_flag": rows != 1}
    x, buffers = spec((32, 7168), mode.down_dtype), [*stored, spec((0,), BF16)][:2]
    op = functools.partial(npu_step, **options)
    program = compile_(op, x, weights, table, table, *buffers, arrays, donate=(4, 5))
    assert tensor_ops(program, "heads") == {"HGMMA", TENSOR_OPS.get(quant, "HGMMA")}
    assert (program.launches, len(program.kernels)) == (launches, 3)
    assert program.aliased_bytes >= nbytes(stored) > 100 * program.temporary_bytes
