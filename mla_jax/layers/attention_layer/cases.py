"""What `check` and `bench` run of `attention_layer`."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.cache.batch import make_batch
from mla_jax.cache.host_batch import GivenBatch
from mla_jax.layers.attention_layer import forms, reference
from mla_jax.models.config import head_width
from mla_jax.models.mla import MlaWeights
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.paged_attention.cases import decode_cost
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import BF16
from mla_jax.tools.bench import plain, workloads
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import (
    MIXED_BATCH,
    OPTIONS,
    PAGE_SIZE,
    RATIOS,
    SCALED_ROWS,
    SPARSE_BATCH,
    V4_BATCH,
    Backend,
    CacheDtype,
    Case,
    Trial,
    flash,
    full_cache,
    full_state,
    layer_weights,
    normal,
    on_device,
    random_tables,
    stack,
    with_heads,
)
from mla_jax.tools.compare import draw_without_ties
from mla_jax.tuning import limits
from pallas_kernels.common.records import nbytes

# Two chunks share a tile, one of them over three pieces of its context, among short sequences.
_CHUNKS = (1, 300), (330, 2200), (200, 200), (3, 130)
_LONG = 200
_LATE_CHUNK = (300, 2400), (1, 9000)
# Each has the share of the heads, the cache's dtype and the batch.
_V4_STEPS: dict[str, tuple[int, CacheDtype, Sequence[tuple[int, int]]]] = {
    "mixed": (8, SCALED_ROWS, V4_BATCH),
    "decode": (1, BF16, ((1, 9000), (1, 128), (1, 2051))),
    "a chunk": (4, SCALED_ROWS, _LATE_CHUNK),
}


def cases() -> Iterator[Case | Benchmark]:
    yield from _dense_checks()
    yield from _sparse_checks()
    yield from _checks_of_other_models()
    yield from _v4_checks()
    for name, heads in (("prefill", 128), ("prefill-16", 16)):
        workload = functools.partial(_prompt, heads)
        yield Benchmark(name, workload, "prompt", has_weights=False, is_modelled=False)
    for name, heads in (("layer", 128), ("layer-16", 16)):
        workload = functools.partial(_decode_layer, heads)
        yield Benchmark(name, workload, "sequences", is_modelled=False)


def _dense_checks() -> Iterator[Case]:
    for quant, heads, layers in (("int8", 16, 1), ("fp8_block", 128, 1), ("int8", 16, 3)):
        name = f"attention_layer {quant}, {heads} heads"
        yield Case(
            f"{name}, a scan over stacked layers" if layers > 1 else name,
            limits.CODES,
            functools.partial(_trial, with_heads(heads), quant, layers, MIXED_BATCH),
        )
    no_rope = dataclasses.replace(with_heads(16), qk_rope_head_dim=0)
    trial = functools.partial(_trial, no_rope, "int8", 1, MIXED_BATCH)
    yield Case("attention_layer int8, 16 heads, no rope channels", limits.CODES, trial)
    for name, config in (("", with_heads(16)), (", no rope channels", no_rope)):
        yield Case(
            f"attention_layer int8, 16 heads, long chunks{name}",
            limits.CODES,
            functools.partial(_trial, config, "int8", 1, _CHUNKS),
            is_large=True,
        )


def _sparse_checks() -> Iterator[Case]:
    config = with_heads(16, "deepseek-v3.2")
    for dtype, name, step in ((SCALED_ROWS, "mixed", SPARSE_BATCH), (BF16, "a chunk", _LATE_CHUNK)):
        trial = functools.partial(_sparse_trial, config, dtype, step)
        yield Case(f"attention_layer V3.2, {dtype}, {name}", limits.CODES, trial, is_large=True)


def _checks_of_other_models() -> Iterator[Case]:
    for model, options in OPTIONS.items():
        config = mla.preset("deepseek-v3", num_attention_heads=16, **options)
        trial = functools.partial(_trial, config, "int8", 1, MIXED_BATCH)
        if config.index_topk is not None:
            trial = functools.partial(_sparse_trial, config, BF16, SPARSE_BATCH)
        yield Case(f"attention_layer with {model}'s options", limits.CODES, trial, is_large=True)


def _v4_checks() -> Iterator[Case]:
    for ratio in RATIOS:
        for name, (share, dtype, sequences) in _V4_STEPS.items():
            yield Case(
                f"attention_layer V4 ratio {ratio}, {dtype}, {name}",
                limits.CODES,
                functools.partial(_v4_trial, flash(ratio, share), "fp8_block", dtype, sequences),
                is_large=name != "mixed",
            )
    trial = functools.partial(_v4_trial, flash(4, share=8), "int8", BF16, V4_BATCH)
    yield Case("attention_layer V4 ratio 4, int8 weights", limits.CODES, trial, is_large=True)


def _trial(
    config: mla.Config,
    quant: str,
    count: int,
    sequences: Sequence[tuple[int, int]],
    seed: int,
    backend: Backend,
) -> Trial:
    """Every one of `count` layers takes the same x, so that their errors do not compound."""
    page_table, kv_lens, cu_q_lens = random_batch(sequences, PAGE_SIZE, seed)
    layers = [layer_weights(config, quant, layer) for layer in range(count)]
    x = draw_without_ties(layers[0], int(cu_q_lens[-1]) + 1, seed, others=layers[1:])
    caches = [full_cache(config, page_table.size, BF16, seed * count + n) for n in range(count)]
    chunks = [i for i, (new, _) in enumerate(sequences) if new >= _LONG]
    want = [
        reference.attention_layer(x, weights, cache, page_table, kv_lens, cu_q_lens, chunks).out
        for weights, cache in zip(layers, caches, strict=True)
    ]

    def attend(
        weights: mla.Weights, cache: mla.Cache, layer: Array | None
    ) -> tuple[mla.Cache, Array]:
        result = backend.bind(mla.attention_layer)(
            x, weights, cache, page_table, kv_lens, cu_q_lens, layer=layer
        )
        return result.cache, result.out

    if count == 1:
        return Trial(lambda: [attend(layers[0], on_device(caches[0]), None)[1]], want)

    @jax.jit
    def scan(weights: mla.Weights, cache: mla.Cache) -> list[Array]:
        return list(jax.lax.scan(functools.partial(attend, weights), cache, jnp.arange(count))[1])

    return Trial(functools.partial(scan, stack(layers), stack(caches)), want)


def _sparse_trial(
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
        prepared = backend.bind(mla.prepare_batch)(x, weights, cache, *batch)
        return backend.bind(mla.attention_layer)(x, weights, on_device(cache), batch=prepared)

    page_table, kv_lens, cu_q_lens = batch
    want = reference.attention_layer(
        x, weights, cache, page_table, kv_lens, cu_q_lens, indices=run().indices
    )
    return Trial(lambda: [run().out], [want.out])


def _v4_trial(
    config: mla.Config,
    quant: str,
    dtype: CacheDtype,
    sequences: Sequence[tuple[int, int]],
    seed: int,
    backend: Backend,
) -> Trial:
    """As in V3.2, the reference attends to the layer's own selection."""
    tables, weights = random_tables(sequences, seed), layer_weights(config, quant, 0)
    cache = full_state(config, tables, dtype, seed, backend.layout)
    x = draw_without_ties(weights, int(tables.cu_q_lens[-1]) + 1, seed)

    def run() -> mla.LayerResult:
        prepare, state = backend.bind(mla.prepare_batch), on_device(cache)
        batch = prepare(x, weights, state, *tables.batch, window_table=tables.window_table)
        return backend.bind(mla.attention_layer)(x, weights, state, batch=batch)

    want = reference.v4_layer(x, weights, cache, *tables, run().indices)
    return Trial(lambda: [run().out], [want.out])


