"""The GPU kernels through the real compiler, down to SASS for sm_90a. Nothing runs."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from benchmarks.gpu_traffic import count_traffic
from benchmarks.kernels import measure, measure_yardstick
from benchmarks.sass import parse
from mla_jax.cache.sharding import cache_specs
from mla_jax.tools.bench import report
from mla_jax.tools.cases import with_float_inputs
from mla_jax.tools.catalog import BENCHMARKS
from mla_jax.tools.compare import qkv_op
from mla_jax.tools.workers import in_child
from pallas_kernels.common.records import nbytes
from pallas_kernels.gpu.limits import WIDEN_AHEAD_TOKENS
from tests.compile.gpu.programs import TENSOR_OPS, compile_, on_gpu, tensor_ops
from tests.compile.gpu.ptx import (
    assert_cluster_exchange_is_fenced,
    assert_memory_is_touched_after_the_wait,
    assert_shared_reads_end_before_writes,
    assert_vector_loads_may_be_aligned,
    assert_wgmma_is_waited_for,
)
from tests.shapes import (
    MODELS,
    NO_ROPE,
    V3,
    batch_shapes,
    cache_shapes,
    spec,
    stacked_shapes,
    weight_shapes,
)
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    SLOW,
    SMALL_V3,
    SMALL_V4,
    changed,
    sampled,
    targeting,
)


def test_the_checks_of_the_ptx_notice_each_missing_wait_and_fence():
    program = assert_front(MODELS["v4"], "int8", 8)
    (ptx,) = (kernel.ptx for kernel in program.kernels if "heads" in kernel.name)
    for check, needed, count in [
        (assert_wgmma_is_waited_for, r"wgmma\.wait_group[^;]*;", 2),
        (assert_cluster_exchange_is_fenced, r"fence\.(acq_rel.cluster|proxy.async.global);", 3),
    ]:
        found = list(re.finditer(needed, ptx))
        assert len(found) == count
        faults = [ptx[: match.start()] + ptx[match.end() :] for match in found]
        for fault in [*faults, re.sub(needed, "", ptx)]:
            with pytest.raises(AssertionError, match="wgmma|not fenced"):
                check(fault)


def test_the_check_of_alignment_notices_an_odd_offset():
    assert_vector_loads_may_be_aligned("ld.global.v2.b32 {%r1, %r2}, [%rd1+8];")
    with pytest.raises(AssertionError, match="misaligned"):
        assert_vector_loads_may_be_aligned("ld.global.v2.b32 {%r1, %r2}, [%rd1+4];")


def test_the_check_of_the_sass_notices_a_load_ahead_of_the_wait():
    line = "        /*0010*/                   {} ;\n".format
    wait, load = line("ACQBULK") + line("PREEXIT"), line("LDG.E R2, desc[UR4][R2.64]")
    assert_memory_is_touched_after_the_wait(line("UTMAPF.L2.2D [UR4], [UR6]") + wait + load)
    with pytest.raises(AssertionError, match="LDG.* comes before the wait"):
        assert_memory_is_touched_after_the_wait(load + wait)


@sampled(1, model=["v4", "v3-16-heads"])
def test_the_scan_for_duplicate_slots_cannot_overwrite_the_row(model):
    """From 128 tokens that scan reduces across warps, through shared memory."""
    program = assert_front(MODELS[model], "int8", 300)
    (ptx,) = (kernel.ptx for kernel in program.kernels if "finish" in kernel.name)
    without_fix = re.sub(r"fence\.proxy\.async[^;]*;[^;]*?bar\.sync[^;]*;", "", ptx)
    with pytest.raises(AssertionError, match="follows a read with no barrier"):
        assert_shared_reads_end_before_writes(without_fix)


def is_widened_ahead(quant, tokens):
    return quant == "fp8_block" and tokens >= WIDEN_AHEAD_TOKENS


def projections(weights):
    return [*weights.down.projections, *weights.up.projections]


def assert_front(config, quant, tokens, layout="rows", dtype=BF16, x_dtype=BF16):
    cache, table = cache_shapes(config, layout, dtype), spec((tokens, config.qk_rope_head_dim), F32)
    weights = weight_shapes(config, quant, input_norm=quant is not None, dtype=x_dtype)
    x, slots = spec((tokens, config.hidden_size), x_dtype), spec((tokens,), jnp.int32)
    program = compile_(on_gpu(qkv_op(weights)), x, weights, table, table, cache, slots, donate=(4,))
    # For a long batch, XLA widens each projection's weights in one launch.
    widened = len(projections(weights)) if is_widened_ahead(quant, tokens) else 0
    assert program.launches - widened <= len(program.kernels) <= 4
    assert program.aliased_bytes >= nbytes(cache)
    product = TENSOR_OPS.get(quant, "HGMMA")
    assert tensor_ops(program, "down") == {product}
    absorption = {"HGMMA"} if weights.qkv_op == "mla_preprocess" else set()
    assert tensor_ops(program, "heads") == {product} | absorption
    return program


@sampled(
    5,
    model=MODELS,
    quant=["int8", "fp8", "fp8_block", "fp8_block_w8a8", None],
    tokens=[1, 32, 4096],
)
def test_preprocess_and_prolog(model, quant, tokens):
    config = MODELS[model]
    program = assert_front(config, quant, tokens)
    # Nothing as large as q is kept, but for a decode's sums, of up to eight splits of the inputs.
    split_sums = 8 * tokens * (config.q_lora_rank + 576) * 4 if tokens <= 32 else 0
    widened = sum(2 * p.weight.size for p in projections(weight_shapes(config, quant)))
    others = widened if is_widened_ahead(quant, tokens) else split_sums
    assert program.temporary_bytes < tokens * config.num_attention_heads * 512 * 2 + others


@pytest.mark.parametrize(
    ("config", "quant", "tokens", "options"),
    [
        (mla.preset("glm-4.7-flash"), "int8_static", 13, ("nz", INT8)),
        # The kv row's 576 channels divide by 72, which is no width of an int8 wgmma.
        (V3, "int8", 256, ("rows", BF16)),
        # Eight blocks share a head, and swap more sums than a tensor map can carry.
        (mla.preset("deepseek-v4", num_attention_heads=16), "int8", 40, ("rows", BF16)),
        pytest.param(mla.preset("deepseek-v2-lite"), None, 77, ("split", F16, F16), marks=SLOW),
        pytest.param(mla.preset("minicpm3"), "fp8", 1025, ("transposed", FP8), marks=SLOW),
        pytest.param(mla.preset("deepseek-v4-pro"), "fp8_block", 32, (), marks=SLOW),
        pytest.param(SMALL_V3, "fp8_block", 9, ("packed", BF16), marks=SLOW),
        pytest.param(SMALL_V4, "int8", 300, ("nz", BF16), marks=SLOW),
    ],
)
def test_other_models_and_layouts(config, quant, tokens, options):
    assert_front(config, quant, tokens, *options)


@SLOW
def test_a_large_cluster_s_sums_fit_beside_two_consumers():
    config = mla.preset(
        "deepseek-v4", hidden_size=1024, num_attention_heads=5, q_lora_rank=1536, head_dim=448
    )
    assert_front(config, "fp8", 6599)


@SLOW
def test_a_long_batch_of_int8_queries():
    weights, table = weight_shapes(V3, "int8"), spec((4096, 64), F32)
    weights = changed(weights, up=changed(weights.up, q_code_scale=spec((1, 128 * 512), F32)))
    program = compile_(mla.mla_preprocess, spec((4096, 7168), BF16), weights, table, table)
    assert tensor_ops(program, "heads") == {"IGMMA", "HGMMA"}


@SLOW
def test_a_long_batch_through_a_stack_of_weights_in_blocks():
    weights, table = weight_shapes(V3, "fp8_block_w8a8"), spec((4096, 64), F32)
    stack = stacked_shapes(weights, 4)
    arguments = spec((4096, 7168), BF16), stack, table, table, spec((), jnp.int32)
    assert tensor_ops(compile_(preprocess_of_a_layer, *arguments), "down") == {"QGMMA"}


def preprocess_of_a_layer(x, weights, cos, sin, layer):
    return mla.mla_preprocess(x, weights, cos, sin, layer=layer)


def test_a_long_prolog_on_xla_keeps_q_in_float32_only_once():
    config, table = MODELS["v4"], spec((4096, 64), F32)
    x, weights = spec((4096, config.hidden_size), BF16), weight_shapes(config, "fp8_block")
    op = functools.partial(mla.mla_prolog, implementation="xla")
    program = compile_(op, x, weights, table, table)
    assert program.temporary_bytes <= 1.05 * 4096 * config.num_attention_heads * 512 * 4


@sampled(1, quant=["fp8", "int8"], tokens=[1, 4096])
def test_8_bit_weights_with_float_inputs(quant, tokens):
    weights, table = with_float_inputs(weight_shapes(V3, quant)), spec((tokens, 64), F32)
    program = compile_(
        on_gpu(mla.mla_preprocess), spec((tokens, 7168), BF16), weights, table, table
    )
    assert tensor_ops(program, "down") == tensor_ops(program, "heads") == {"HGMMA"}


@sampled(5, quant=["int8", "fp8", "fp8_block", "fp8_block_w8a8", None], tokens=[1, 32, 4096])
def test_quant_matmul(quant, tokens):
    projection = jax.eval_shape(lambda w: mla.quantize(w, quant), spec((7168, 16384), BF16))
    program = compile_(on_gpu(mla.quant_matmul), spec((tokens, 16384), BF16), projection)
    # One more quantises x. With "fp8_block", it adds up a decode's shares, or widens the weights.
    assert program.launches == (1 if quant is None else 2)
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


def test_a_long_write_sorts_its_slots():
    """No block then reads all of them, so the work grows as a sort's does."""
    cache = cache_shapes(V3, "rows")

    def arguments(tokens):
        rows = [spec((tokens, width), BF16) for width in cache.widths]
        return cache, *rows, spec((tokens,), jnp.int32)

    def bytes_a_token(tokens):
        with targeting("NVIDIA H100", "gpu"):
            jaxpr = jax.make_jaxpr(mla.write_cache)(*arguments(tokens)).jaxpr
        (launch,) = count_traffic(jaxpr, [False] * len(jaxpr.invars))
        return launch.other_bytes // tokens

    assert bytes_a_token(8192) >= 8192 * 4
    assert bytes_a_token(8193) == bytes_a_token(131_072) == 3 * 4  # its token, and two slots
    program = compile_(mla.write_cache, *arguments(131_072), donate=(0,))
    assert program.aliased_bytes >= nbytes(cache)


