"""Preprocess and prolog through the real TPU compiler, at production shapes. Nothing runs."""

import functools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax import ascend
from mla_jax.models.presets import PRESETS
from mla_jax.tools.bench.tpu_compiler import compile_for, kernels, other_ops
from mla_jax.tools.cases import with_float_inputs
from mla_jax.tools.compare import qkv_op
from pallas_kernels.common.records import nbytes
from tests.chips import CHIPS, largest_array
from tests.ops.ascend import golden
from tests.shapes import MODELS, V3, V4, cache_shapes, spec, stacked_shapes, weight_shapes
from tests.support import BF16, F32, FP8, INT8, SLOW, SMALL_V3, changed, sampled


def compile_front(chip, weights, tokens, cache, dtype=BF16, **options):
    """Under automatic choice, unless the options name the kernel."""
    config, table = weights.config, spec((tokens, weights.config.qk_rope_head_dim), F32)
    slots = None if cache is None else spec((tokens,), jnp.int32)
    arguments = spec((tokens, config.hidden_size), dtype), weights, table, table, cache, slots
    op = functools.partial(qkv_op(weights), **options)
    # A cache of three axes must keep the layout that it came with.
    pin_q = cache is None or cache.arrays[0].ndim != 3
    return compile_for(chip, op, *arguments, donate=(4,), pin_q=pin_q)


def assert_one_lean_launch(executable, tokens, cache):
    assert len(kernels(executable)) == 1
    # Only slots, a RoPE table or a column of scales may move: never weights, the cache or q.
    assert len(other_ops(executable)) <= 3
    assert all(largest_array(op) <= tokens * 64 for op in other_ops(executable))
    assert not any("bf16[" in op.result or "s8[" in op.result for op in other_ops(executable))
    memory = executable.memory_analysis()
    assert memory.alias_size_in_bytes >= nbytes(cache)
    assert memory.temp_size_in_bytes <= 16e6


@sampled(12, chip=CHIPS, model=MODELS, quant=["int8", None], tokens=[1, 8, 32, 512, 4096])
def test_one_launch(chip, model, quant, tokens):
    cache = cache_shapes(MODELS[model])
    executable = compile_front(chip, weight_shapes(MODELS[model], quant), tokens, cache)
    assert_one_lean_launch(executable, tokens, cache)


@sampled(4, chip=CHIPS, model=["v3", "v4"], quant=["fp8_block", "fp8"], tokens=[1, 4096])
def test_fp8_is_one_launch_too(chip, model, quant, tokens):
    test_one_launch(chip, model, quant, tokens)


@sampled(2, chip=["v5e", "v7x"], quant=["fp8", "int8"], tokens=[1, 512])
def test_8_bit_weights_with_float_inputs(chip, quant, tokens):
    weights, cache = with_float_inputs(weight_shapes(V3, quant)), cache_shapes(V3)
    executable = compile_front(chip, weights, tokens, cache, implementation="tpu")
    assert_one_lean_launch(executable, tokens, cache)


@sampled(
    6,
    chip=["v5e", "v7x"],
    name=["deepseek-v2-lite", "deepseek-v4-pro", "kimi-k2", "glm-5", "glm-4.7-flash", "minicpm3"],
    case=[("int8_static", 5), (None, 1025)],
)
def test_other_presets(chip, name, case):
    """On the chips with the most VMEM and the least. The remaining presets repeat these shapes."""
    quant, tokens = case
    weights, cache = (
        weight_shapes(PRESETS[name], quant, input_norm=True),
        changed(cache_shapes(PRESETS[name]), indexer=None),  # Marking its keys is another write.
    )
    assert_one_lean_launch(compile_front(chip, weights, tokens, cache), tokens, cache)


@pytest.mark.parametrize("config", [V3, V4], ids=["v3", "v4"])
@pytest.mark.parametrize(
    "options", [{"dtype": FP8}, {"dtype": FP8, "packing": 32}, {"packing": 32}], ids=str
)
@pytest.mark.parametrize("chip", ["v6e", "v7x"])
def test_engines_caches_are_fused_too(chip, options, config):
    cache = cache_shapes(config, **options)
    assert_one_lean_launch(compile_front(chip, weight_shapes(config, "int8"), 32, cache), 32, cache)


