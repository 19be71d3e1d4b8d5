"""Copies whole pages within one cache array, a layer at a time to keep the temporary small."""

import functools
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
from pallas_kernels.varying import varying_axes, varying_over


def copy_plane_pages(plane: Plane, sources: Array, targets: Array, target: Target) -> Array:
    """Returns the plane's array."""
    if len(sources) == 0:
        return plane.array
    if needs_numpy(plane, target):
        return _copy_with_numpy(plane, sources, targets)
    copy = functools.partial(_copy, _by_slices if target.platform == "tpu" else _by_scatter)
    return partitioned_by_xla(copy, specs_of(plane.array), plane, sources, targets)


def _kept(sources: Array, targets: Array, pages: int) -> Array:
    exists = (sources >= 0) & (sources < pages) & (targets >= 0) & (targets < pages)
    return exists & ~is_overwritten(jnp.where(exists, targets, -1))


def _copy(copy_layer: Any, plane: Plane, sources: Array, targets: Array) -> Array:
    kept = _kept(sources, targets, plane.shape[0])
    layers = plane.array if plane.stacked else plane.array[None]
    layers = varying_over(varying_axes(sources, targets), layers)
    body = functools.partial(copy_layer, sources=sources, targets=targets, kept=kept)
    return lax.fori_loop(0, len(layers), body, layers).reshape(plane.array.shape)


def _by_scatter(layer: Array, layers: Array, sources: Array, targets: Array, kept: Array) -> Array:
    pages = layers.at[layer, sources].get(mode="clip")
    return layers.at[layer, jnp.where(kept, targets, layers.shape[1])].set(pages, mode="drop")


def _by_slices(layer: Array, layers: Array, sources: Array, targets: Array, kept: Array) -> Array:
    """A TPU's gather and scatter would copy the cache into another layout. Slices take any."""
    corner, page_shape = (jnp.int32(0),) * (layers.ndim - 2), (1, 1, *layers.shape[2:])
    layer, kept_first = jnp.int32(layer), jnp.argsort(~kept)
    pages = lax.map(
        lambda page: lax.dynamic_slice(layers, (layer, page, *corner), page_shape), sources
    )

    def write(index: Array, layers: Array) -> Array:
        pair = kept_first[index]
        return lax.dynamic_update_slice(layers, pages[pair], (layer, targets[pair], *corner))

    return lax.fori_loop(jnp.int32(0), kept.sum(dtype=jnp.int32), write, layers)


def _copy_with_numpy(plane: Plane, sources: Array, targets: Array) -> Array:
    is_stacked = plane.stacked

    def copy(_: Any, out: Any, __: Any, *buffers: Any) -> None:
        array, (sources, targets, kept) = np.asarray(out), map(np.asarray, buffers)
        for layer in array if is_stacked else [array]:
            layer[targets[kept]] = layer[sources[kept]]

    call = buffer_callback(copy, jax.eval_shape(lambda: plane.array), input_output_aliases={0: 0})
    copied = call(plane.array, sources, targets, _kept(sources, targets, plane.shape[0]))
    return varying_over(varying_axes(plane, sources, targets), copied)