def test_reshape_and_cache_past_2_to_the_31_elements():
    key, cache = spec((32, 8, 128), BF16), spec((140_000, 16, 8, 128), BF16)
    arguments = key, key, cache, cache.update(), spec((32,), jnp.int32)
    program = compile_(mla.reshape_and_cache, *arguments, donate=(2, 3))
    assert (program.launches, program.temporary_bytes) == (2, 0)
    assert program.aliased_bytes == 2 * nbytes(cache)


@sampled(1, case=[("fp8_block", BF16), ("int8", FP8)], tokens=[1, 4096])
def test_the_layer_without_rope(case, tokens):
    quant, dtype = case
    cache, weights = cache_shapes(NO_ROPE, "rows", dtype), weight_shapes(NO_ROPE, quant)
    arguments = spec((tokens, 6144), BF16), weights, cache, *batch_shapes(1, 16)
    program = compile_(on_gpu(mla.attention_layer), *arguments, donate=(2,))
    # A call that may hold long chunks leaves absorption out of its preprocess.
    absorption = {"HGMMA"} if tokens == 1 else set()
    assert tensor_ops(program, "heads") == {TENSOR_OPS.get(quant, "HGMMA")} | absorption
    assert tensor_ops(program, "mla_attention") == {"HGMMA"}
    assert program.aliased_bytes >= nbytes(cache)


