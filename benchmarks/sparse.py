"""DeepSeek-V3.2: the selection of keys, and the whole layer."""

import dataclasses
import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from benchmarks import plain_sparse
from mla_jax.layers.attention_layer.cases import last_tokens, layer_call
from mla_jax.models.config import indexer_shape
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.ops.paged_attention.cases import decode_cost
from mla_jax.runtime.types import F32
from mla_jax.tools.bench import plain, workloads
from mla_jax.tools.bench.libraries import Jax
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import PAGE_SIZE, with_heads
from pallas_kernels.common.records import nbytes

LONG_CONTEXT = 32_768  # the keys of a sequence in V3.2 and V4, by default


def cases() -> Iterator[Benchmark]:
    yield Benchmark(
        "indexer", selection_workload, "sequences", has_weights=False, is_modelled=False
    )
    for name, heads in (("sparse-layer", 128), ("sparse-layer-16", 16)):
        decode = functools.partial(_layer, heads, new_tokens=1)
        yield Benchmark(name, decode, "sequences", is_modelled=False)
    yield Benchmark("sparse-chunk", _chunk, "prompt", is_modelled=False)


def _chunk(setup: Setup, tokens: int) -> Workload:
    return _layer(128, setup, 1, tokens)


def _layer(heads: int, setup: Setup, sequences: int, new_tokens: int) -> Workload:
    config, tokens = with_heads(heads, "deepseek-v3.2"), sequences * new_tokens
    context = max(setup.context or LONG_CONTEXT, new_tokens)
    weights, theirs = setup.weights(config)
    assert isinstance(weights, MlaWeights) and weights.indexer is not None
    own, k = weights.indexer, min(config.index_topk or 0, context)
    indices, batch = setup.batch([(new_tokens, context)] * sequences)
    cache, pages = setup.caches(config, indices[0].size, is_full=True)
    keys, key_pages = _indexer_keys(setup, config, indices[0].size)
    x = setup.normal(tokens, config.hidden_size)
    ours = layer_call(setup, x, weights, dataclasses.replace(cache, indexer=keys), batch)

    seen = np.arange(context - new_tokens, context) + 1
    selected_bytes, attention = decode_cost(
        setup, config, sequences * int(np.minimum(seen, k).sum())
    )
    matrices = weights.value_up, weights.output, own.q_up, own.k_down, own.head_weights
    operations = workloads.qkv_operations(tokens, weights) + count_operations(tokens, *matrices)
    operations["bfloat16"] += attention + 2 * sequences * int(seen.sum()) * own.q_up.fan_out
    floor_bytes = nbytes(x, x, weights, keys) + min(selected_bytes, nbytes(cache.arrays))
    if new_tokens > 1:  # Plain code would hold every head's score of every key for a whole chunk.
        return Workload(ours, None, floor_bytes, operations, indices)

    tables, slots = last_tokens(setup, config, indices[0], context)
    indexer = setup.build(plain_sparse.plain_indexer, own)
    baseline = functools.partial(
        plain_sparse.decode_layer, k=k, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    arguments = x, theirs, indexer, *tables, (pages, key_pages), slots, *batch[:2]
    return Workload(ours, Call(baseline, arguments, (5,)), floor_bytes, operations, indices)


def selection_workload(setup: Setup, sequences: int) -> Workload:
    """A decode's scores, and the selection from them."""
    config, context = mla.preset("deepseek-v3.2"), setup.context or LONG_CONTEXT
    (heads, width), k = indexer_shape(config) or (0, 0), min(config.index_topk or 0, context)
    indices, batch = setup.batch([(1, context)] * sequences)
    keys, key_pages = _indexer_keys(setup, config, indices[0].size)
    q = setup.normal(sequences, heads, width)
    head_weights = setup.build(lambda values: values.astype(F32), setup.normal(sequences, heads))
    return Workload(
        Call(functools.partial(run_scores, k=k), (q, head_weights, keys, *batch)),
        Call(functools.partial(plain_sparse.select, k=k), (q, head_weights, key_pages, *batch[:2])),
        nbytes(q, keys),
        {"bfloat16": 2 * sequences * context * heads * width},
        indices,
    )


def _indexer_keys(setup: Setup, config: mla.Config, pages: int) -> tuple[mla.Cache, Array]:
    """Ours, and the baselines' in bfloat16. Beside 8-bit rows ours are fp8."""

    def both(keys: Array) -> tuple[mla.Cache, Array]:
        empty, slots = setup.empty(config, pages).indexer, jnp.arange(len(keys))
        assert empty is not None
        flat = plain.encode(Jax(setup.platform), keys, "bfloat16")
        ours = mla.write_cache(empty, keys, None, slots, implementation="xla")
        return ours, flat.reshape(pages, PAGE_SIZE, -1)

    return setup.build(both, setup.normal(pages * PAGE_SIZE, config.index_head_dim or 0))
