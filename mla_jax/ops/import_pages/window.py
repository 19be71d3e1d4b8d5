"""Cuts one layer's V4 window into pages of another size.

The pages' ends tell each row's position. From those follow the new pages' ends, and which token
each slot of a tail is to hold. What the part lacks becomes NaN, so that no step can use it unseen.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.cache.raw_fields import NAN_BITS, to_pages, to_raw_fields
from pallas_kernels.page_ends.operands import UNKNOWN_END


class Window(NamedTuple):
    """Some pages of one layer."""

    rows: list[Array]  # of each array of `window_rows`
    tails: list[Array]  # empty in a layer with only a window
    ends: Array


def recut_window(window: Window, part: Cache, cache: Cache) -> Window:
    """From the form of `part` to that of `cache`."""
    assert part.window_rows is not None and cache.window_rows is not None
    old_size, size = part.window_rows.page_size, cache.window_rows.page_size
    count = -(-len(window.ends) * old_size // size)
    # Each new row's index among the old ones, as [pages, size].
    rows = jnp.arange(count * size, dtype=jnp.int32).reshape(count, size)
    old_ends = window.ends.at[rows // old_size].get(mode="fill", fill_value=0)
    positions = (old_ends - 1) // old_size * old_size + rows % old_size
    ends, is_held = _ends(positions, (old_ends > 0) & (positions < old_ends))
    is_unknown = old_ends == UNKNOWN_END
    ends = jnp.where(is_unknown.any(axis=1), UNKNOWN_END, ends)
    is_held |= is_unknown

    fields = [_take(f, rows, is_held) for f in to_raw_fields(part.window_rows, window.rows)]
    new_rows = to_pages(cache.window_rows, fields)
    if part.tails is None or cache.tails is None:
        return Window(new_rows, [], ends)

    old_ring, ring = part.tails.page_size, cache.tails.page_size
    if old_ring < old_size:  # A ring has only its page's last tokens.
        is_held &= ~is_unknown & (positions >= old_ends - old_ring)
    slots = rows // old_size * old_ring + rows % old_size % old_ring
    if ring < size:
        last = (ends[:, None] - 1) % size
        offsets = last - (last - jnp.arange(ring, dtype=jnp.int32)) % ring
        slots, is_held = (jnp.take_along_axis(a, offsets % size, 1) for a in (slots, is_held))
        is_held &= (ends[:, None] > 0) & (offsets >= 0)
    tails = [_take(field, slots, is_held) for field in to_raw_fields(part.tails, window.tails)]
    return Window(new_rows, to_pages(cache.tails, tails), ends)


def _ends(positions: Array, is_written: Array) -> tuple[Array, Array]:
    """A page holds the run of positions from its first row, if a page can begin with that one."""
    size, start = positions.shape[1], positions[:, :1]
    fits = is_written & (positions == start + jnp.arange(size, dtype=jnp.int32))
    is_held = (jnp.cumsum(~fits, axis=1) == 0) & (start % size == 0)
    return jnp.where(is_held, positions + 1, 0).max(axis=1), is_held


def _take(field: Array, rows: Array, is_held: Array) -> Array:
    found = field.at[rows.ravel()].get(mode="clip")
    return jnp.where(is_held.reshape(-1, 1), found, NAN_BITS)
