"""The baseline of V4's decode, written as the tools' `plain.py` is. Its rows are bfloat16."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from benchmarks import plain_sparse
from mla_jax.models.compressor import Pooling
from mla_jax.models.v4 import V4Weights
from mla_jax.quant.projections import float_matrix
from mla_jax.tools.bench import plain
from mla_jax.tools.bench.libraries import Jax, Linear

_ROWS = "bfloat16"


class PlainRest(NamedTuple):
    """What follows the prolog."""

    sinks: Array
    group_down: Array  # [groups, rank, channels of a group]
    output: Linear
    compress: Linear | None = None
    position_bias: Array | None = None
    gammas: tuple[Array, ...] = ()  # an entry's, and a key's
    index_q_up: Linear | None = None


class PlainState(NamedTuple):
    """Each is `[slots, width]`."""

    window_rows: Array
    tails: Array | None = None
    entries: Array | None = None
    keys: Array | None = None


class PlainStep(NamedTuple):
    """What ours works out itself. Every sequence is longer than its window."""

    tables: tuple[Array, Array]
    window_slots: Array  # [sequences, window], with the new token's last
    tail_slots: Array | None = None  # [sequences, span], likewise
    entry_tables: tuple[Array, Array] | None = None
    entry_slots: Array | None = None  # That of a sequence that completes no group is never read.
    page_table: Array | None = None
    entry_counts: Array | None = None


def plain_rest(weights: V4Weights) -> PlainRest:
    assert weights.sinks is not None and weights.group_down is not None
    groups = float_matrix(weights.group_down)
    groups = groups.reshape(weights.num_groups, -1, groups.shape[1])
    rest = PlainRest(weights.sinks, groups, plain.joined(weights.output))
    if (own := weights.compressor) is None:
        return rest
    norms = filter(None, (own.entry_norm, own.key_norm))
    return rest._replace(
        compress=plain.joined(own.projection),
        position_bias=own.position_bias,
        gammas=tuple(norm.gamma[0] for norm in norms if norm.gamma is not None),
        index_q_up=None if weights.index_q_up is None else plain.joined(weights.index_q_up),
    )


def decode_layer(
    ops: Jax,
    x: Array,
    weights: plain.PlainWeights,
    rest: PlainRest,
    state: PlainState,
    step: PlainStep,
    *,
    pooling: Pooling | None,
    page_size: int,
    k: int,
    sm_scale: float,
) -> tuple[Array, PlainState]:
    xp, (cos, sin), down = ops.xp, step.tables, ops.linear(x, weights.down)
    slots = step.window_slots[:, -1]
    (q,), window = plain.qkv(
        ops, x, weights, cos, sin, state.window_rows, slots, cache_dtype=_ROWS, down=down
    )
    state, keys = (
        state._replace(window_rows=window),
        plain.decode(ops, window[step.window_slots], _ROWS),
    )
    scores = ops.cast(q @ keys.swapaxes(1, 2), "float32")
    if pooling is not None and rest.compress is not None:
        rows = ops.cast(ops.linear(x, rest.compress), "float32")
        state = _compress(ops, rows, rest, state, step, pooling)
        assert state.entries is not None
        assert step.page_table is not None and step.entry_counts is not None
        if rest.index_q_up is None or state.keys is None:
            pages = state.entries.reshape(-1, page_size, q.shape[2])
            entries = pages[step.page_table].reshape(len(x), -1, q.shape[2])
        else:
            q_latent = ops.rms_norm(down[:, : len(weights.q_gamma)]) * weights.q_gamma
            index_q = ops.linear(q_latent, rest.index_q_up).reshape(len(x), -1, state.keys.shape[1])
            chosen = plain_sparse.select(
                ops,
                plain.rotate_end(ops, index_q, cos, sin),
                rows[:, pooling.row_width :][:, : index_q.shape[1]],
                state.keys.reshape(-1, page_size, index_q.shape[2]),
                step.page_table,
                step.entry_counts,
                k=k,
            )
            page = step.page_table[ops.count(len(x))[:, None], chosen // page_size]
            entries = state.entries[page * page_size + chosen % page_size]
        entries = plain.decode(ops, entries, _ROWS)
        is_seen = ops.count(entries.shape[1]) < step.entry_counts[:, None, None]
        own = xp.where(is_seen, ops.cast(q @ entries.swapaxes(1, 2), "float32"), -jnp.inf)
        scores, keys = xp.concatenate([scores, own], -1), xp.concatenate([keys, entries], 1)

    sinks = xp.broadcast_to(rest.sinks[:, None], (*q.shape[:2], 1))
    odds = ops.softmax(xp.concatenate([scores * sm_scale, sinks], -1))[..., :-1]
    attended = plain.rotate_end(ops, ops.cast(odds, ops.floats) @ keys, cos, -sin)
    by_group = attended.reshape(len(x), len(rest.group_down), -1)
    reduced = xp.einsum("tgc,grc->tgr", by_group, rest.group_down)
    return plain.matmul(ops, reduced.reshape(len(x), -1), rest.output), state


def _compress(
    ops: Jax, rows: Array, rest: PlainRest, state: PlainState, step: PlainStep, pooling: Pooling
) -> PlainState:
    assert step.entry_tables is not None and step.entry_slots is not None
    assert state.tails is not None and step.tail_slots is not None
    tails = ops.put(state.tails, step.tail_slots[:, -1], rows[:, : pooling.row_width])
    members = tails[step.tail_slots].reshape(len(rows), pooling.span, 2, pooling.groups, -1)
    runs = [
        members[:, group * pooling.ratio :, :, group][:, : pooling.ratio]
        for group in range(pooling.groups)
    ]
    own = ops.xp.concatenate(runs, 1)
    odds = ops.softmax((own[:, :, 1] + rest.position_bias).swapaxes(1, 2))
    pooled, written = (odds.swapaxes(1, 2) * own[:, :, 0]).sum(1)[:, None], []
    targets = [target for target in (state.entries, state.keys) if target is not None]
    for gamma, target in zip(rest.gammas, targets, strict=True):
        vectors, pooled = ops.rms_norm(pooled[..., : len(gamma)]) * gamma, pooled[..., len(gamma) :]
        row = plain.encode(ops, plain.rotate_end(ops, vectors, *step.entry_tables)[:, 0], _ROWS)
        written.append(ops.put(target, step.entry_slots, row))
    return PlainState(state.window_rows, tails, *written)
