"""How far each page of a V4 window has been written, which shows a rollback that is too long.

`ends[page]` is one past the greatest position that the page has had since its first row was last
written: 0 if it never was, or `UNKNOWN_END`. A compressed layer keeps them with its tails, since
only the compressor sees positions when the ops are called one by one. Otherwise the window does.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch, positions_and_slots
from mla_jax.cache.cache import Cache, map_parts, own_layer
from mla_jax.models.compressor import Pooling
from mla_jax.models.config import Config
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import window_pages

UNKNOWN_END = -1  # The page's rows are taken as they are.


def lacks_its_past(batch: Batch, config: Config, cache: Cache, layer: LayerIndex | None) -> Array:
    """For each sequence, whether a row that it needs from earlier steps is gone, or never came."""
    window_rows, mask = cache.window_rows, batch.mask
    assert window_rows is not None and mask.sliding_window is not None
    size, start = window_rows.page_size, (mask.kv_lens - jnp.diff(mask.cu_q_lens))[:, None]
    # The pages in the window of the step's first token, which is at `start`. Each must hold the
    # positions from `first` to `needed_end`.
    offsets = jnp.arange(window_pages(1, size, mask.sliding_window), dtype=jnp.int32)[None]
    columns = jnp.maximum(start + 1 - mask.sliding_window, 0) // size + offsets
    first, needed_end = columns * size, jnp.minimum((columns + 1) * size, start)
    pages = jnp.take_along_axis(batch.page_table, columns, axis=1, mode="clip")
    ends = _read(window_rows if cache.tails is None else cache.tails, pages, layer)

    stops_short = ends < needed_end
    was_recycled = ends > first + size
    is_lost = stops_short | was_recycled
    if cache.tails is not None:  # A tail is a ring, in which later tokens replace earlier ones.
        pooling = Pooling.of(config)
        # The page's earliest token among those that the next entry pools.
        oldest = jnp.maximum((start // pooling.ratio + 1) * pooling.ratio - pooling.span, first)
        needs_tail, was_replaced = oldest < needed_end, ends > oldest + cache.tails.page_size
        is_lost |= needs_tail & was_replaced
    return (is_lost & (first < start) & (ends != UNKNOWN_END)).any(axis=1)


def record_step(
    part: Cache, window_rows: Cache, batch: Batch, tokens: int, layer: LayerIndex | None
) -> Cache:
    """`part` is the one with the ends, and `batch` is over `window_rows`."""
    mask, size = batch.mask, window_rows.page_size
    positions, slots = positions_and_slots(batch, tokens, window_rows)
    sequence, pages, ends = mask.sequence_of_rows(tokens), slots // size, positions + 1
    stop, q_len = mask.kv_lens[sequence], jnp.diff(mask.cu_q_lens)[sequence]
    is_last_in_page = (ends == stop) | (ends % size == 0)
    began_in_this_step = positions // size * size >= stop - q_len
    ends = jnp.where(began_in_this_step, ends, jnp.maximum(ends, _read(part, pages, layer)))
    return _write(part, jnp.where(is_last_in_page, pages, -1), ends, layer)


def forget_ends(part: Cache, slots: Array, layer: LayerIndex | None) -> Cache:
    """After a write by slots, which tell nothing of positions."""

    def forget(part: Cache, slots: Array, layer: LayerIndex | None) -> Array | None:
        return _write(part, slots // part.page_size, jnp.full_like(slots, UNKNOWN_END), layer).ends

    ends = partitioned_by_xla(forget, specs_of(part.ends), part, slots, layer)
    return dataclasses.replace(part, ends=ends)


def for_repeating(cache: Cache) -> Cache:
    """To time one chunk again and again is a long rollback, for which a layer would do no work."""
    ends = None if cache.ends is None else jnp.full_like(cache.ends, UNKNOWN_END)
    return dataclasses.replace(map_parts(for_repeating, cache), ends=ends)


def _at(part: Cache, pages: Array, layer: LayerIndex | None) -> tuple[Array, ...]:
    layer = own_layer(part, layer)
    return (pages,) if layer is None else (layer.nearest(), pages)


def _read(part: Cache, pages: Array, layer: LayerIndex | None) -> Array:
    assert part.ends is not None
    return part.ends.at[_at(part, pages, layer)].get(mode="clip")


def _write(part: Cache, pages: Array, ends: Array, layer: LayerIndex | None) -> Cache:
    """Negative pages are skipped."""
    assert part.ends is not None
    is_kept = pages >= 0 if layer is None else (pages >= 0) & layer.exists()
    at = _at(part, jnp.where(is_kept, pages, part.num_pages), layer)
    return dataclasses.replace(part, ends=part.ends.at[at].set(ends, mode="drop"))
