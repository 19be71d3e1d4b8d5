"""A ragged batch on the device, and each token's place in it.

What the host would refuse cannot raise here. Such a sequence is *faulty*: every stage takes it for
padding, so that it reads and writes nothing, and its rows of the result become NaN.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.cache import Cache
from mla_jax.cache.host_batch import GivenBatch, most_tokens, used_pages
from mla_jax.runtime import checks
from mla_jax.runtime.types import MAX_INT32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.paged_attention.gpu_plan import Plan


class Batch(NamedTuple):
    """A description that has been made consistent."""

    page_table: Array  # An entry that is not in use may name a page that does not exist.
    mask: RaggedMask
    is_faulty: Array | None = None  # [sequences]. A part of a batch leaves this to the whole.
    plan: Plan | None = None  # how a GPU shares out the keys, if that was worked out ahead

    def only(self, is_kept: Array) -> "Batch":
        """The other sequences become padding."""
        kv_lens = jnp.where(is_kept, self.mask.kv_lens, 0)
        return self._replace(mask=dataclasses.replace(self.mask, kv_lens=kv_lens), plan=None)

    def with_faults(self, is_faulty: Array) -> "Batch":
        """Padding stays padding."""
        is_faulty &= self.mask.kv_lens != 0
        if self.is_faulty is not None:
            is_faulty |= self.is_faulty
        return self.only(~is_faulty)._replace(is_faulty=is_faulty)

    def faulty_rows(self, tokens: int) -> Array:
        assert self.is_faulty is not None
        rows, bounds = jnp.arange(tokens, dtype=jnp.int32), self.mask.cu_q_lens
        is_faulty = self.is_faulty[self.mask.sequence_of_rows(tokens)]
        return is_faulty & (rows >= bounds[0]) & (rows < bounds[-1])


class RowPlaces(NamedTuple):
    """Each is `[tokens]`. Padding has a position and a slot of -1, and the nearest sequence."""

    positions: Array
    sequences: Array
    slots: Array


def make_batch(
    tokens: int,
    cache: Cache,
    given: GivenBatch,
    *,
    causal: bool = True,
    window: int | None = None,
) -> Batch:
    """Finds the faulty sequences."""
    page_table = checks.indices("page_table", given.page_table)
    kv_lens = checks.indices("kv_lens", given.kv_lens)
    bounds = checks.indices("cu_q_lens", given.cu_q_lens).reshape(-1)
    if len(page_table) == 0:
        kv_lens, bounds = jnp.zeros(1, jnp.int32), jnp.zeros(2, jnp.int32)
    if page_table.size == 0:
        page_table = jnp.full((len(kv_lens), 1), -1, jnp.int32)
    cu_q_lens = lax.cummax(jnp.clip(bounds, 0, tokens))
    q_lens, unchanged = jnp.diff(cu_q_lens), cu_q_lens == bounds
    capacity = min(most_tokens(page_table, cache), cache.position_limit or MAX_INT32, MAX_INT32)
    fits = unchanged[:-1] & unchanged[1:]
    fits &= (kv_lens >= (q_lens if causal else 0)) & (kv_lens <= capacity)
    used = used_pages(page_table.shape[1], cache, kv_lens, q_lens, window)
    # Unsigned, a negative page is too large as well. A GPU makes this form one launch.
    fits &= jnp.where(used, page_table, 0).astype(jnp.uint32).max(axis=1) < cache.num_pages
    mask = RaggedMask(kv_lens, cu_q_lens, causal, sliding_window=window)
    return Batch(page_table, mask).only(q_lens > 0).with_faults(~fits)


def in_missing_layer(positions: Array, layer: LayerIndex | None) -> Array | bool:
    """The rows that are faulty since the layer does not exist, where no stage writes."""
    return layer is not None and ~layer.exists() & (positions >= 0)


def nan_in_rows(is_faulty: Array, values: Array) -> Array:
    """`values` has a row for each flag."""
    is_faulty = jnp.expand_dims(is_faulty, range(1, values.ndim))
    return jnp.where(is_faulty, jnp.nan, values)


def locate_rows(batch: Batch, tokens: int, cache: Cache) -> RowPlaces:
    positions, sequences = batch.mask.keys_of_rows(tokens) - 1, batch.mask.sequence_of_rows(tokens)
    return RowPlaces(positions, sequences, slots_at(batch.page_table, sequences, positions, cache))


def slots_at(page_table: Array, sequences: Array, positions: Array, cache: Cache) -> Array:
    """A negative position has the slot -1, and so has one in a page that does not exist."""
    page = page_table[sequences, jnp.maximum(positions, 0) // cache.page_size]
    exists = (positions >= 0) & (page >= 0) & (page < cache.num_pages)
    return jnp.where(exists, page * cache.page_size + positions % cache.page_size, -1)
