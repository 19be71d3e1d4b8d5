"""How far each page of a V4 window has been written, which shows a rollback that is too long.

`ends[page]` is one past the greatest position that the page has had since its first row was last
written: 0 if it never was, or `UNKNOWN_END`. A compressed layer keeps them with its tails, since
only the compressor sees positions when the ops are called one by one. Otherwise the window does.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch, RowPlaces
from mla_jax.cache.cache import Cache, map_parts, own_layer
from mla_jax.models.compressor import Pooling
from mla_jax.models.config import Config
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.types import MAX_INT32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import window_pages
from pallas_kernels.page_ends.operands import UNKNOWN_END, Marks, Needs, Places


def needs_of(batch: Batch, config: Config, cache: Cache) -> Needs:
    """The ends that show that no row which a sequence needs from earlier steps is gone."""
    window_rows, mask = cache.window_rows, batch.mask
    assert window_rows is not None and mask.sliding_window is not None
    size, start = window_rows.page_size, (mask.kv_lens - jnp.diff(mask.cu_q_lens))[:, None]
    # The pages in the window of the step's first token, which is at `start`. Each must hold the
    # positions from `first` to `least`. A later end than `most` shows that it was recycled.
    offsets = jnp.arange(window_pages(1, size, mask.sliding_window), dtype=jnp.int32)[None]
    columns = jnp.maximum(start + 1 - mask.sliding_window, 0) // size + offsets
    first, least = columns * size, jnp.minimum((columns + 1) * size, start)
    most = first + size
    if cache.tails is not None:  # A tail is a ring, in which later tokens replace earlier ones.
        pooling = Pooling.of(config)
        # The page's earliest token among those that the next entry pools.
        oldest = jnp.maximum((start // pooling.ratio + 1) * pooling.ratio - pooling.span, first)
        most = jnp.where(oldest < least, jnp.minimum(most, oldest + cache.tails.page_size), most)
    pages = jnp.take_along_axis(batch.page_table, columns, axis=1, mode="clip")
    return Needs(
        pages=jnp.clip(pages, 0, window_rows.num_pages - 1),
        least=jnp.where(first < start, least, -MAX_INT32 - 1),
        most=jnp.where(first < start, most, MAX_INT32),
    )


def marks_of(batch: Batch, rows: RowPlaces, page_size: int) -> Marks:
    """`batch` and `rows` are over the window."""
    mask, ends = batch.mask, rows.positions + 1
    stop, q_len = mask.kv_lens[rows.sequences], jnp.diff(mask.cu_q_lens)[rows.sequences]
    is_last_in_page = (ends == stop) | (ends % page_size == 0)
    began_earlier = rows.positions // page_size * page_size < stop - q_len
    pages = Places(jnp.where(is_last_in_page, rows.slots // page_size, -1), rows.sequences)
    return Marks(pages, ends, began_earlier.astype(jnp.int32))


def forget_ends(part: Cache, slots: Array, layer: LayerIndex | None) -> Cache:
    """After a write by slots, which tell nothing of positions."""

    def forget(part: Cache, slots: Array, layer: LayerIndex | None) -> Array:
        assert part.ends is not None
        pages, unknown = slots // part.page_size, jnp.full_like(slots, UNKNOWN_END)
        return write_ends(part.ends, pages, unknown, own_layer(part, layer), layer)

    ends = partitioned_by_xla(forget, specs_of(part.ends), part, slots, layer)
    return dataclasses.replace(part, ends=ends)


def for_repeating(cache: Cache) -> Cache:
    """To time one chunk again and again is a long rollback, for which a layer would do no work."""
    ends = None if cache.ends is None else jnp.full_like(cache.ends, UNKNOWN_END)
    return dataclasses.replace(map_parts(for_repeating, cache), ends=ends)


def read_ends(ends: Array, pages: Array, own_layer: LayerIndex | None) -> Array:
    """`own_layer` is None unless the ends are stacked."""
    return ends.at[_at(pages, own_layer)].get(mode="clip")


def write_ends(
    ends: Array, pages: Array, new: Array, own_layer: LayerIndex | None, layer: LayerIndex | None
) -> Array:
    """Negative pages are skipped, and all in a `layer` that does not exist."""
    is_kept = pages >= 0 if layer is None else (pages >= 0) & layer.exists()
    return ends.at[_at(jnp.where(is_kept, pages, ends.shape[-1]), own_layer)].set(new, mode="drop")


def _at(pages: Array, layer: LayerIndex | None) -> tuple[Array, ...]:
    return (pages,) if layer is None else (layer.nearest(), pages)
