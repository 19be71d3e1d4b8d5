"""The compressor's steps, for arguments that have been checked.

A token's *row* is its values and gates. A step pools each group that it completes, from its own
rows and the earlier ones in the *tails*, and only then writes its rows to the tails. Everything
lies by position, so a rollback or a shared prefix needs no reset.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.batch import Batch, slots_at
from mla_jax.cache.cache import Cache, cache_arrays, field_codecs, own_layer
from mla_jax.cache.page_ends import record_step
from mla_jax.cache.rows import write_to
from mla_jax.cache.step import Step
from mla_jax.models.compressor import Pooling
from mla_jax.models.v4 import V4Weights
from mla_jax.ops.compressor import xla
from mla_jax.ops.qkv.xla import project_normed, tables_at
from mla_jax.ops.write_cache.steps import finish_rows, write_fields
from mla_jax.runtime.stacking import one_layer
from mla_jax.runtime.stages import Dispatcher, Stage
from mla_jax.runtime.target import Target
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Norm, Projection
from pallas_kernels.finish_rows.operands import FinishOperands
from pallas_kernels.pool_groups import entry
from pallas_kernels.pool_groups.gpu_tiling import GpuTiling
from pallas_kernels.pool_groups.operands import PoolOperands

POOL_GROUPS: Stage[PoolOperands, Array] = Stage(
    name="pool_groups",
    count_tokens=lambda operands: len(operands.rows),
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


def compress(
    dispatcher: Dispatcher,
    rows: Array,
    weights: V4Weights,
    cache: Cache,
    step: Step,
    layer: LayerIndex | None,
) -> Cache:
    """Writes the entries, their keys and the tails. `rows` is the projection's result."""
    config, own = weights.config, weights.compressor
    window_rows, tails = cache.window_rows, cache.tails
    assert own is not None and step.entries is not None
    assert window_rows is not None and tails is not None
    if len(rows) == 0:
        return cache
    pooling, mask = Pooling.of(config), step.window_batch.mask
    positions, sequences = mask.keys_of_rows(len(rows)) - 1, mask.sequence_of_rows(len(rows))
    bias = one_layer(own.position_bias, weights.own_layer(layer))

    last_row = _last_rows(positions, pooling.ratio, len(mask.kv_lens))
    sequence, last = sequences[last_row], jnp.where(last_row < 0, -1, positions[last_row])
    ahead = jnp.arange(1 - pooling.span, 1, dtype=jnp.int32)[None]
    member_row, position = last_row[:, None] + ahead, last[:, None] + ahead
    in_tails = _tail_slots(step.window_batch, sequence[:, None], position, window_rows, tails)
    members = jnp.where(in_tails < 0, -1, len(rows) + in_tails)
    members = jnp.where(member_row >= mask.cu_q_lens[sequence][:, None], member_row, members)

    (source,) = cache_arrays(tails)
    operands = PoolOperands(rows, source, members, bias, own_layer(tails, layer), pooling.groups)
    pooled = dispatcher.run(POOL_GROUPS, operands)
    slots = slots_at(step.entries.page_table, sequence, last // pooling.ratio, cache)

    def write(target: Cache, start: int, norm: Norm | None, pairs: bool) -> Cache:
        finishing = FinishOperands(
            sources=(pooled,),
            codecs=field_codecs(target, layer),
            write=write_to(target, slots),
            layer=layer,
            width=target.widths[0],
            start=start,
            norm=norm,
            stacked_norm=weights.num_layers is not None,
            # An entry turns by the position of its group's first token.
            rope=tables_at(config, last + 1 - pooling.ratio, pairs),
            rope_start=target.widths[0] - config.qk_rope_head_dim,
            rope_pairs=pairs,
        )
        return dataclasses.replace(target, arrays=finish_rows(dispatcher, finishing))

    cache = write(cache, 0, own.entry_norm, config.rope_order == "pairs")
    if cache.indexer is not None:
        pairs = bool(config.indexer_rope_interleave)
        keys = write(cache.indexer, cache.widths[0], own.key_norm, pairs)
        cache = dataclasses.replace(cache, indexer=keys)

    # A row that a later one of this step would overwrite is not worth its bytes.
    successor = positions + tails.page_size
    is_kept = successor >= mask.kv_lens[sequences]
    is_kept |= successor // window_rows.page_size > positions // window_rows.page_size
    kept = _tail_slots(
        step.window_batch, sequences, jnp.where(is_kept, positions, -1), window_rows, tails
    )
    fields, kept = (rows[:, : pooling.row_width],), _after(pooled, kept)
    arrays = write_fields(dispatcher, write_to(tails, kept), fields, layer)
    tails = dataclasses.replace(tails, arrays=arrays)
    tails = record_step(tails, window_rows, step.window_batch, len(rows), layer)
    return dataclasses.replace(cache, tails=tails)


def _after(pooled: Array, slots: Array) -> Array:
    """The same slots, which seem to depend on the pooling.

    XLA may copy an array whose write need not follow its read. An optimisation barrier does not
    order the two on the CPU of JAX 0.10.
    """
    return jnp.where(lax.bitcast_convert_type(pooled[0, 0], jnp.int32) | 1 == 0, -1, slots)


def _last_rows(positions: Array, ratio: int, sequences: int) -> Array:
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