@pytest.mark.parametrize(
    ("layout", "dtype"), [("rows", BF16), ("transposed", FP8), ("split", INT8), ("nz", BF16)]
)
def test_other_layouts_take_a_launch_an_array(layout, dtype):
    cache = cache_shapes(V3, layout, dtype)
    executable = compile_front("v7x", weight_shapes(V3, "int8"), 32, cache)
    assert len(kernels(executable)) == 1 + len(cache.arrays)
    assert executable.memory_analysis().temp_size_in_bytes <= 16e6


@pytest.mark.parametrize("chip", ["v5e", "v7x"])
def test_the_hand_over_to_an_engine(chip):
    options = dict(head_major=True, return_q_latent=True, kv_dtype=FP8, kv_scale=0.1)
    executable = compile_front(chip, weight_shapes(V3, "int8"), 512, None, **options)
    assert len(kernels(executable)) == 1
    assert all(largest_array(op) <= 512 * 64 for op in other_ops(executable))


@pytest.mark.parametrize(
    ("config", "weight_dtype", "tokens"),
    [pytest.param(V3, F32, 512, marks=SLOW), (V3, BF16, 8), (V4, F32, 8)],
)
def test_float32_fits_the_smallest_vmem(config, weight_dtype, tokens):
    weights = weight_shapes(config, None, dtype=weight_dtype)
    assert (
        len(kernels(compile_front("v5p", weights, tokens, cache_shapes(config, dtype=F32), F32)))
        == 1
    )


@pytest.mark.parametrize("chip", ["v5e", "v7x"])
def test_stacked_weights_of_narrow_widths(chip):
    """The last group of heads is short, and neither it nor the q rank fills whole tiles."""
    config = changed(SMALL_V3, num_attention_heads=11, hidden_size=272, q_lora_rank=144)
    weights = stacked_shapes(weight_shapes(config, "int8"), 2)
    assert len(kernels(compile_front(chip, weights, 5, cache_shapes(config), layer=1))) == 1


def test_a_very_long_prefill():
    executable = compile_front(
        "v6e", weight_shapes(MODELS["v3-16-heads"], "int8"), 300_000, cache_shapes(V3)
    )
    assert len(kernels(executable)) == 1


@pytest.mark.parametrize("cache_mode", ["kvcache", "krope_ctkv", "int8_nzcache", "nzcache"])
@pytest.mark.parametrize("chip", ["v6e", "v7x"])
def test_ascend_caches_stay_in_place(chip, cache_mode):
    dtypes = INT8 if cache_mode == "int8_nzcache" else BF16, BF16
    caches = list(map(spec, golden.cache_shapes(cache_mode, 4096, 512, 64), dtypes))

    def step(*arguments):
        scales = {"ctkv_scale": 0.1, "q_nope_scale": jnp.ones(128)}
        return ascend.preprocess_prepared(*arguments, **scales, cache_mode=cache_mode)

    table, weights = spec((8, 64), BF16), weight_shapes(V3, "int8_static")
    arguments = spec((8, 7168), BF16), weights, table, table, *caches, spec((8,), jnp.int32)
    executable = compile_for(chip, step, *arguments, donate=(4, 5))
    assert kernels(executable)[0].name.startswith("mla_preprocess")
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(caches)
    assert executable.memory_analysis().temp_size_in_bytes <= 16e6


@sampled(
    4,
    chip=CHIPS,
    quant=(None, "int8", "fp8", "fp8_block"),
    case=[(1, (7168, 16384)), (4096, (2112, 7168))],
)
def test_quant_matmul(chip, quant, case):
    tokens, shape = case
    projection = jax.eval_shape(lambda w: mla.quantize(w, quant), spec(shape, BF16))
    executable = compile_for(chip, mla.quant_matmul, spec((tokens, shape[1]), BF16), projection)
    assert len(kernels(executable)) == 1
    assert all(largest_array(op) <= tokens * shape[0] for op in other_ops(executable))
