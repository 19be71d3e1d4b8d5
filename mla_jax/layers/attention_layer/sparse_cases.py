"""What `check` and `bench` run of `attention_layer` in V3.2."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.layers.attention_layer import reference
from mla_jax.layers.attention_layer.bench_cases import last_tokens, out_and_cache
from mla_jax.models.mla import MlaWeights
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.paged_attention.cases import decode_cost
from mla_jax.runtime.types import BF16
from mla_jax.tools.bench import plain_sparse, workloads
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import (
    PAGE_SIZE,
    SCALED_ROWS,
    SPARSE_BATCH,
    Backend,
    CacheDtype,
    Case,
    Trial,
    full_cache,
    layer_weights,
    normal,
    on_device,
    with_heads,
)
from mla_jax.tuning import limits
from pallas_kernels.common.records import nbytes

_CHUNK = (300, 2400), (1, 9000)


def checks() -> Iterator[Case]:
    config = with_heads(16, "deepseek-v3.2")
    for dtype, name, sequences in ((SCALED_ROWS, "mixed", SPARSE_BATCH), (BF16, "a chunk", _CHUNK)):
        trial = functools.partial(_trial, config, dtype, sequences)
        yield Case(f"attention_layer V3.2, {dtype}, {name}", limits.CODES, trial, is_large=True)


def _trial(
    config: mla.Config,
    dtype: CacheDtype,
    sequences: Sequence[tuple[int, int]],
    seed: int,
    backend: Backend,
) -> Trial:
    """The reference attends to the layer's own selection, which the indexer's cases check."""
    batch, weights = random_batch(sequences, PAGE_SIZE, seed), layer_weights(config, "fp8_block", 0)
    cache = full_cache(config, batch[0].size, dtype, seed, backend.layout)
    x = normal(seed, int(batch[2][-1]) + 1, config.hidden_size)

    def run() -> mla.LayerResult:
        return backend.bind(mla.attention_layer)(x, weights, on_device(cache), *batch)

    page_table, kv_lens, cu_q_lens = batch
    want = reference.attention_layer(
        x, weights, cache, page_table, kv_lens, cu_q_lens, indices=run().indices
    )
    return Trial(lambda: [run().out], [want.out])


def _layer(heads: int, setup: Setup, sequences: int, new_tokens: int) -> Workload:
    config, tokens = with_heads(heads, "deepseek-v3.2"), sequences * new_tokens
    context, (weights, theirs) = max(setup.sparse_context, new_tokens), setup.weights(config)
    assert isinstance(weights, MlaWeights) and weights.indexer is not None
    own, k = weights.indexer, min(config.index_topk or 0, context)
    indices = random_batch([(new_tokens, context)] * sequences, PAGE_SIZE, seed=0)
    cache, pages = setup.caches(config, indices[0].size, is_full=True)
    keys, key_pages = setup.indexer_keys(config, indices[0].size)
    batch = [setup.build(jnp.asarray, array) for array in indices]
    x = setup.normal(tokens, config.hidden_size)
    ours = Call(out_and_cache, (x, weights, dataclasses.replace(cache, indexer=keys), *batch), (2,))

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


def _decode(heads: int, setup: Setup, sequences: int) -> Workload:
    return _layer(heads, setup, sequences, 1)


def _chunk(setup: Setup, tokens: int) -> Workload:
    return _layer(128, setup, 1, tokens)


BENCHMARKS = {
    "sparse-layer": Benchmark(functools.partial(_decode, 128), "sequences", is_modelled=False),
    "sparse-layer-16": Benchmark(functools.partial(_decode, 16), "sequences", is_modelled=False),
    "sparse-chunk": Benchmark(_chunk, "prompt", is_modelled=False),
}
