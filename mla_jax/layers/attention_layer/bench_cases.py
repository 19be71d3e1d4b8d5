"""What `bench` runs of `attention_layer`."""

import collections
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.cache.batch import make_batch
from mla_jax.cache.host_batch import GivenBatch
from mla_jax.layers.attention_layer import forms
from mla_jax.models.config import head_width
from mla_jax.models.mla import MlaWeights
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.paged_attention.cases import decode_cost
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.tools.bench import plain, workloads
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import PAGE_SIZE, with_heads
from pallas_kernels.common.records import nbytes


def _decode_layer(heads: int, setup: Setup, sequences: int) -> Workload:
    config = with_heads(heads)
    weights, theirs = setup.weights(config)
    assert isinstance(weights, MlaWeights)
    indices = random_batch([(1, setup.dense_context)] * sequences, PAGE_SIZE, seed=0)
    cache, pages = setup.caches(config, indices[0].size, is_full=True)
    batch = [setup.build(jnp.asarray, array) for array in indices]
    x = setup.normal(sequences, config.hidden_size)
    tables, slots = last_tokens(setup, config, indices[0], setup.dense_context)
    key_bytes, attention = decode_cost(setup, config, sequences * setup.dense_context)
    operations = workloads.qkv_operations(sequences, weights)
    operations += count_operations(sequences, weights.value_up, weights.output)
    operations["bfloat16"] += attention
    baseline = functools.partial(
        plain.decode_layer, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    return Workload(
        Call(out_and_cache, (x, weights, cache, *batch), (2,)),
        Call(baseline, (x, theirs, *tables, pages, slots, *batch[:2]), (4,)),
        nbytes(x, x, weights) + key_bytes,
        operations,
        indices,
    )


def last_tokens(
    setup: Setup, config: mla.Config, page_table: np.ndarray, context: int
) -> tuple[tuple[Array, Array], Array]:
    """A decode's RoPE tables and slots. The baselines are given what ours works out itself."""
    tables = setup.build(lambda: mla.rope_tables(config, np.full(len(page_table), context - 1)))
    slots = page_table[:, -1] * PAGE_SIZE + (context - 1) % PAGE_SIZE
    return tables, setup.build(jnp.asarray, slots)


def out_and_cache(
    x: Array,
    weights: mla.Weights,
    cache: mla.Cache,
    page_table: Array,
    kv_lens: Array,
    cu_q_lens: Array,
    implementation: str | None = None,
) -> tuple[Array, mla.Cache]:
    result = mla.attention_layer(
        x, weights, cache, page_table, kv_lens, cu_q_lens, implementation=implementation
    )
    return result.out, result.cache


def _prompt(heads: int, setup: Setup, tokens: int) -> Workload:
    """Attention alone, from q as it is projected to each head's values."""
    config = with_heads(heads)
    weights, _ = setup.weights(config)
    assert isinstance(weights, MlaWeights) and weights.value_up is not None
    indices = random_batch([(tokens, tokens)], PAGE_SIZE, seed=0)
    cache, pages = setup.caches(config, indices[0].size, is_full=True)
    batch = GivenBatch(*(setup.build(jnp.asarray, array) for array in indices))
    absorb, value_up = weights.up.absorb, weights.value_up
    q = setup.normal(tokens, heads, head_width(config))
    parts = setup.build(lambda q: tuple(jnp.split(q, [absorb.shape[1]], axis=2)), q)
    baseline = functools.partial(
        plain.prefill_attention, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    return Workload(
        Call(_attend_to_prompt, (parts, weights, cache, batch)),
        Call(baseline, (q, absorb, value_up, pages, batch.page_table)),
        nbytes(q, absorb, value_up, pages) + tokens * heads * value_up.shape[1] * 2,
        _prompt_operations(weights, tokens),
        indices,
    )


def _prompt_layer(heads: int, setup: Setup, tokens: int) -> Workload:
    config = with_heads(heads)
    weights, theirs = setup.weights(config)
    assert isinstance(weights, MlaWeights)
    indices = random_batch([(tokens, tokens)], PAGE_SIZE, seed=0)
    cache, pages = setup.caches(config, indices[0].size, is_full=False)
    batch = [setup.build(jnp.asarray, array) for array in indices]
    x, positions = setup.normal(tokens, config.hidden_size), np.arange(tokens, dtype=np.int32)
    tables = setup.build(lambda: mla.rope_tables(config, positions))
    slots = indices[0][0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    matrices = *weights.down.projections, *weights.up.projections, weights.output
    baseline = functools.partial(
        plain.prefill_layer, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    return Workload(
        Call(out_and_cache, (x, weights, cache, *batch), (2,)),
        Call(
            baseline, (x, theirs, *tables, pages, setup.build(jnp.asarray, slots), batch[0]), (4,)
        ),
        nbytes(x, x, weights, pages),
        count_operations(tokens, *matrices) + _prompt_operations(weights, tokens),
        indices,
    )


def _prompt_operations(weights: MlaWeights, tokens: int) -> collections.Counter[str]:
    """Those of the cheaper form, which expands K and V."""
    assert weights.value_up is not None
    heads, v, _ = weights.value_up.shape
    operations = count_operations(tokens, weights.up.absorb, weights.value_up)
    operations["bfloat16"] += tokens * (tokens + 1) * heads * (head_width(weights.config) + v)
    return operations


def _attend_to_prompt(
    q: tuple[Array, Array],
    weights: MlaWeights,
    cache: mla.Cache,
    batch: GivenBatch,
    implementation: str | None = None,
) -> Array:
    return _ATTEND(Request(implementation, False), q=q, weights=weights, cache=cache, given=batch)


def _attend_expanded(
    dispatcher: Dispatcher,
    q: tuple[Array, Array],
    weights: MlaWeights,
    cache: mla.Cache,
    given: GivenBatch,
) -> Array:
    batch = make_batch(len(q[0]), cache, given)
    sizes = forms.expanded_sizes(dispatcher, "expanded", q[0], weights, cache, batch, None)
    return forms.attend(dispatcher, "expanded", sizes, q, weights, cache, batch, None)


_ATTEND = Op(_attend_expanded)
_with_many_kernels = functools.partial(Benchmark, is_modelled=False)

BENCHMARKS = {
    "prefill": _with_many_kernels(functools.partial(_prompt, 128), "prompt", has_weights=False),
    "prefill-16": _with_many_kernels(functools.partial(_prompt, 16), "prompt", has_weights=False),
    "layer": _with_many_kernels(functools.partial(_decode_layer, 128), "sequences"),
    "layer-16": _with_many_kernels(functools.partial(_decode_layer, 16), "sequences"),
    "prefill-layer": _with_many_kernels(functools.partial(_prompt_layer, 128), "prompt"),
    "prefill-layer-16": _with_many_kernels(functools.partial(_prompt_layer, 16), "prompt"),
}
