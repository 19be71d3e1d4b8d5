"""Writes and reads the rows of one cache array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from mla_jax.target import Target
from mla_jax.xla.partitioning import partitioned_by_xla, specs_of
from pallas_kernels.compat import cpu_updates_in_place
from pallas_kernels.operands import Plane
from pallas_kernels.varying import varying_axes, varying_over


def write_rows(
    plane: Plane, rows: Array, slots: Array, layer: Array | None, target: Target
) -> Array:
    """`rows` is `[tokens, plane.width]`, in the plane's dtype. Returns the plane's array."""
    if len(rows) == 0:
        return plane.array
    rows = rows.reshape(len(rows), *plane.sizes(plane.channel_axes))
    if needs_numpy(plane, target):
        return _write_with_numpy(plane, rows, slots, layer)
    return partitioned_by_xla(_scatter, specs_of(plane.array), plane, rows, slots, layer)


def needs_numpy(plane: Plane, target: Target) -> bool:
    """Whether XLA would walk the whole array to update a part of it, and NumPy can reach it."""
    on_one_cpu = target.platform == "cpu" and not target.is_partitioned
    return on_one_cpu and not cpu_updates_in_place(plane.array.dtype)


def is_overwritten(indices: Array) -> Array:
    """Whether a later entry is equal. A scatter applies duplicates in any order."""
    order = jnp.argsort(indices, stable=True)
    has_next = jnp.append(indices[order[1:]] == indices[order[:-1]], False)
    return jnp.zeros_like(has_next).at[order].set(has_next)


def read_rows(plane: Plane, slots: Array, layer: Array | None) -> Array:
    """`[tokens, plane.width]`, with zeros for slots that do not exist."""
    return partitioned_by_xla(_gather, jax.P(), plane, slots, layer)


def _gather(plane: Plane, slots: Array, layer: Array | None) -> Array:
    kept = plane.holds(slots, layer)
    rows = plane.array.at[_index(plane, jnp.where(kept, slots, 0), layer)].get(mode="clip")
    rows = rows.reshape(len(slots), plane.width)
    return jnp.where(kept[:, None], rows, jnp.zeros((), rows.dtype))


def _index(plane: Plane, slots: Any, layer: Any) -> tuple[Any, ...]:
    at = plane.coordinates(slots)
    return (layer,) * plane.stacked + tuple(at.get(a, slice(None)) for a in range(len(plane.shape)))


def _scatter(plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
    kept = plane.holds(slots, layer) & ~is_overwritten(slots)
    index = _index(plane, jnp.where(kept, slots, plane.num_slots), layer)
    return plane.array.at[index].set(rows, mode="drop")


def _write_with_numpy(plane: Plane, rows: Array, slots: Array, layer: Array | None) -> Array:
    """Has NumPy write into XLA's own buffer, in mid-program.

    For these dtypes every update that XLA offers on CPU walks the whole array, even one between
    bitcasts to integers, which copies nothing.
    """

    def write(_: Any, out: Any, __: Any, *buffers: Any) -> None:
        rows, slots, kept, layer = jax.tree.map(np.asarray, buffers)
        tokens = np.flatnonzero(kept)[::-1]
        last = tokens[np.unique(slots[tokens], return_index=True)[1]]
        if len(last):  # else the layer may not exist, and NumPy would still check its index
            np.asarray(out)[_index(shapes, slots[last], layer)] = rows[last]

    shapes = jax.eval_shape(lambda: plane)  # the callback outlives the trace
    call = buffer_callback(write, shapes.array, input_output_aliases={0: 0})
    written = call(plane.array, rows, slots, plane.holds(slots, layer), layer)
    return varying_over(varying_axes(plane, rows, slots, layer), written)
