"""Attention and the whole layer through the real TPU compiler. Nothing runs."""

import functools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.tools.bench.tpu_compiler import compile_for, instructions, kernels, other_ops
from pallas_kernels.common.records import nbytes
from tests.chips import CHIPS, largest_array
from tests.interpret.tpu.fingerprints import DENSE_GLM
from tests.shapes import V3, batch_shapes, cache_shapes, spec, stacked_shapes, weight_shapes
from tests.support import BF16, F32, FP8, INT8, changed, sampled


def compile_attention(chip, heads, tokens, sequences, keys, cache, dtype=BF16, **options):
    q = [spec((tokens, heads, width), dtype) for width in cache.widths]
    op = functools.partial(mla.paged_attention, sm_scale=0.1, **options)
    return compile_for(chip, op, *q, cache, *batch_shapes(sequences, keys // cache.page_size))


def assert_one_launch_in_place(executable, heads, tokens):
    """As a program's own argument, q_rope may come in another order and be copied."""
    assert len(kernels(executable)) == 1
    assert executable.memory_analysis().temp_size_in_bytes <= tokens * max(heads, 32) * 2560 + 1e6


@sampled(4, chip=CHIPS, heads=[128, 16], batch=[(128, 128, 32_768), (4096, 1, 131_072)])
def test_long_contexts(chip, heads, batch):
    tokens, sequences, keys = batch
    executable = compile_attention(chip, heads, tokens, sequences, keys, cache_shapes(V3))
    assert_one_launch_in_place(executable, heads, tokens)


@pytest.mark.parametrize(
    ("layout", "dtype", "options"),
    [
        ("packed", FP8, {}),
        ("packed", FP8, {"packing": 32}),
        ("packed", BF16, {"page_size": 16}),
        ("rows", BF16, {}),
        ("transposed", FP8, {}),
        ("split", INT8, {}),
        ("nz", INT8, {}),
    ],
    ids=str,
)
@sampled(1, chip=["v7x", "v5e"])
def test_other_caches(chip, layout, dtype, options):
    cache = cache_shapes(V3, layout, dtype, **options)
    assert_one_launch_in_place(compile_attention(chip, 16, 32, 8, 4096, cache), 16, 32)


@pytest.mark.parametrize(("heads", "tokens", "dtype"), [(1, 1, BF16), (5, 3, BF16), (128, 9, F32)])
def test_odd_sizes(heads, tokens, dtype):
    executable = compile_attention(
        "v5p", heads, tokens, 1, 128, cache_shapes(V3, dtype=dtype), dtype
    )
    assert_one_launch_in_place(executable, heads, tokens)


@pytest.mark.parametrize("implementation", ["tpu", "xla"])
def test_temporaries_ignore_the_context(implementation):
    def temporaries(keys):
        cache = jax.eval_shape(lambda: mla.init_cache(V3, keys // 4, layout="packed"))
        executable = compile_attention(
            "v6e", 16, 32, 32, keys, cache, implementation=implementation
        )
        return executable.memory_analysis().temp_size_in_bytes

    assert temporaries(81_920) <= temporaries(8192) + 1e6


def test_the_limits_of_scalar_memory():
    """The first table is the longest that fits whole, and the second batch the largest."""
    for sequences, context in (232, 131_072), (111_807, 1024):
        assert (
            len(kernels(compile_attention("v5e", 16, 8, sequences, context, cache_shapes(V3)))) == 1
        )
    with pytest.raises(ValueError, match="the lengths of 111,808 sequences do not fit"):
        compile_attention("v5e", 16, 8, 111_808, 1024, cache_shapes(V3), implementation="tpu")


@sampled(2, chip=CHIPS)
def test_a_row_of_the_table_that_outgrows_scalar_memory(chip):
    keys, cache = 250_000 * 128, cache_shapes(V3)
    assert len(kernels(compile_attention(chip, 16, 8, 2, keys, cache, implementation="tpu"))) == 1


@pytest.mark.parametrize(
    ("chip", "name", "quant", "tokens"),
    [
        ("v5e", "deepseek-v2-lite", None, 1),
        ("v5p", "glm-5", "fp8_block", 512),
        ("v7x", "glm-4.7-flash", "fp8", 40),
        ("v7x", "minicpm3", "int8", 300),
    ],
)
def test_the_layer_is_four_launches(chip, name, quant, tokens):
    config = DENSE_GLM if name == "glm-5" else mla.preset(name)
    x, cache = spec((tokens, config.hidden_size), BF16), cache_shapes(config)
    arguments = x, weight_shapes(config, quant), cache, *batch_shapes(8, 64)
    executable = compile_for(chip, mla.attention_layer, *arguments, donate=(2,))
    assert len(kernels(executable)) == 4
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(cache)


@pytest.mark.parametrize(("heads", "tokens"), [(128, 32), (16, 512)])
def test_a_scan_copies_no_cache_weights_or_q(heads, tokens):
    config = changed(V3, num_attention_heads=heads)
    weights = stacked_shapes(weight_shapes(config, "int8"), 8)
    cache = cache_shapes(config, num_layers=8)

    def model(x, weights, cache, *batch):
        def step(carry, layer):
            result = mla.attention_layer(carry[0], weights, carry[1], *batch, layer=layer)
            return (result.out, result.cache), None

        return jax.lax.scan(step, (x, cache), jnp.arange(8))[0]

    arguments = spec((tokens, 7168), BF16), weights, cache, *batch_shapes(32, 64)
    executable = compile_for("v6e", model, *arguments, donate=(2,))
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(cache)
    assert executable.memory_analysis().temp_size_in_bytes <= 4 * tokens * heads * 512 * 2 + 8e6
    # Beside the kernels only x, and vectors for each token, may move.
    moved = [op for op in other_ops(executable) if op.opcode != "while"]
    x_sized = f"bf16[{tokens},7168]"
    assert [
        op for op in moved if largest_array(op) > tokens * 64 and x_sized not in op.result
    ] == []

    by_name = {op.name: op for op in instructions(executable)}

    def source(name):
        op = by_name[name]
        return source(op.operands[0]) if op.opcode in ("bitcast", "get-tuple-element") else op

    (attention,) = (op for op in kernels(executable) if op.name.startswith("mla_attention"))
    q_and_cache = [source(name).name for name in attention.operands[-3:]]
    assert all(name.startswith("mla_preprocess") for name in q_and_cache), q_and_cache
