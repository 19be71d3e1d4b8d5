"""Copies whole pages within one cache array, a layer at a time to keep the temporary small."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from mla_jax.ops.pages.xla import PhysicalView, exists, is_written
from mla_jax.ops.write_cache.xla import needs_numpy
from mla_jax.runtime.callbacks import update_in_place
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.target import Target
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.records import record
from pallas_kernels.common.varying import varying_axes, varying_over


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


def _kept(cache: CacheArray, sources: Array, targets: Array) -> Array:
    return is_written(jnp.where(exists(sources, cache), targets, -1), cache)


def _by_scatter(cache: CacheArray, sources: Array, targets: Array) -> Array:
    targets = jnp.where(_kept(cache, sources, targets), targets, cache.num_pages)

    def copy_layer(layer: Array, array: Array) -> Array:
        at = (layer,) if cache.stacked else ()
        pages = array.at[*at, sources].get(mode="clip")
        return array.at[*at, targets].set(pages, mode="drop")

    array = varying_over(varying_axes(sources, targets), cache.array)
    return lax.fori_loop(0, cache.num_layers, copy_layer, array)


def _by_slices(cache: CacheArray, sources: Array, targets: Array) -> Array:
    physical, kept = PhysicalView.of(cache), _kept(cache, sources, targets)

    def copy_layer(layer: Array, view: Array) -> Array:
        pages = lax.map(lambda page: physical.read(view, layer, page), sources)
        return physical.write(view, layer, pages, targets, kept)

    view = varying_over(varying_axes(sources, targets), physical.enter(cache.array))
    view = lax.fori_loop(jnp.int32(0), jnp.int32(cache.num_layers), copy_layer, view)
    return physical.leave(view)


def _copy_with_numpy(cache: CacheArray, sources: Array, targets: Array) -> Array:
    is_stacked = cache.stacked

    def copy(context: object, out: Array, aliased: Array, *buffers: Array) -> None:
        array, (sources, targets, kept) = np.asarray(out), map(np.asarray, buffers)
        for layer in array if is_stacked else [array]:
            layer[targets[kept]] = layer[sources[kept]]

    call = buffer_callback(copy, jax.eval_shape(lambda: cache.array), input_output_aliases={0: 0})
    copied = call(cache.array, sources, targets, _kept(cache, sources, targets))
    return varying_over(varying_axes(cache, sources, targets), copied)
