"""The GPU kernels through the real compiler, down to SASS for sm_90a. Nothing runs."""

import functools
import importlib.util
import os
import re

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.bench import report
from mla_jax.bench.child import in_child
from mla_jax.bench.gpu_compiler import compile_for_h100
from mla_jax.cli.compare import front_op
from mla_jax.partition import cache_specs, weight_specs
from pallas_kernels.gpu.tiling import SHARED_BYTES
from pallas_kernels.operands import nbytes
from tests.kernels.ptx import (
    assert_cluster_exchange_is_fenced,
    assert_shared_reads_end_before_writes,
    assert_wgmma_is_waited_for,
)
from tests.shapes import MODELS, V3, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import BF16, F16, F32, FP8, HAS_GPU_KERNELS, INT8, SMALL_V3, SMALL_V4, sampled

pytestmark = [
    pytest.mark.extras,
    pytest.mark.gpu_kernels,
    pytest.mark.skipif(
        not HAS_GPU_KERNELS
        or not (importlib.util.find_spec("jax_cuda13_plugin") or os.environ.get("CI")),
        reason="needs JAX 0.11.2 and the gpu-compiler extra",
    ),
]
TENSOR_OPS = {"int8": "IGMMA", "int8_static": "IGMMA", "fp8": "QGMMA"}  # else HGMMA


def compile_(op, *arguments, donate=()):
    """Under automatic choice. Every kernel is held to the limits that they all share."""
    program = in_child(compile_for_h100, op, *arguments, donate=donate)
    for kernel in program.kernels:
        assert (kernel.architecture, kernel.spilled_bytes) == ("sm_90a", 0), kernel.name
        assert kernel.shared_bytes <= SHARED_BYTES
        assert_wgmma_is_waited_for(kernel.ptx)
        assert_shared_reads_end_before_writes(kernel.ptx)
        if re.search(r"_c[2-8]", kernel.name):
            assert_cluster_exchange_is_fenced(kernel.ptx)
    return program


def test_the_checks_of_the_ptx_notice_each_missing_wait_and_fence():
    program = assert_front(MODELS["v4"], "int8", 8)
    (ptx,) = (kernel.ptx for kernel in program.kernels if "heads" in kernel.name)
    for check, needed, count in [
        (assert_wgmma_is_waited_for, r"wgmma\.wait_group[^;]*;", 3),
        (assert_cluster_exchange_is_fenced, r"fence\.(acq_rel.cluster|proxy.async.global);", 3),
    ]:
        found = list(re.finditer(needed, ptx))
        assert len(found) == count
        faults = [ptx[: match.start()] + ptx[match.end() :] for match in found]
        for fault in [*faults, re.sub(needed, "", ptx)]:
            with pytest.raises(AssertionError, match="wgmma|not fenced"):
                check(fault)


@pytest.mark.parametrize("model", ["v3-16-heads", "v4"])
def test_the_scan_for_duplicate_slots_cannot_overwrite_the_row(model):
    """From 128 tokens that scan reduces across warps, through shared memory."""
    program = assert_front(MODELS[model], "int8", 300)
    (ptx,) = (kernel.ptx for kernel in program.kernels if "finish" in kernel.name)
    without_fix = re.sub(r"fence\.proxy\.async[^;]*;[^;]*?bar\.sync[^;]*;", "", ptx)
    with pytest.raises(AssertionError, match="follows a read with no barrier"):
        assert_shared_reads_end_before_writes(without_fix)


def tensor_ops(program, name):
    (kernel,) = (kernel for kernel in program.kernels if name in kernel.name)
    return set(kernel.tensor_ops)


def assert_front(config, quant, tokens, layout="rows", dtype=BF16, x_dtype=BF16):
    cache, table = cache_shapes(config, layout, dtype), spec((tokens, config.qk_rope_head_dim), F32)
    weights = weight_shapes(config, quant, input_norm=quant is not None, dtype=x_dtype)
    x, slots = spec((tokens, config.hidden_size), x_dtype), spec((tokens,), jnp.int32)
    program = compile_(front_op(weights), x, weights, table, table, cache, slots, donate=(4,))
    assert program.launches == len(program.kernels) <= 4
    assert program.aliased_bytes >= nbytes(cache)
    product = TENSOR_OPS.get(quant, "HGMMA")
    assert tensor_ops(program, "down") == {product}
    assert tensor_ops(program, "heads") == {product, "HGMMA"}  # absorption and RoPE are 16-bit
    return program


@sampled(
    3,
    model=MODELS,
    quant=["int8", "fp8", "fp8_block", None],
    tokens=[1, 32, 4096],
    always=("quant", "int8"),
)
def test_preprocess_and_prolog(model, quant, tokens):
    config = MODELS[model]
    program = assert_front(config, quant, tokens)
    assert program.temporary_bytes < tokens * config.num_attention_heads * 512 * 2


