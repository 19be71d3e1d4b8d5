"""Copies whole pages within one cache array, a layer at a time to keep the temporary small."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from mla_jax.ops.write_cache.xla import is_overwritten, needs_numpy
from mla_jax.runtime.callbacks import update_in_place
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.target import Target
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.records import record
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.tpu.placement import physical_order


@record
class CopyOperands:
    cache: CacheArray
    sources: Array
    targets: Array


def copy_pages(operands: CopyOperands, target: Target) -> Array:
    cache, sources, targets = operands.cache, operands.sources, operands.targets
    if len(sources) == 0 or cache.num_pages == 0:
        return cache.array
    if needs_numpy(cache, target):
        return update_in_place(_copy_with_numpy, _by_scatter, cache, sources, targets)
    copy = _by_slices if target.platform == "tpu" else _by_scatter
    return partitioned_by_xla(copy, specs_of(cache.array), cache, sources, targets)


def _kept(sources: Array, targets: Array, pages: int) -> Array:
    exists = (sources >= 0) & (sources < pages) & (targets >= 0) & (targets < pages)
    return exists & ~is_overwritten(jnp.where(exists, targets, -1))


def _by_scatter(cache: CacheArray, sources: Array, targets: Array) -> Array:
    targets = jnp.where(_kept(sources, targets, cache.num_pages), targets, cache.num_pages)

    def copy_layer(layer: Array, array: Array) -> Array:
        at = (layer,) if cache.stacked else ()
        pages = array.at[*at, sources].get(mode="clip")
        return array.at[*at, targets].set(pages, mode="drop")

    array = varying_over(varying_axes(sources, targets), cache.array)
    return lax.fori_loop(0, cache.num_layers, copy_layer, array)


def _by_slices(cache: CacheArray, sources: Array, targets: Array) -> Array:
    """A TPU's scatter would copy the cache. Slices of a view in its physical order do not."""
    order = physical_order(cache.array.shape, cache.array.dtype)
    kept = _kept(sources, targets, cache.num_pages)
    kept_first, count = jnp.argsort(~kept), kept.sum(dtype=jnp.int32)
    page_shape = (1, 1, *cache.shape[1:]) if cache.stacked else (1, *cache.shape[1:])

    def copy_layer(layer: Array, view: Array) -> Array:
        def corner(page: Array) -> list[Array]:
            at = [layer, page] if cache.stacked else [page]
            return [at[axis] if axis < len(at) else jnp.int32(0) for axis in order]

        def read(page: Array) -> Array:
            return lax.dynamic_slice(view, corner(page), [page_shape[axis] for axis in order])

        def write(index: Array, view: Array) -> Array:
            pair = kept_first[index]
            return lax.dynamic_update_slice(view, pages[pair], corner(targets[pair]))

        pages = lax.map(read, sources)
        return lax.fori_loop(jnp.int32(0), count, write, view)

    view = varying_over(varying_axes(sources, targets), cache.array.transpose(order))
    view = lax.fori_loop(jnp.int32(0), jnp.int32(cache.num_layers), copy_layer, view)
    return view.transpose(np.argsort(order).tolist())


def _copy_with_numpy(cache: CacheArray, sources: Array, targets: Array) -> Array:
    is_stacked = cache.stacked

    def copy(context: object, out: Array, aliased: Array, *buffers: Array) -> None:
        array, (sources, targets, kept) = np.asarray(out), map(np.asarray, buffers)
        for layer in array if is_stacked else [array]:
            layer[targets[kept]] = layer[sources[kept]]

    call = buffer_callback(copy, jax.eval_shape(lambda: cache.array), input_output_aliases={0: 0})
    copied = call(cache.array, sources, targets, _kept(sources, targets, cache.num_pages))
    return varying_over(varying_axes(cache, sources, targets), copied)
