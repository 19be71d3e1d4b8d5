"""What `check` and `bench` run of `attention_layer` in V4-Flash."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.cache.cache import parts_of
from mla_jax.cache.page_ends import for_repeating
from mla_jax.layers.attention_layer import reference
from mla_jax.models.compressor import Pooling
from mla_jax.models.v4 import V4Weights
from mla_jax.runtime.types import BF16, F32
from mla_jax.tools.bench import plain, plain_v4, workloads
from mla_jax.tools.bench.libraries import Jax
from mla_jax.tools.bench.plain_v4 import PlainState, PlainStep
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import (
    PAGE_SIZE,
    SCALED_ROWS,
    Backend,
    CacheDtype,
    Case,
    Trial,
    layer_weights,
    on_device,
)
from mla_jax.tools.compare import draw_without_ties
from mla_jax.tools.v4_cases import (
    RATIOS,
    V4_BATCH,
    Tables,
    entries_a_page,
    flash,
    full_state,
    random_tables,
)
from mla_jax.tuning import limits
from pallas_kernels.common.records import nbytes

# Each has the share of the heads, the cache's dtype and the batch.
_CASES: dict[str, tuple[int, CacheDtype, Sequence[tuple[int, int]]]] = {
    "mixed": (8, SCALED_ROWS, V4_BATCH),
    "decode": (1, BF16, ((1, 9000), (1, 128), (1, 2051))),
    "a chunk": (4, SCALED_ROWS, ((300, 2400), (1, 9000))),
}


def checks() -> Iterator[Case]:
    for ratio in RATIOS:
        for name, (share, dtype, sequences) in _CASES.items():
            yield Case(
                f"attention_layer V4 ratio {ratio}, {dtype}, {name}",
                limits.CODES,
                functools.partial(_trial, flash(ratio, share), "fp8_block", dtype, sequences),
                is_large=name != "mixed",
            )
    trial = functools.partial(_trial, flash(4, share=8), "int8", BF16, V4_BATCH)
    yield Case("attention_layer V4 ratio 4, int8 weights", limits.CODES, trial, is_large=True)


def _trial(
    config: mla.Config,
    quant: str,
    dtype: CacheDtype,
    sequences: Sequence[tuple[int, int]],
    seed: int,
    backend: Backend,
) -> Trial:
    """The reference attends to the layer's own selection, which the indexer's cases check."""
    tables, weights = random_tables(sequences, seed), layer_weights(config, quant, 0)
    cache = full_state(config, tables, dtype, seed, backend.layout)
    x = draw_without_ties(weights, int(tables.cu_q_lens[-1]) + 1, seed)

    def run() -> mla.LayerResult:
        layer = backend.bind(mla.attention_layer)
        return layer(x, weights, on_device(cache), *tables.batch, window_table=tables.window_table)

    want = reference.v4_layer(x, weights, cache, *tables, run().indices)
    return Trial(lambda: [run().out], [want.out])


def _layer(ratio: int, setup: Setup, sequences: int, new_tokens: int) -> Workload:
    """The lengths differ by one, so that as many sequences complete a group as do on average."""
    config = flash(ratio)
    shortest = max(new_tokens, config.sliding_window or 0)
    lengths = np.maximum(setup.sparse_context - np.arange(sequences), shortest)
    tables = random_tables([(new_tokens, int(length)) for length in lengths], seed=0)
    weights, theirs = setup.weights(config)
    assert isinstance(weights, V4Weights)
    cache, state = _states(setup, config, tables)
    x = setup.normal(sequences * new_tokens, config.hidden_size)
    ours = Call(_out_and_cache, (x, weights, cache, *setup.build(_as_arrays, tables)), (2,))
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
    step = setup.build(lambda: _as_arrays(_plain_step(config, cache, tables)))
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

    def last_slots(count: int, page_rows: int) -> np.ndarray:
        positions = lengths[:, None] - np.arange(count, 0, -1)
        pages = np.take_along_axis(window_table, positions // PAGE_SIZE, axis=1)
        return pages * page_rows + positions % page_rows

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
        entry_slots=np.where(rest, unread, page_table[sequence, column] * cache.page_size + offset),
        page_table=page_table,
        entry_counts=counts,
    )


def _as_arrays(arrays: Tables | PlainStep) -> tuple[Array, ...]:
    return jax.tree.map(jnp.asarray, arrays)


def _out_and_cache(
    x: Array,
    weights: mla.Weights,
    cache: mla.Cache,
    page_table: Array,
    kv_lens: Array,
    cu_q_lens: Array,
    window_table: Array,
    implementation: str | None = None,
) -> tuple[Array, mla.Cache]:
    batch = page_table, kv_lens, cu_q_lens
    result = mla.attention_layer(
        x, weights, cache, *batch, window_table=window_table, implementation=implementation
    )
    return result.out, result.cache


def _repeatable(
    x: Array,
    weights: mla.Weights,
    cache: mla.Cache,
    *tables: Array,
    implementation: str | None = None,
) -> tuple[Array, mla.Cache]:
    *batch, window_table = tables
    layer = functools.partial(mla.attention_layer, implementation=implementation)
    result = layer(x, weights, for_repeating(cache), *batch, window_table=window_table)
    return result.out, result.cache


def _decode(ratio: int, setup: Setup, sequences: int) -> Workload:
    return _layer(ratio, setup, sequences, 1)


def _chunk(ratio: int, setup: Setup, tokens: int) -> Workload:
    return _layer(ratio, setup, 1, tokens)


_with_many_kernels = functools.partial(Benchmark, is_modelled=False)

BENCHMARKS = {
    **{
        f"v4-layer-{n}": _with_many_kernels(functools.partial(_decode, n), "sequences")
        for n in RATIOS
    },
    **{f"v4-chunk-{n}": _with_many_kernels(functools.partial(_chunk, n), "prompt") for n in RATIOS},
}
