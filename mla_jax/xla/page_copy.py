"""Copies whole pages within one cache array, a layer at a time to keep the temporary small."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from mla_jax.target import Target
from mla_jax.xla.cache_write import is_overwritten, needs_numpy
from mla_jax.xla.partitioning import partitioned_by_xla, specs_of
from pallas_kernels.operands import Plane
from pallas_kernels.tpu.placement import physical_order
from pallas_kernels.varying import varying_axes, varying_over


def copy_plane_pages(plane: Plane, sources: Array, targets: Array, target: Target) -> Array:
    """Returns the plane's array."""
    if len(sources) == 0:
        return plane.array
    if needs_numpy(plane, target):
        return _copy_with_numpy(plane, sources, targets)
    copy = _by_slices if target.platform == "tpu" else _by_scatter
    return partitioned_by_xla(copy, specs_of(plane.array), plane, sources, targets)


def _kept(sources: Array, targets: Array, pages: int) -> Array:
    exists = (sources >= 0) & (sources < pages) & (targets >= 0) & (targets < pages)
    return exists & ~is_overwritten(jnp.where(exists, targets, -1))


def _by_scatter(plane: Plane, sources: Array, targets: Array) -> Array:
    targets = jnp.where(_kept(sources, targets, plane.shape[0]), targets, plane.shape[0])

    def copy_layer(layer: Array, array: Array) -> Array:
        at = (layer,) if plane.stacked else ()
        pages = array.at[*at, sources].get(mode="clip")
        return array.at[*at, targets].set(pages, mode="drop")

    array = varying_over(varying_axes(sources, targets), plane.array)
    return lax.fori_loop(0, plane.num_layers, copy_layer, array)


def _by_slices(plane: Plane, sources: Array, targets: Array) -> Array:
    """A TPU's scatter would copy the cache. Slices of a view in its physical order do not."""
    order = physical_order(plane.array.shape, plane.array.dtype)
    kept = _kept(sources, targets, plane.shape[0])
    kept_first, count = jnp.argsort(~kept), kept.sum(dtype=jnp.int32)
    page_shape = (1, 1, *plane.shape[1:]) if plane.stacked else (1, *plane.shape[1:])

    def copy_layer(layer: Array, view: Array) -> Array:
        def corner(page: Array) -> list[Array]:
            at = [layer, page] if plane.stacked else [page]
            return [at[axis] if axis < len(at) else jnp.int32(0) for axis in order]

        def read(page: Array) -> Array:
            return lax.dynamic_slice(view, corner(page), [page_shape[axis] for axis in order])

        def write(index: Array, view: Array) -> Array:
            pair = kept_first[index]
            return lax.dynamic_update_slice(view, pages[pair], corner(targets[pair]))

        pages = lax.map(read, sources)
        return lax.fori_loop(jnp.int32(0), count, write, view)

    view = varying_over(varying_axes(sources, targets), plane.array.transpose(order))
    view = lax.fori_loop(jnp.int32(0), jnp.int32(plane.num_layers), copy_layer, view)
    return view.transpose(np.argsort(order).tolist())


def _copy_with_numpy(plane: Plane, sources: Array, targets: Array) -> Array:
    is_stacked = plane.stacked

    def copy(_: Any, out: Any, __: Any, *buffers: Any) -> None:
        array, (sources, targets, kept) = np.asarray(out), map(np.asarray, buffers)
        for layer in array if is_stacked else [array]:
            layer[targets[kept]] = layer[sources[kept]]

    call = buffer_callback(copy, jax.eval_shape(lambda: plane.array), input_output_aliases={0: 0})
    copied = call(plane.array, sources, targets, _kept(sources, targets, plane.shape[0]))
    return varying_over(varying_axes(plane, sources, targets), copied)
