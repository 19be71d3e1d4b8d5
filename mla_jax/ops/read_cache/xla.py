"""Reads rows from one cache array, on XLA. Each platform has its own way not to copy the array."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.experimental.layout import Layout, with_layout_constraint

from mla_jax.ops.write_cache.xla import lane_axis, row_index
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.target import Target
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import cpu_updates_in_place
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import record
from pallas_kernels.common.tile_math import to_bits
from pallas_kernels.tpu.placement import physical_order

# A TPU gathers this many whole pages at a time, where it cannot gather rows.
_PAGES_AT_A_TIME = 32


@record
class ReadOperands:
    cache: CacheArray
    slots: Array
    layer: LayerIndex | None


def read_rows(operands: ReadOperands, target: Target) -> Array:
    """`[tokens, cache.width]`, with zeros for slots that do not exist."""
    return partitioned_by_xla(functools.partial(_read, target=target), P(), operands)


def gather(array: Array, index: tuple[Array | int | slice, ...], target: Target) -> Array:
    """`array[index]`, with indices clipped."""
    dtype = array.dtype
    if target.platform != "cpu" or cpu_updates_in_place(dtype):
        return array.at[index].get(mode="clip")
    # Inside a loop, the CPU would widen the whole array ahead of it. The barrier ties the bitcast
    # to the gather, which then reads integers in place.
    traced = {axis: at for axis, at in enumerate(index) if isinstance(at, Array)}
    array, traced = lax.optimization_barrier((array, traced))
    index = tuple(traced.get(axis, at) for axis, at in enumerate(index))
    return lax.bitcast_convert_type(to_bits(array).at[index].get(mode="clip"), dtype)


def keep_layout(part: Array) -> Array:
    """Holds a slice of a view in the physical order to that order.

    Left to itself, XLA would pick a layout for the slice, and copy the whole array into it.
    """
    return with_layout_constraint(part, Layout(tuple(range(part.ndim))))


def _read(operands: ReadOperands, target: Target) -> Array:
    cache, layer = operands.cache, operands.cache.layer_number(operands.layer)
    kept = cache.holds(operands.slots, operands.layer)
    slots = jnp.where(kept, operands.slots, 0)
    if target.platform != "tpu" or lane_axis(cache) in cache.channel_axes or len(slots) == 0:
        rows = gather(cache.array, row_index(cache, slots, layer), target)
    elif _has_tokens_on_lanes(cache):
        rows = _through_pages(cache, slots, layer)
    else:
        rows = _by_slices(cache, slots, layer)
    rows = rows.reshape(len(slots), cache.width)
    return jnp.where(kept[:, None], rows, jnp.zeros((), rows.dtype))


def _has_tokens_on_lanes(cache: CacheArray) -> bool:
    """Whether a TPU lays the array out as `[layers, pages, channels, tokens]`."""
    order = physical_order(cache.array.shape, cache.array.dtype)
    in_layer = [axis - cache.layer_axes for axis in order]
    return in_layer[cache.layer_axes :] == [0, *cache.channel_axes, *cache.token_axes]


def _through_pages(cache: CacheArray, slots: Array, layer: Array | int) -> Array:
    """To gather across lanes, a TPU would first transpose the array. It can gather whole pages."""
    dtype, page_size = cache.array.dtype, cache.page_size
    view = cache.array.transpose(physical_order(cache.array.shape, dtype))
    view = view.reshape(-1, cache.width, page_size)

    def read(slots: Array) -> Array:
        pages = view.at[layer * cache.num_pages + slots // page_size].get(mode="clip")
        # A sum picks the token, since XLA would fold a second gather into the first.
        bits = to_bits(pages)
        is_token = jnp.arange(page_size)[None, None] == (slots % page_size)[:, None, None]
        rows = jnp.where(is_token, bits, 0).sum(axis=2, dtype=bits.dtype)
        return lax.bitcast_convert_type(rows, dtype)

    if len(slots) <= _PAGES_AT_A_TIME:
        return read(slots)
    batches = jnp.pad(slots, (0, -len(slots) % _PAGES_AT_A_TIME)).reshape(-1, _PAGES_AT_A_TIME)
    return lax.map(read, batches).reshape(-1, cache.width)[: len(slots)]


def _by_slices(cache: CacheArray, slots: Array, layer: Array | int) -> Array:
    """Even pages lie across lanes here. Slices of a view in the physical order copy nothing."""
    order = physical_order(cache.array.shape, cache.array.dtype)
    view = cache.array.transpose(order)

    def read(slot: Array) -> Array:
        index = row_index(cache, slot, layer)
        is_whole = [isinstance(index[axis], slice) for axis in order]
        corner = [0 if isinstance(at := index[axis], slice) else at for axis in order]
        sizes = [size if whole else 1 for size, whole in zip(view.shape, is_whole, strict=True)]
        return keep_layout(lax.dynamic_slice(view, [jnp.int32(at) for at in corner], sizes))

    return lax.map(read, slots).transpose(0, *(1 + np.argsort(order)).tolist())