def layer_on_a_shard(x, weights, cache, *batch):
    mesh = jax.sharding.get_abstract_mesh()
    parallel = {"weights": weights.partition_specs("gpu", 1), "cache": cache_specs(cache, None)}

    def step(*arguments):
        result = mla.attention_layer(*arguments)
        return jax.lax.psum(result.out, "gpu"), result.cache

    in_specs = (jax.P(), *parallel.values(), *[jax.P()] * 3)
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=in_specs, out_specs=(jax.P(), parallel["cache"])
    )
    return mapped(x, weights, cache, *batch)


@SLOW
def test_the_layer_inside_a_shard_map():
    config = MODELS["v3-16-heads"]
    cache, weights = cache_shapes(config, "rows"), weight_shapes(config, "int8")
    arguments = spec((8, 7168), BF16), weights, cache, *batch_shapes(8, 64)
    program = compile_(layer_on_a_shard, *arguments, donate=(2,))
    assert len(program.kernels) == 8
    assert program.aliased_bytes >= nbytes(cache)


def on_shards_of_the_data(op, *arguments):
    """Tokens, sequences and pages are split, so the cache differs between devices."""
    mesh = jax.sharding.get_abstract_mesh()

    def specs(argument):
        if isinstance(argument, mla.Cache):
            return cache_specs(argument, "gpu")
        return jax.P() if isinstance(argument, mla.Weights) else jax.P("gpu")

    in_specs, out_specs = tuple(map(specs, arguments)), jax.P("gpu")
    return jax.shard_map(op, mesh=mesh, in_specs=in_specs, out_specs=out_specs)(*arguments)


