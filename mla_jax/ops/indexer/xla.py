"""The indexer's scores on XLA, a piece of a sequence and a block of keys at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.ops.paged_attention.pieces import (
    Pieces,
    block_pages,
    for_each_group,
    for_products,
    read_block,
)
from mla_jax.ops.read_cache.xla import keep_layout
from mla_jax.ops.write_cache.xla import lane_axis
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.tile_math import dot, relu
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.paged_attention.operands import PagedKeys
from pallas_kernels.top_k.operands import Located, LocateOperands
from pallas_kernels.tpu.placement import physical_order

_BLOCK_KEYS = 1024


def index_scores(operands: ScoreOperands, target: Target) -> Array:
    operands = operands.with_own_weights()
    (tokens, heads, width), keys = operands.q.shape, operands.keys
    (cache,), (field,) = keys.arrays, keys.fields
    pages = block_pages(keys, _BLOCK_KEYS)
    blocks, block = -(-keys.pages_per_sequence // pages), pages * keys.page_size
    scales = None if operands.key_scales is None else _scales(operands.key_scales, keys, target)

    def run(pieces: Pieces, scores: Array) -> Array:
        q = operands.q.at[pieces.tokens].get(mode="clip").reshape(len(pieces.tokens), -1, width)
        q = for_products(q, target)
        head_weights = operands.head_weights.at[pieces.tokens].get(mode="clip")[..., None]

        def run_block(index: Array, scores: Array) -> Array:
            stored = read_block(cache, keys, pieces, index, pages, target)
            stored = for_products(stored, target, field.channels)
            products = jax.vmap(dot)(q, stored).reshape(*pieces.tokens.shape, heads, block)
            own = (relu(products) * head_weights).sum(axis=2)
            if scales is not None:
                own *= read_block(scales, keys, pieces, index, pages, target).swapaxes(1, 2)
            return scores.at[pieces.targets, index].set(own, mode="drop")

        return lax.fori_loop(jnp.int32(0), (pieces.keys.max() - 1) // block + 1, run_block, scores)

    scores = varying_over(varying_axes(operands), lax.empty((tokens, blocks, block), F32))
    scores = for_each_group(operands.mask, (tokens, heads), target, run, scores, most_tokens=tokens)
    return scores.reshape(tokens, blocks * block)


def located(operands: LocateOperands, positions: Array) -> Located:
    """Around top-k's result."""
    scores, lengths = operands.scores, operands.lengths
    is_seen = jnp.arange(scores.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
    is_faulty = (jnp.isnan(scores) & is_seen).any(axis=1) & (lengths > operands.k)
    # XLA would otherwise keep the scores all through attention, and look at them last.
    positions, is_faulty = lax.optimization_barrier((positions, is_faulty.astype(jnp.int32)))
    return Located(positions, operands.pages.slots_of_rows(positions), is_faulty)


def _scales(array: Array, keys: PagedKeys, target: Target) -> CacheArray:
    """A TPU copies short pages' scales to gather them, so it is given only one layer's."""
    scales = CacheArray(array, (1,), keys.arrays[0].stacked)
    if target.platform != "tpu" or not scales.stacked or lane_axis(scales) == 1:
        return scales
    order = physical_order(array.shape, array.dtype)
    layer = scales.layer_number(keys.layer)
    own = keep_layout(lax.dynamic_index_in_dim(array.transpose(order), layer, axis=order.index(0)))
    return CacheArray(own.transpose(np.argsort(order))[0], (1,))