@pytest.mark.parametrize(
    ("config", "quant", "tokens", "options"),
    [
        (mla.preset("glm-4.7-flash"), "int8_static", 13, ("nz", INT8)),
        # Eight blocks share a head, and swap more sums than a tensor map can carry.
        (mla.preset("deepseek-v4", num_attention_heads=16), "int8", 40, ("rows", BF16)),
        pytest.param(
            mla.preset("deepseek-v2-lite"), None, 77, ("split", F16, F16), marks=pytest.mark.slow
        ),
        pytest.param(
            mla.preset("minicpm3"), "fp8", 1025, ("transposed", FP8), marks=pytest.mark.slow
        ),
        pytest.param(SMALL_V3, "fp8_block", 9, ("packed", BF16), marks=pytest.mark.slow),
        pytest.param(SMALL_V4, "int8", 300, ("nz", BF16), marks=pytest.mark.slow),
    ],
)
def test_other_models_and_layouts(config, quant, tokens, options):
    assert_front(config, quant, tokens, *options)


@sampled(4, quant=["int8", "fp8", "fp8_block", None], tokens=[1, 32, 4096])
def test_quant_matmul(quant, tokens):
    projection = jax.eval_shape(lambda w: mla.quantize(w, quant), spec((7168, 16384), BF16))
    program = compile_(mla.quant_matmul, spec((tokens, 16384), BF16), projection)
    assert program.launches == (2 if quant in ("int8", "fp8") else 1)
    assert tensor_ops(program, "quant_matmul") == {TENSOR_OPS.get(quant, "HGMMA")}


@pytest.mark.parametrize(
    ("layout", "dtype", "tokens"),
    [("rows", BF16, 1), ("rows", FP8, 32), ("rows", BF16, 4096), ("transposed", BF16, 5003)],
)
def test_write_cache(layout, dtype, tokens):
    cache = cache_shapes(V3, layout, dtype)
    row = [spec((tokens, width), BF16) for width in cache.widths]
    program = compile_(mla.write_cache, cache, *row, spec((tokens,), jnp.int32), donate=(0,))
    assert (program.launches, len(program.kernels)) == (2, 1)  # XLA joins and encodes the row
    assert program.aliased_bytes >= nbytes(cache)
    assert program.temporary_bytes <= tokens * 640 * 2 + 1024


def test_reshape_and_cache_past_2_to_the_31_elements():
    key, cache = spec((32, 8, 128), BF16), spec((140_000, 16, 8, 128), BF16)
    arguments = key, key, cache, cache.update(), spec((32,), jnp.int32)
    program = compile_(mla.reshape_and_cache, *arguments, donate=(2, 3))
    assert (program.launches, program.temporary_bytes) == (2, 0)
    assert program.aliased_bytes == 2 * nbytes(cache)


@pytest.mark.parametrize(
    ("heads", "tokens", "options"),
    [
        *((heads, tokens, ("rows", BF16)) for heads in (128, 16) for tokens in (1, 32, 4096)),
        (20, 13, ("rows", FP8)),
        (5, 4096, ("split", INT8)),
    ],
    ids=str,
)
def test_paged_attention(heads, tokens, options):
    cache = cache_shapes(V3, *options)
    q = [spec((tokens, heads, width), BF16) for width in cache.widths]
    op = functools.partial(mla.paged_attention, sm_scale=0.1)
    program = compile_(op, *q, cache, *batch_shapes(min(tokens, 32), 1024))
    assert tensor_ops(program, "mla_attention") == {"HGMMA"}
    assert program.launches <= 9  # XLA reads the batch's description, and merges the splits
    # The splits' partial results are bounded by the SMs, whatever the batch and the cache.
    assert program.temporary_bytes <= (18e6 if tokens < 4096 else nbytes(q) / 20)
    splits = int(re.search(r"_s(\d+)", program.kernels[0].name)[1])
    assert tokens > 1 or splits * 2 * -(-heads // 64) >= 132


def layer_on_a_shard(x, weights, cache, *batch):
    mesh = jax.sharding.get_abstract_mesh()
    parallel = {"weights": weight_specs(weights, "gpu"), "cache": cache_specs(cache, None)}

    def step(*arguments):
        result = mla.attention_layer(*arguments)
        return jax.lax.psum(result.out, "gpu"), result.cache

    in_specs = (jax.P(), *parallel.values(), *[jax.P()] * 3)
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=in_specs, out_specs=(jax.P(), parallel["cache"])
    )
    return mapped(x, weights, cache, *batch)


def test_the_layer_inside_a_shard_map():
    config = MODELS["v3-16-heads"]
    cache, weights = cache_shapes(config, "rows"), weight_shapes(config, "int8")
    arguments = spec((8, 7168), BF16), weights, cache, *batch_shapes(8, 64)
    program = compile_(layer_on_a_shard, *arguments, donate=(2,))
    assert len(program.kernels) == 6
    assert program.aliased_bytes >= nbytes(cache)


@sampled(1, model=["v3-16", "v3", "v4"], tokens=[1, 32])
def test_decode_spreads_over_the_sms_and_reads_each_weight_once(model, tokens):
    found = in_child(report.measure, "h100", model, tokens, "int8")
    assert found["moved_bytes"] <= 1.1 * found["floor_bytes"]
    matmuls = [count for name, count in found["blocks"].items() if re.search("down|heads", name)]
    assert len(matmuls) == 2 and min(matmuls) >= 100


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_copy_pages_leaves_the_rest_where_it_is(dtype):
    cache, pairs = cache_shapes(V3, "rows", dtype, num_layers=4), spec((8,), jnp.int32)
    program = compile_(mla.copy_pages, cache, pairs, pairs, donate=(0,))
    assert program.aliased_bytes >= nbytes(cache)
    assert program.temporary_bytes <= 4e6
