"""The compressor's steps, for arguments that have been checked.

A token's *row* is its values and gates. A step pools each group that it completes, from its own
rows and the earlier ones in the *tails*, and only then writes its rows to the tails. Everything
lies by position, so a rollback or a shared prefix needs no reset.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.batch import Batch, slots_at
from mla_jax.cache.cache import Cache, cache_arrays, field_codecs
from mla_jax.cache.rows import write_to
from mla_jax.cache.step import Step
from mla_jax.models.compressor import Pooling
from mla_jax.models.config import Config
from mla_jax.models.v4 import V4Weights
from mla_jax.ops.compressor import xla
from mla_jax.ops.qkv.xla import project_normed, tables_at
from mla_jax.ops.write_cache.steps import FINISH_ROWS, finish_rows
from mla_jax.runtime.stages import Dispatcher, Stage
from mla_jax.runtime.target import Target
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Norm, Projection, Rope
from pallas_kernels.finish_rows.operands import FinishOperands, Rows
from pallas_kernels.page_ends.operands import Places
from pallas_kernels.pool_groups import entry
from pallas_kernels.pool_groups.gpu_tiling import GpuTiling
from pallas_kernels.pool_groups.operands import PoolOperands

POOL_GROUPS: Stage[PoolOperands, Array] = Stage(
    name="pool_groups",
    count_tokens=lambda operands: operands.tokens or len(operands.members),
    xla=xla.pool_groups,
    kernel=entry.pool_groups,
    tilings={"gpu": GpuTiling},
    left_to_xla={"tpu": "it is a gather and a sum, in a loop that a TPU runs without its host"},
)


def project_rows(
    x: Array, weights: V4Weights, projection: Projection, layer: LayerIndex | None, target: Target
) -> Array:
    """What the layer has its prolog do."""
    return project_normed(x, weights.down.input_norm, projection, weights.own_layer(layer), target)


class Groups(NamedTuple):
    """The groups that a step completes, and where it writes. Unused groups come last."""

    members: Array  # as `PoolOperands` has them
    entry_rope: Rope | None
    key_rope: Rope | None
    entry_slots: Places
    tail_slots: Places  # for each token


def find_groups(step: Step, config: Config, cache: Cache) -> Groups:
    """For a step with tokens."""
    window_rows, tails, (positions, sequences, _) = cache.window_rows, cache.tails, step.rows
    assert step.entries is not None and window_rows is not None and tails is not None
    pooling, mask = Pooling.of(config), step.window_batch.mask

    last_row = last_rows(positions, pooling.ratio, len(mask.kv_lens))
    sequence, last = sequences[last_row], jnp.where(last_row < 0, -1, positions[last_row])
    ahead = jnp.arange(1 - pooling.span, 1, dtype=jnp.int32)[None]
    member_row, position = last_row[:, None] + ahead, last[:, None] + ahead
    in_tails = _tail_slots(step.window_batch, sequence[:, None], position, window_rows, tails)
    members = jnp.where(in_tails < 0, -1, len(positions) + in_tails)
    members = jnp.where(member_row >= mask.cu_q_lens[sequence][:, None], member_row, members)
    entry_slots = slots_at(step.entries.page_table, sequence, last // pooling.ratio, cache)

    # A row that a later one of this step would overwrite is not worth its bytes.
    successor = positions + tails.page_size
    is_kept = successor >= mask.kv_lens[sequences]
    is_kept |= successor // window_rows.page_size > positions // window_rows.page_size
    kept = jnp.where(is_kept, positions, -1)
    tail_slots = _tail_slots(step.window_batch, sequences, kept, window_rows, tails)

    first = last + 1 - pooling.ratio  # An entry turns by the position of its group's first token.
    key_pairs = bool(config.indexer_rope_interleave)
    return Groups(
        members=members,
        entry_rope=tables_at(config, first, config.rope_order == "pairs"),
        key_rope=None if config.index_topk is None else tables_at(config, first, key_pairs),
        entry_slots=Places(entry_slots, sequence),
        tail_slots=Places(tail_slots, sequences),
    )


def compress(
    dispatcher: Dispatcher,
    rows: Array,
    weights: V4Weights,
    cache: Cache,
    groups: Groups,
    slots: Sequence[Array],
    layer: LayerIndex | None,
) -> Cache:
    """Writes the entries, their keys and the tails. `rows` is the projection's result.

    `slots` are the groups' two lists, less any that are not to be written.
    """
    config, own, tails, keys = weights.config, weights.compressor, cache.tails, cache.indexer
    assert own is not None and tails is not None
    pooling, is_stacked = Pooling.of(config), weights.num_layers is not None
    (source,), (entry_slots, tail_slots) = cache_arrays(tails), slots
    operands = PoolOperands(
        rows, source, groups.members, own.position_bias, layer, pooling.groups, is_stacked
    )
    pooled = dispatcher.run(POOL_GROUPS, operands)

    def from_pooled(
        target: Cache, start: int, norm: Norm | None, rope: Rope | None, pairs: bool
    ) -> Rows:
        return Rows(
            sources=(pooled,),
            codecs=field_codecs(target, layer),
            write=write_to(target, entry_slots),
            layer=layer,
            width=target.widths[0],
            start=start,
            norm=norm,
            stacked_norm=is_stacked,
            rope=rope,
            rope_start=target.widths[0] - config.qk_rope_head_dim,
            rope_pairs=pairs,
        )

    def to_tails(slots: Array) -> Rows:
        codecs = field_codecs(tails, layer)
        return Rows((rows,), codecs, write_to(tails, slots), layer, pooling.row_width)

    targets = [
        to_tails(tail_slots),
        from_pooled(cache, 0, own.entry_norm, groups.entry_rope, config.rope_order == "pairs"),
    ]
    if keys is not None:
        pairs = bool(config.indexer_rope_interleave)
        targets.append(from_pooled(keys, cache.widths[0], own.key_norm, groups.key_rope, pairs))
    if dispatcher.tiling_of(FINISH_ROWS, FinishOperands(tuple(targets))) is None:
        targets[0] = to_tails(_after(pooled, tail_slots))
    written = finish_rows(dispatcher, *targets)
    return dataclasses.replace(
        cache,
        arrays=written[1],
        tails=dataclasses.replace(tails, arrays=written[0]),
        indexer=None if keys is None else dataclasses.replace(keys, arrays=written[2]),
    )


def _after(pooled: Array, slots: Array) -> Array:
    """The same slots, which seem to depend on the pooling.

    XLA may copy an array whose write need not follow its read. An optimisation barrier does not
    order the two on the CPU of JAX 0.10. A kernel that writes both has no need of this.
    """
    return jnp.where(lax.bitcast_convert_type(pooled[0, 0], jnp.int32) | 1 == 0, -1, slots)


def last_rows(positions: Array, ratio: int, sequences: int) -> Array:
    """The rows that complete a group, and then -1."""
    most = min(len(positions) // ratio + sequences, len(positions))
    completes = (positions >= 0) & (positions % ratio == ratio - 1)
    rank = jnp.where(completes, jnp.cumsum(completes, dtype=jnp.int32) - 1, most)
    rows = jnp.arange(len(positions), dtype=jnp.int32)
    return jnp.full(most, -1, jnp.int32).at[rank].set(rows, mode="drop")


def _tail_slots(
    batch: Batch, sequences: Array, positions: Array, window_rows: Cache, tails: Cache
) -> Array:
    slots = slots_at(batch.page_table, sequences, positions, window_rows)
    page, offset = jnp.divmod(slots, window_rows.page_size)
    return jnp.where(slots < 0, -1, page * tails.page_size + offset % tails.page_size)
