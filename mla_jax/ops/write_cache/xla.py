"""Finishes rows, and writes them into one cache array, on XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from mla_jax.runtime.callbacks import update_in_place
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F16, F32
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import cpu_updates_in_place
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.row_codecs import encode
from pallas_kernels.common.tile_math import rms_norm, rotate
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.finish_rows.operands import Rows
from pallas_kernels.tpu.placement import physical_order
from pallas_kernels.write_cache.operands import WriteOperands

LAYOUT_CURE = 'Use layout="packed", or 128 tokens a page with widths that are multiples of 16'


def finish_fields(operands: Rows, target: Target) -> tuple[Array, ...]:
    """Each field of the rows, encoded."""
    source, *others = operands.sources
    row = source[:, operands.start : operands.start + operands.width].astype(F32)
    if operands.is_centred:
        row -= row.mean(axis=1, keepdims=True)
    layer = operands.layer if operands.stacked_norm else None
    row = rms_norm(row, one_layer_of_weights(operands.norm, layer, target))
    if (rope := operands.rope) is not None:
        edges = operands.rope_start, operands.rope_start + rope.cos.shape[1]
        ahead, turning, after = jnp.split(row, edges, axis=1)
        row = jnp.concatenate([ahead, rotate(turning, rope, operands.rope_pairs), after], axis=1)
    return tuple(map(encode, (row, *others), operands.codecs))


def write_rows(operands: WriteOperands, target: Target) -> Array:
    cache, rows = operands.cache, operands.rows
    if len(rows) == 0:
        return cache.array
    rows = rows.reshape(len(rows), *cache.sizes(cache.channel_axes))
    arguments = cache, rows, operands.slots, operands.layer
    if needs_numpy(cache, target):
        return update_in_place(_write_with_numpy, _scatter, *arguments)
    is_scales_on_tpu = target.platform == "tpu" and not cache.channel_axes
    scatter = _scatter_as_it_lies if is_scales_on_tpu else _scatter
    return partitioned_by_xla(scatter, specs_of(cache.array), *arguments)


def copy_warning(operands: WriteOperands, target: Target) -> str | None:
    """A TPU's scatter is in place only where a row's channels lie along the lanes."""
    cache, array = operands.cache, operands.cache.array
    if target.platform != "tpu":
        return None
    if array.dtype == F16:
        cure = "Use bfloat16"
    elif lane_axis(cache) not in cache.channel_axes:
        cure = LAYOUT_CURE
    else:
        return None
    return f"It may copy all of the cache array {list(array.shape)} at every call. {cure}"


def lane_axis(cache: CacheArray) -> int:
    """The axis that a TPU lays along its lanes. That of the layers is -1."""
    return physical_order(cache.array.shape, cache.array.dtype)[-1] - cache.layer_axes


def needs_numpy(cache: CacheArray, target: Target) -> bool:
    """Whether XLA would walk the whole array to update a part of it, and NumPy can reach it."""
    on_one_cpu = target.platform == "cpu" and not target.is_partitioned
    return on_one_cpu and not cpu_updates_in_place(cache.array.dtype)


def is_overwritten(indices: Array) -> Array:
    """Whether a later entry is equal. A scatter applies duplicates in any order."""
    order = jnp.argsort(indices, stable=True)
    has_next = jnp.append(indices[order[1:]] == indices[order[:-1]], False)
    return jnp.zeros_like(has_next).at[order].set(has_next)


def row_index(
    cache: CacheArray, slots: Array, layer: Array | int
) -> tuple[Array | int | slice, ...]:
    """Indexes the array at the rows of `slots`."""
    at = cache.coordinates(slots)
    in_layer = tuple(at.get(axis, slice(None)) for axis in range(len(cache.shape)))
    return (layer, *in_layer) if cache.stacked else in_layer


def _scatter(cache: CacheArray, rows: Array, slots: Array, layer: LayerIndex | None) -> Array:
    return cache.array.at[_targets(cache, slots, layer)].set(rows, mode="drop")


def _scatter_as_it_lies(
    cache: CacheArray, values: Array, slots: Array, layer: LayerIndex | None
) -> Array:
    """For one value a token. A TPU lays short pages across its lanes, and would copy them back."""
    order = physical_order(cache.array.shape, cache.array.dtype)
    index = _targets(cache, slots, layer)
    view = cache.array.transpose(order).at[tuple(index[axis] for axis in order)]
    return view.set(values, mode="drop").transpose(np.argsort(order))


def _targets(
    cache: CacheArray, slots: Array, layer: LayerIndex | None
) -> tuple[Array | int | slice, ...]:
    """A row that is not to be written points past the array's end."""
    kept = cache.holds(slots, layer) & ~is_overwritten(slots)
    return row_index(cache, jnp.where(kept, slots, cache.num_slots), cache.layer_number(layer))


def _write_with_numpy(
    cache: CacheArray, rows: Array, slots: Array, layer: LayerIndex | None
) -> Array:
    """Has NumPy write into XLA's own buffer, in mid-program.

    For these dtypes every update that XLA offers on CPU walks the whole array, even one between
    bitcasts to integers, which copies nothing.
    """
    shapes = jax.eval_shape(lambda: cache)  # The callback outlives the trace.

    def write(context: object, out: Array, aliased: Array, *buffers: Array) -> None:
        rows, slots, kept, layer_number = jax.tree.map(np.asarray, buffers)
        tokens = np.flatnonzero(kept)[::-1]
        last = tokens[np.unique(slots[tokens], return_index=True)[1]]
        np.asarray(out)[row_index(shapes, slots[last], layer_number)] = rows[last]

    call = buffer_callback(write, shapes.array, input_output_aliases={0: 0})
    number = cache.layer_number(layer) if cache.stacked else None
    written = call(cache.array, rows, slots, cache.holds(slots, layer), number)
    return varying_over(varying_axes(cache, rows, slots, layer), written)
