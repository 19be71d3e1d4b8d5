"""Ordinary sizes stay on the TPU kernels, and nothing copies the cache."""

import functools

import jax
import jax.numpy as jnp

import mla_jax as mla
from mla_jax.tools.bench.tpu_compiler import compile_for, kernels, other_ops
from tests.chips import CHIPS, largest_array
from tests.shapes import MODELS, NO_ROPE, V3, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import BF16, FP8, sampled


def assert_no_copy(executable, cache):
    """A copy may lie in VMEM, where it is no temporary, so the ops' own sizes are read."""
    ops = [op for op in other_ops(executable) if op.opcode != "while"]
    assert max(map(largest_array, ops)) < min(array.size for array in cache.arrays) // 4


@sampled(2, chip=CHIPS, heads=(1, 2))
def test_few_heads(chip, heads):
    q = spec((256, heads, 512), BF16), spec((256, heads, 64), BF16)
    attend = functools.partial(mla.paged_attention, sm_scale=0.1, implementation="tpu")
    assert len(kernels(compile_for(chip, attend, *q, cache_shapes(V3), *batch_shapes(4, 32)))) == 1


@sampled(1, chip=CHIPS[::-1])
def test_256_sequences_at_the_whole_context(chip):
    arguments = spec((256, 7168), BF16), weight_shapes(MODELS["v3-16-heads"], "int8")
    cache, layer = cache_shapes(V3), functools.partial(mla.attention_layer, implementation="tpu")
    executable = compile_for(
        chip, layer, *arguments, cache, *batch_shapes(256, 163_840 // 128), donate=(2,)
    )
    assert len(kernels(executable)) == 4
    assert_no_copy(executable, cache)


@sampled(2, chip=CHIPS, tokens=(8, 1024))
def test_the_layer_without_rope(chip, tokens):
    arguments = spec((tokens, 6144), BF16), weight_shapes(NO_ROPE, "fp8_block")
    cache = cache_shapes(NO_ROPE)
    layer = functools.partial(mla.attention_layer, implementation="tpu")
    executable = compile_for(chip, layer, *arguments, cache, *batch_shapes(8, 16), donate=(2,))
    assert len(kernels(executable)) == 4
    assert_no_copy(executable, cache)


@sampled(2, chip=CHIPS, dtype=(BF16, FP8), page_size=(1, 2), num_layers=(None, 3))
def test_the_smallest_pages(chip, dtype, page_size, num_layers):
    scale = 0.1 if dtype == FP8 else None
    cache = jax.eval_shape(
        lambda: mla.init_cache(
            V3, 2**18, page_size, dtype, layout="packed", scale=scale, num_layers=num_layers
        )
    )

    def step(x, weights, cache, *batch):
        layer = None if num_layers is None else 1
        return mla.attention_layer(x, weights, cache, *batch, layer=layer, implementation="tpu")

    arguments = spec((8, 7168), BF16), weight_shapes(MODELS["v3-16-heads"], "int8")
    assert_no_copy(
        compile_for(chip, step, *arguments, cache, *batch_shapes(8, 4096), donate=(2,)), cache
    )


@sampled(
    5,
    layout=("rows", "transposed", "nz", "split", "packed"),
    page_size=(128, 64),
    dtype=(BF16, FP8),
    num_layers=(None, 3),
    tokens=(8, 1000),
)
def test_a_read_copies_no_cache(layout, page_size, dtype, num_layers, tokens):
    """Each array is larger than VMEM, since XLA may prefetch all of one that fits there."""
    cache = cache_shapes(
        V3, layout, dtype, 2**21 // page_size, page_size=page_size, num_layers=num_layers
    )
    read = functools.partial(mla.read_cache, layer=None if num_layers is None else 1)
    executable = compile_for("v6e", read, cache, spec((tokens,), jnp.int32))
    assert executable.memory_analysis().temp_size_in_bytes < 8e6
    assert_no_copy(executable, cache)
