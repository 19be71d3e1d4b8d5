"""An indexer that scores pools of `index_kpool` keys, and selects all keys of the best ones.

`cache.tails` has every token's key and gates. A step pools those of each pool that it completes, so
a rollback, a fork or a shared prefix needs nothing more.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch, RowPlaces
from mla_jax.cache.cache import Cache, cache_arrays, field_codecs
from mla_jax.cache.rows import write_to
from mla_jax.models.config import Config, selection_width
from mla_jax.ops.compressor.steps import POOL_GROUPS, last_rows
from mla_jax.ops.indexer.scoring import Scoring
from mla_jax.ops.paged_attention.selection import Selected, gathered_mask
from mla_jax.ops.write_cache.steps import finish_rows
from mla_jax.runtime.stages import Dispatcher
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.finish_rows.operands import Rows
from pallas_kernels.pool_groups.operands import PoolOperands


class Pools(NamedTuple):
    """Those that a step completes. The unused ones come last, with -1."""

    members: Array  # [pools, index_kpool]: slots of the tails
    slots: Array  # [pools]: among the pooled keys

    @classmethod
    def of(cls, rows: RowPlaces, size: int, sequences: int) -> "Pools":
        last_row = last_rows(rows.positions, size, sequences)
        slots = jnp.where(last_row < 0, -1, rows.slots[last_row] // size)
        members = slots[:, None] * size + jnp.arange(size, dtype=jnp.int32)[None]
        return cls(jnp.maximum(members, -1), slots)


def scoring_of(batch: Batch, tokens: int, cache: Cache, config: Config) -> Scoring:
    """Its scores are of pools, and its selection is of tokens."""
    size, most = config.index_kpool or 1, config.index_topk or 0
    pooled = dataclasses.replace(cache, compress_ratio=size)
    scoring = Scoring.of(batch, tokens, pooled, most // size)
    whole, tail = _counts(batch.mask.keys_of_rows(tokens), config)
    return scoring._replace(gathered=gathered_mask(whole + tail))


def write_keys(
    dispatcher: Dispatcher,
    cache: Cache,
    pools: Pools,
    position_bias: Array,
    layer: LayerIndex | None,
) -> Cache:
    """The tails already have the step's own tokens."""
    keys, tails = cache.indexer, cache.tails
    assert keys is not None and tails is not None
    if len(pools.slots) == 0:
        return cache
    (source,), is_stacked = cache_arrays(tails), position_bias.ndim == 3
    operands = PoolOperands(None, source, pools.members, position_bias, layer, 1, is_stacked)
    pooled = dispatcher.run(POOL_GROUPS, operands)
    rows = Rows(
        (pooled,), field_codecs(keys, layer), write_to(keys, pools.slots), layer, keys.widths[0]
    )
    (arrays,) = finish_rows(dispatcher, rows)
    return dataclasses.replace(cache, indexer=dataclasses.replace(keys, arrays=arrays))


def spread(pools: Selected, scoring: Scoring, cache: Cache, config: Config) -> Selected:
    """From a selection of pools to one of their tokens, and then those of the unfinished pool."""
    size, keys = config.index_kpool or 1, scoring.keys[:, None]
    columns = jnp.arange(selection_width(config), dtype=jnp.int32)[None]
    whole, tail = _counts(keys, config)
    in_pools = jnp.take(pools.indices, columns[0] // size, axis=1, mode="clip")
    in_tail = jnp.where(columns < whole + tail, keys - tail + columns - whole, -1)
    indices = jnp.where(columns < whole, in_pools * size + columns % size, in_tail)
    if pools.gathered is None:
        return Selected(indices, pools.is_faulty)
    gathered = pools.gathered._replace(page_table=scoring.pages(cache).slots_of_rows(indices))
    return Selected(indices, pools.is_faulty, gathered)


def _counts(keys: Array, config: Config) -> tuple[Array, Array]:
    """Of that many keys, those that are selected in whole pools, and those after the last pool."""
    tail = keys % (config.index_kpool or 1)
    return jnp.minimum(keys - tail, config.index_topk or 0), tail
