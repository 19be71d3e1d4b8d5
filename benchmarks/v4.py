"""The three kinds of layer of DeepSeek-V4-Flash."""

import collections
import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from benchmarks import plain_v4
from benchmarks.plain_v4 import PlainState, PlainStep
from benchmarks.sparse import LONG_CONTEXT
from mla_jax.cache.cache import parts_of
from mla_jax.cache.page_ends import for_repeating
from mla_jax.layers.attention_layer.cases import layer_call, out_and_cache
from mla_jax.models.compressor import Pooling
from mla_jax.models.v4 import V4Weights
from mla_jax.runtime.types import F32
from mla_jax.tools.bench import plain, workloads
from mla_jax.tools.bench.libraries import Jax
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import PAGE_SIZE, RATIOS, Tables, entries_a_page, flash, random_tables
from pallas_kernels.common.records import nbytes


def cases() -> Iterator[Benchmark]:
    for ratio in RATIOS:
        decode = functools.partial(_layer, ratio, new_tokens=1)
        yield Benchmark(f"v4-layer-{ratio}", decode, "sequences", is_modelled=False)
    for ratio in RATIOS:
        chunk = functools.partial(_chunk, ratio)
        yield Benchmark(f"v4-chunk-{ratio}", chunk, "prompt", is_modelled=False)


def _chunk(ratio: int, setup: Setup, tokens: int) -> Workload:
    return _layer(ratio, setup, 1, tokens)


def _layer(ratio: int, setup: Setup, sequences: int, new_tokens: int) -> Workload:
    """The lengths differ by one, so that as many sequences complete a group as do on average."""
    config = flash(ratio)
    shortest = max(new_tokens, config.sliding_window or 0)
    lengths = np.maximum((setup.context or LONG_CONTEXT) - np.arange(sequences), shortest)
    tables = random_tables([(new_tokens, int(length)) for length in lengths], seed=0)
    weights, theirs = setup.weights(config)
    assert isinstance(weights, V4Weights)
    cache, state = _states(setup, config, tables)
    x = setup.normal(sequences * new_tokens, config.hidden_size)
    batch = [setup.build(jnp.asarray, array) for array in tables]
    ours = layer_call(setup, x, weights, cache, batch)
    floor_bytes, operations = _cost(setup, weights, cache, lengths, new_tokens)
    if new_tokens > 1:  # Plain code would hold every head's score of every key for a whole chunk.
        ours = ours._replace(function=_repeatable)
        return Workload(ours, None, floor_bytes + 2 * nbytes(x), operations)

    baseline = functools.partial(
        plain_v4.decode_layer,
        pooling=Pooling.of(config) if ratio else None,
        page_size=cache.page_size,
        k=min(config.index_topk or 0, int(lengths[0]) // 4),
        sm_scale=config.softmax_scale,
    )
    rest = setup.build(plain_v4.plain_rest, weights)
    step = setup.build(lambda: _plain_step(config, cache, tables))
    plain_call = Call(baseline, (x, theirs, rest, state, step), (3,))
    return Workload(ours, plain_call, floor_bytes + 2 * nbytes(x), operations)


def _cost(
    setup: Setup, weights: V4Weights, cache: mla.Cache, lengths: np.ndarray, new_tokens: int
) -> tuple[int, collections.Counter[str]]:
    """The bytes of the weights, windows, indexer keys and selected entries, and the operations."""
    config, tokens = weights.config, len(lengths) * new_tokens
    seen = lengths[:, None] - np.arange(new_tokens)
    window = np.minimum(seen, config.sliding_window or 0)
    entries = seen // config.compress_ratio if config.compress_ratio else 0 * seen
    selected = np.minimum(entries, config.index_topk or entries)
    rows = (window[:, 0] + new_tokens - 1).sum() + np.minimum(selected.sum(1), entries[:, 0]).sum()
    floor_bytes = nbytes(weights) + int(rows) * setup.row_bytes(config)

    side = None if weights.compressor is None else weights.compressor.projection
    matrices = side, weights.index_q_up, weights.group_down, weights.output
    operations = workloads.qkv_operations(tokens, weights) + count_operations(tokens, *matrices)
    operations["bfloat16"] += 4 * int((window + selected).sum()) * weights.up.q_up.fan_out
    if cache.indexer is not None and weights.index_q_up is not None:
        key_bytes = nbytes(cache.indexer) // (cache.num_pages * cache.page_size)
        floor_bytes += int(entries[:, 0].sum()) * key_bytes
        operations["bfloat16"] += 2 * int(entries.sum()) * weights.index_q_up.fan_out
    return floor_bytes, operations


def _states(setup: Setup, config: mla.Config, tables: Tables) -> tuple[mla.Cache, PlainState]:
    """Ours and the baselines', with the same rows. The last page of entries is in no table."""
    pages, size = tables.page_table.size + 1, entries_a_page(config)
    empty = functools.partial(setup.empty, config, pages, size, tables.window_pages)
    shapes = jax.eval_shape(empty)
    parts = parts_of(shapes) | ({"entries": shapes} if config.compress_ratio else {})
    rows = {name: setup.normal(p.num_pages * p.page_size, *p.widths) for name, p in parts.items()}

    def both(rows: dict[str, Array]) -> tuple[mla.Cache, PlainState]:
        def filled(part: mla.Cache, own: Array) -> mla.Cache:
            return mla.write_cache(part, own, None, jnp.arange(len(own)), implementation="xla")

        cache = filled(empty(), rows["entries"]) if "entries" in rows else empty()
        written = {name: filled(part, rows[name]) for name, part in parts_of(cache).items()}
        bits = {n: plain.encode(Jax(setup.platform), own, "bfloat16") for n, own in rows.items()}
        tails = rows["tails"].astype(F32) if "tails" in rows else None
        state = PlainState(bits["window_rows"], tails, bits.get("entries"), bits.get("indexer"))
        return dataclasses.replace(cache, **written), state  # type: ignore[arg-type]

    return setup.build(both, rows)


def _plain_step(config: mla.Config, cache: mla.Cache, tables: Tables) -> PlainStep:
    page_table, lengths, _, window_table = tables

    def last_slots(count: int, page_rows: int) -> Array:
        positions = lengths[:, None] - np.arange(count, 0, -1)
        pages = np.take_along_axis(window_table, positions // PAGE_SIZE, axis=1)
        return jnp.asarray(pages * page_rows + positions % page_rows)

    window_slots = last_slots(config.sliding_window or 0, PAGE_SIZE)
    step = PlainStep(mla.rope_tables(config, lengths - 1), window_slots)
    if cache.tails is None:
        return step
    (counts, rest), sequence = np.divmod(lengths, cache.compress_ratio), np.arange(len(lengths))
    column, offset = np.divmod(counts - 1, cache.page_size)
    unread = page_table.size * cache.page_size + sequence % cache.page_size
    return step._replace(
        tail_slots=last_slots(Pooling.of(config).span, cache.tails.page_size),
        entry_tables=mla.rope_tables(config, lengths - cache.compress_ratio),
        entry_slots=jnp.where(
            rest, unread, page_table[sequence, column] * cache.page_size + offset
        ),
        page_table=jnp.asarray(page_table),
        entry_counts=jnp.asarray(counts),
    )


def _repeatable(
    x: Array,
    weights: mla.Weights,
    cache: mla.Cache,
    batch: mla.PreparedBatch,
    implementation: str | None = None,
) -> tuple[Array, mla.Cache]:
    return out_and_cache(x, weights, for_repeating(cache), batch, implementation)