def _decode_layer(heads: int, setup: Setup, sequences: int) -> Workload:
    config = with_heads(heads)
    weights, theirs = setup.weights(config)
    assert isinstance(weights, MlaWeights)
    indices, batch = setup.batch([(1, setup.dense_context)] * sequences)
    cache, pages = setup.caches(config, indices[0].size, is_full=True)
    x = setup.normal(sequences, config.hidden_size)
    tables, slots = last_tokens(setup, config, indices[0], setup.dense_context)
    key_bytes, attention = decode_cost(setup, config, sequences * setup.dense_context)
    operations = workloads.qkv_operations(sequences, weights)
    operations += count_operations(sequences, weights.value_up, weights.output)
    operations["bfloat16"] += attention
    baseline = functools.partial(
        plain.layer, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    return Workload(
        layer_call(setup, x, weights, cache, batch),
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


def layer_call(
    setup: Setup, x: Array, weights: mla.Weights, cache: mla.Cache, tables: Sequence[Array]
) -> Call:
    return Call(out_and_cache, (x, weights, cache, setup.prepared(x, weights, cache, tables)), (2,))


def out_and_cache(
    x: Array,
    weights: mla.Weights,
    cache: mla.Cache,
    batch: mla.PreparedBatch,
    implementation: str | None = None,
) -> tuple[Array, mla.Cache]:
    result = mla.attention_layer(x, weights, cache, batch=batch, implementation=implementation)
    return result.out, result.cache


def _prompt(heads: int, setup: Setup, tokens: int) -> Workload:
    """Attention alone, from q as it is projected to each head's values."""
    config = with_heads(heads)
    weights, _ = setup.weights(config)
    assert isinstance(weights, MlaWeights) and weights.value_up is not None
    indices, batch = setup.batch([(tokens, tokens)])
    cache, pages = setup.caches(config, indices[0].size, is_full=True)
    absorb, value_up = weights.up.absorb, weights.value_up
    q = setup.normal(tokens, heads, head_width(config))
    parts = setup.build(lambda q: tuple(jnp.split(q, [absorb.shape[1]], axis=2)), q)
    baseline = functools.partial(
        plain.prefill_attention, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    return Workload(
        Call(_attend_to_prompt, (parts, weights, cache, GivenBatch(*batch))),
        Call(baseline, (q, absorb, value_up, pages, batch[0])),
        nbytes(q, absorb, value_up, pages) + tokens * heads * value_up.shape[1] * 2,
        prompt_operations(weights, tokens),
        indices,
    )


def prompt_operations(weights: MlaWeights, tokens: int) -> collections.Counter[str]:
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