def test_a_cache_that_differs_between_devices_is_written_by_the_same_kernel():
    cache = cache_shapes(V3, "rows")
    arguments = cache, *(spec((32, width), BF16) for width in cache.widths), spec((32,), jnp.int32)
    alone, split = (
        compile_(op, *arguments, donate=(0,))
        for op in (mla.write_cache, functools.partial(on_shards_of_the_data, mla.write_cache))
    )
    assert parse(split.kernels[0].sass) == parse(alone.kernels[0].sass)
    assert (split.launches, split.aliased_bytes) == (alone.launches, alone.aliased_bytes)


def test_both_forms_of_the_layer_on_shards_of_the_data():
    config = MODELS["v3-16-heads"]
    cache, weights = cache_shapes(config, "rows"), weight_shapes(config, "int8")
    arguments = spec((512, 7168), BF16), weights, cache, *batch_shapes(8, 64)
    op = functools.partial(on_shards_of_the_data, on_gpu(mla.attention_layer))
    program = compile_(op, *arguments, donate=(2,))
    assert tensor_ops(program, "mla_expanded") == tensor_ops(program, "mla_attention") == {"HGMMA"}
    assert program.aliased_bytes >= nbytes(cache) > 10 * program.temporary_bytes


@sampled(1, model=["v3", "v3-16", "v4"], tokens=[32, 1])
def test_decode_spreads_over_the_sms_and_reads_each_weight_once(model, tokens):
    found, kernels = in_child(measure, report.Row("h100", BENCHMARKS[model], tokens))
    assert found["moved_bytes"] <= 1.1 * found["floor_bytes"]
    _, down, _, heads = kernels
    assert min(down.traffic.blocks, heads.traffic.blocks) >= 100
    assert total(kernels, "other_bytes") <= total(kernels, "weight_bytes") <= found["floor_bytes"]
    # One token is copied as 8 rows, of which 7 are zeros.
    assert total(kernels, "zero_fill_bytes") <= (
        7 * total(kernels, "other_bytes") if tokens < 8 else 0
    )
    # A cluster must wait for what its blocks swap.
    assert total(kernels, "exposed_loads") == (0 if heads.name.endswith("_c1") else 1)


@sampled(1, model=["v3", "v3-16", "v4"])
def test_prefill_keeps_the_tensor_cores_fed(model):
    _, kernels = in_child(measure, report.Row("h100", BENCHMARKS[model], 4096))
    assert total(kernels, "weight_bytes") + total(kernels, "other_bytes") <= 3.3e9
    loops = [loop for kernel in kernels for loop in kernel.loops if not loop.stores]
    assert len(loops) == (3 if model == "v4" else 4)
    for loop in loops:
        assert loop.instructions_a_cycle <= 0.15
        assert loop.barriers == loop.fences == 0


def test_two_slabs_of_fp8_sums_fit_the_registers():
    """They would not if ptxas had both slabs' products in flight, as it likes to."""
    program = assert_front(MODELS["v3"], "fp8", 4096)
    (heads,) = (kernel for kernel in program.kernels if "heads_t256" in kernel.name)
    assert heads.spilled_bytes == 0


def test_the_report_counts_jax_s_matmul_as_its_tiles_imply():
    """Its blocks have 128 x 256 tiles, and a cluster of two shares the weights by multicast."""
    (kernel,) = in_child(measure_yardstick)
    assert kernel.traffic.other_bytes == 4096 * 1536 * 2 * (24576 // 256)
    assert kernel.traffic.weight_bytes == 24576 * 1536 * 2 * (4096 // 256)
    (loop,) = kernel.loops
    assert loop.tensor_cycles == 128 * 128 * 64 * 2 // 4096


def total(kernels, key):
    return sum(getattr(kernel.traffic, key) for kernel in kernels)


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_copy_pages_leaves_the_rest_where_it_is(dtype):
    cache, pairs = cache_shapes(V3, "rows", dtype, num_layers=4), spec((8,), jnp.int32)
    program = compile_(mla.copy_pages, cache, pairs, pairs, donate=(0,))
    assert program.aliased_bytes >= nbytes(cache)
    assert program.temporary_bytes <= 4e6
