"""Sparse attention through the real TPU compiler. Nothing runs."""

import functools
import re

import jax
import jax.numpy as jnp

import mla_jax as mla
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.tools.bench.tpu_compiler import compile_for, kernels, other_ops
from pallas_kernels.common.records import nbytes
from tests.chips import CHIPS, largest_array
from tests.interpret.tpu.test_sparse import CONTEXT, ROWS, V32, cache_shapes
from tests.shapes import batch_shapes, spec, weight_shapes
from tests.support import BF16, F32, FP8, sampled


def launches(executable):
    """The names of the kernels, without their sizes. Those in a branch are included."""
    lines = (line for line in executable.as_text().splitlines() if "tpu_custom_call" in line)
    return sorted(re.search(r"%(mla_\w+?)(_t?\d|[. ])", line)[1] for line in lines)


def temporaries(executable):
    return executable.memory_analysis().temp_size_in_bytes


@sampled(4, chip=CHIPS, shape=[(128, CONTEXT), (1, CONTEXT), (3, 1000)], k=[2048, 512, 100])
def test_top_k_is_one_launch_that_copies_no_scores(chip, shape, k):
    def op(scores, lengths):
        return mla.top_k(scores, k, lengths, implementation="tpu")

    executable = compile_for(chip, op, spec(shape, F32), spec(shape[:1], jnp.int32))
    assert len(kernels(executable)) == 1
    assert temporaries(executable) <= 1e6


@sampled(
    4,
    chip=CHIPS,
    keys=[(BF16, 128), (FP8, 128), (FP8, 64), (F32, 16)],
    batch=[(1, 1, 64), (128, 1, 64), (128, 512, 32)],
)
def test_scores_are_one_launch_that_copies_no_keys(chip, keys, batch):
    (dtype, page_size), (tokens, sequences, heads) = keys, batch
    cache = cache_shapes(BF16, page_size, indexer_dtype=dtype).indexer
    q = spec((tokens, heads, 128), BF16), spec((tokens, heads), F32)
    described = batch_shapes(sequences, CONTEXT // page_size)
    op = functools.partial(run_scores, implementation="tpu")
    executable = compile_for(chip, op, *q, cache, *described)
    assert len(kernels(executable)) == 1
    # The table may be flattened and padded, and the scales of short pages laid out afresh.
    assert temporaries(executable) <= 2 * nbytes(described) + nbytes(cache) / 8
    assert all(largest_array(op) < cache.arrays[0].size for op in other_ops(executable))


@sampled(
    4,
    chip=CHIPS,
    cache=[(BF16, 128), (ROWS, 64), (FP8, 128), (BF16, 1)],
    batch=[(1, 1, 128), (128, 1, 16), (32, 32, 128)],
)
def test_a_selection_is_masked_or_gathered_in_place(chip, cache, batch):
    (tokens, sequences, heads), cache = batch, cache_shapes(*cache)

    def op(indices, *arguments):
        return mla.paged_attention(*arguments, sm_scale=0.1, indices=indices, implementation="tpu")

    q = [spec((tokens, heads, width), BF16) for width in cache.widths]
    described = batch_shapes(sequences, CONTEXT // cache.page_size)
    executable = compile_for(chip, op, spec((tokens, 2048), jnp.int32), *q, cache, *described)
    assert launches(executable) == ["mla_attention_gathered", "mla_attention_masked"]
    assert temporaries(executable) <= 2 * nbytes(described) + nbytes(cache.arrays) / 8


@sampled(2, chip=CHIPS)
def test_dense_attention_reads_scaled_rows_in_place(chip):
    cache = cache_shapes(ROWS)
    q = [spec((32, 16, width), BF16) for width in cache.widths]
    op = functools.partial(mla.paged_attention, sm_scale=0.1, implementation="tpu")
    executable = compile_for(chip, op, *q, cache, *batch_shapes(8, 16))
    assert len(kernels(executable)) == 1
    assert temporaries(executable) <= 32 * 32 * 2560 + 1e6


@sampled(2, chip=["v6e", "v7x"], dtype=[BF16, ROWS])
def test_a_long_chunk_of_a_layer_needs_little_memory(chip, dtype):
    """The cache and the indexer's keys each exceed the limit, so neither can have been copied."""
    cache = jax.eval_shape(lambda: mla.init_cache(V32, 16_384, dtype=dtype, layout="packed"))
    assert min(nbytes(cache.arrays), nbytes(cache.indexer)) > 256e6
    x, weights = spec((2048, V32.hidden_size), BF16), weight_shapes(V32, "fp8_block")
    arguments = x, weights, cache, *batch_shapes(1, CONTEXT // 128)
    layer = functools.partial(mla.attention_layer, implementation="tpu")
    executable = compile_for(chip, layer, *arguments, donate=(2,))
    sparse = {"mla_index_scores", "mla_top_k", "mla_attention_masked", "mla_attention_gathered"}
    assert sparse <= set(launches(executable))
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(cache)
    assert temporaries(executable) <= 256e6


@sampled(2, chip=CHIPS, dtype=[BF16, ROWS])
def test_the_default_layer_copies_no_array(chip, dtype):
    """Both the cache and the indexer's keys exceed the limit."""
    cache = jax.eval_shape(lambda: mla.init_cache(V32, 16_384, dtype=dtype, layout="packed"))
    x, weights = spec((8, V32.hidden_size), BF16), weight_shapes(V32, "fp8_block")
    arguments = x, weights, cache, *batch_shapes(8, CONTEXT // 128)
    executable = compile_for(chip, mla.attention_layer, *arguments, donate=(2,))
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(cache)
    assert temporaries(executable) <= 256e6
