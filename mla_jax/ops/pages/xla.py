"""Reads and writes whole pages of one cache array, in every layer, and copies nothing else."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.experimental.buffer_callback import buffer_callback

from mla_jax.ops.read_cache.xla import gather, keep_layout
from mla_jax.ops.write_cache.xla import is_overwritten, needs_numpy
from mla_jax.runtime.callbacks import update_in_place
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.target import Target
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.records import record
from pallas_kernels.common.tile_math import to_bits
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.tpu.placement import physical_order


@record
class PageOperands:
    cache: CacheArray
    pages: Array  # int32 [n]
    values: Array | None = None  # to write: an array like the cache's, of n pages


@dataclasses.dataclass(frozen=True)
class PhysicalView:
    """A TPU's gather or scatter would copy the cache. Slices in its physical order do not."""

    order: tuple[int, ...]
    page_shape: tuple[int, ...]  # of one layer's page, in that order
    stacked: bool

    @classmethod
    def of(cls, cache: CacheArray) -> "PhysicalView":
        order = physical_order(cache.array.shape, cache.array.dtype)
        shape = (1, 1, *cache.shape[1:]) if cache.stacked else (1, *cache.shape[1:])
        return cls(tuple(order), tuple(shape[axis] for axis in order), cache.stacked)

    def enter(self, array: Array) -> Array:
        return array.transpose(self.order)

    def leave(self, view: Array) -> Array:
        return view.transpose(np.argsort(self.order).tolist())

    def read(self, view: Array, layer: Array, page: Array) -> Array:
        return lax.dynamic_slice(view, self._corner(layer, page), self.page_shape)

    def write(self, view: Array, layer: Array, pages: Array, targets: Array, kept: Array) -> Array:
        """`pages` is a stack of what `read` gives."""
        kept_first, count = jnp.argsort(~kept), kept.sum(dtype=jnp.int32)

        def write_one(index: Array, view: Array) -> Array:
            pair = kept_first[index]
            return lax.dynamic_update_slice(view, pages[pair], self._corner(layer, targets[pair]))

        return lax.fori_loop(jnp.int32(0), count, write_one, view)

    def _corner(self, layer: Array, page: Array) -> list[Array]:
        at = [layer, page] if self.stacked else [page]
        return [at[axis] if axis < len(at) else jnp.int32(0) for axis in self.order]


def exists(pages: Array, cache: CacheArray) -> Array:
    return (pages >= 0) & (pages < cache.num_pages)


def is_written(targets: Array, cache: CacheArray) -> Array:
    """Of equal targets, the last wins."""
    return exists(targets, cache) & ~is_overwritten(targets)


def read_pages(operands: PageOperands, target: Target) -> Array:
    """An array like the cache's, of those pages. One that does not exist is all zeros."""

    def read(cache: CacheArray, pages: Array) -> Array:
        is_there = exists(pages, cache)
        pages = jnp.where(is_there, pages, 0)
        if target.platform == "tpu" and len(pages):
            found = _read_by_slices(cache, pages)
        else:
            found = gather(cache.array, _index(cache, pages), target)
        bits = jnp.where(is_there.reshape(-1, *[1] * len(cache.shape[1:])), to_bits(found), 0)
        return lax.bitcast_convert_type(bits, found.dtype)

    return partitioned_by_xla(read, P(), operands.cache, operands.pages)


def write_pages(operands: PageOperands, target: Target) -> Array:
    cache, targets, values = operands.cache, operands.pages, operands.values
    assert values is not None
    if needs_numpy(cache, target):
        return update_in_place(_write_with_numpy, _scatter, cache, targets, values)
    return (_write_by_slices if target.platform == "tpu" else _scatter)(cache, targets, values)


def _index(cache: CacheArray, pages: Array) -> tuple[Array, ...]:
    """With a slice for the layers, XLA would first transpose the array."""
    layers = jnp.arange(cache.num_layers, dtype=jnp.int32)[:, None]
    return (layers, pages[None]) if cache.stacked else (pages,)


def _scatter(cache: CacheArray, targets: Array, values: Array) -> Array:
    targets = jnp.where(is_written(targets, cache), targets, cache.num_pages)
    return cache.array.at[_index(cache, targets)].set(values, mode="drop")


def _read_by_slices(cache: CacheArray, pages: Array) -> Array:
    physical = PhysicalView.of(cache)
    view = physical.enter(cache.array)

    def read_layer(layer: Array) -> Array:
        found = lax.map(lambda page: keep_layout(physical.read(view, layer, page)), pages)
        return jax.vmap(physical.leave)(found).reshape(len(pages), *cache.shape[1:])

    layers = lax.map(read_layer, jnp.arange(cache.num_layers, dtype=jnp.int32))
    return layers if cache.stacked else layers[0]


def _write_by_slices(cache: CacheArray, targets: Array, values: Array) -> Array:
    physical, kept = PhysicalView.of(cache), is_written(targets, cache)

    def write_layer(layer: Array, view: Array) -> Array:
        pages = values[layer][:, None, None] if cache.stacked else values[:, None]
        return physical.write(view, layer, jax.vmap(physical.enter)(pages), targets, kept)

    view = varying_over(varying_axes(targets, values), physical.enter(cache.array))
    view = lax.fori_loop(jnp.int32(0), jnp.int32(cache.num_layers), write_layer, view)
    return physical.leave(view)


def _write_with_numpy(cache: CacheArray, targets: Array, values: Array) -> Array:
    is_stacked = cache.stacked

    def write(context: object, out: Array, aliased: Array, *buffers: Array) -> None:
        array, (targets, kept, values) = np.asarray(out), map(np.asarray, buffers)
        for layer, pages in zip(array, values, strict=True) if is_stacked else [(array, values)]:
            layer[targets[kept]] = pages[kept]

    call = buffer_callback(write, jax.eval_shape(lambda: cache.array), input_output_aliases={0: 0})
    written = call(cache.array, targets, is_written(targets, cache), values)
    return varying_over(varying_axes(cache, targets, values), written)
