"""Writes and reads the rows of one cache array."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.operands import Plane
from pallas_kernels.tile_math import bits_dtype


def write_rows(
    plane: Plane, rows: Array, slots: Array, layer: Array | None, platform: str
) -> Array:
    """`rows` is `[tokens, plane.width]`, in the plane's dtype. Returns the plane's array."""
    if len(rows) == 0:
        return plane.array
    write = _write_in_turn if platform == "cpu" else _scatter
    return write(plane, rows, slots, layer)


def read_rows(plane: Plane, slots: Array, layer: Array | None) -> Array:
    """`[tokens, plane.width]`, with zeros for slots that do not exist."""
    kept = plane.holds(slots, layer)
    rows = plane.array.at[_index(plane, jnp.where(kept, slots, 0), layer)].get(mode="clip")
    rows = rows.reshape(len(slots), plane.width)
    return jnp.where(kept[:, None], rows, jnp.zeros((), rows.dtype))


def _index(plane: Plane, slots: Array, layer: Array | None, elsewhere: Any = slice(None)) -> tuple:
    at = plane.coordinates(slots)
    return (layer,) * plane.stacked + tuple(at.get(a, elsewhere) for a in range(len(plane.shape)))


def _scatter(plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
    # A scatter applies duplicates in any order, so all but the last are dropped first.
    order = jnp.argsort(slots, stable=True)
    overwritten = jnp.append(slots[order[1:]] == slots[order[:-1]], False)
    kept = plane.holds(slots, layer) & ~jnp.zeros_like(overwritten).at[order].set(overwritten)
    index = _index(plane, jnp.where(kept, slots, plane.num_slots), layer)
    rows = rows.reshape(len(rows), *plane.sizes(plane.channel_axes))
    return plane.array.at[index].set(rows, mode="drop")


def _write_in_turn(plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
    """On CPU a scatter of bfloat16 or fp8 converts the whole cache, and so does an update.

    An update of integers does not, as long as the bitcasts stand inside the loop.
    """
    kept = plane.holds(slots, layer)
    kept_first = jnp.argsort(~kept, stable=True)
    bits = bits_dtype(rows.dtype)
    row_shape = [1 if a in plane.slot_axes else size for a, size in enumerate(plane.shape)]
    rows = lax.bitcast_convert_type(rows, bits).reshape(-1, *[1] * plane.stacked, *row_shape)

    def write(turn: Array, array: Array) -> Array:
        token = kept_first[turn]
        corner = _index(plane, slots[token], layer, elsewhere=jnp.int32(0))
        updated = lax.dynamic_update_slice(
            lax.bitcast_convert_type(array, bits), rows[token], corner
        )
        return lax.bitcast_convert_type(updated, array.dtype)

    return lax.fori_loop(0, kept.sum(), write, plane.array)
