"""The stages that take rows to a cache, for arguments that have been checked."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.cache import Cache, cache_arrays
from mla_jax.cache.page_ends import forget_ends
from mla_jax.cache.rows import places_of, to_rows
from mla_jax.ops.write_cache import xla
from mla_jax.runtime.stages import Dispatcher, Stage
from mla_jax.runtime.target import Target
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.finish_rows import entry as finish_entry
from pallas_kernels.finish_rows.gpu_tiling import GpuTiling as FinishTiling
from pallas_kernels.finish_rows.operands import FinishOperands, Rows
from pallas_kernels.write_cache import entry
from pallas_kernels.write_cache.gpu_tiling import GpuTiling
from pallas_kernels.write_cache.operands import WriteOperands
from pallas_kernels.write_cache.tpu_tiling import TpuTiling

WRITE_ROWS: Stage[WriteOperands, Array] = Stage(
    name="write_rows",
    count_tokens=lambda operands: len(operands.rows),
    xla=xla.write_rows,
    kernel=entry.write_rows,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
    copy_warning=xla.copy_warning,
)
WRITE_SCALES: Stage[WriteOperands, Array] = Stage(
    name="write_scales",
    count_tokens=WRITE_ROWS.count_tokens,
    xla=xla.write_rows,
    kernel=entry.write_rows,
    tilings={"gpu": GpuTiling},
    left_to_xla={"tpu": "it is a scatter of a few bytes a token"},
)
FINISH_ROWS: Stage[FinishOperands, list[tuple[Array, ...]]] = Stage(
    name="finish_rows",
    count_tokens=lambda operands: operands.tokens,
    xla=lambda operands, target: [
        write_on_xla(rows.write, xla.finish_fields(rows, target), rows.layer, target)
        for rows in operands.targets
    ],
    kernel=finish_entry.finish_rows,
    tilings={"gpu": FinishTiling},
)


def finish_rows(dispatcher: Dispatcher, *targets: Rows) -> list[tuple[Array, ...]]:
    """In one kernel where there is one. Otherwise XLA makes the fields, for `write_fields`."""
    if dispatcher.has_kernel(FINISH_ROWS, FinishOperands(targets)):
        return dispatcher.run(FINISH_ROWS, FinishOperands(targets))
    return [
        write_fields(dispatcher, rows.write, xla.finish_fields(rows, dispatcher.target), rows.layer)
        for rows in targets
    ]


def write_fields(
    dispatcher: Dispatcher, write: CacheWrite, fields: Sequence[Array], layer: LayerIndex | None
) -> tuple[Array, ...]:
    """Writes the fields of each row, which are already encoded. Each array is a stage."""
    return _write(dispatcher.run, write, fields, layer)


def write_on_xla(
    write: CacheWrite, fields: Sequence[Array], layer: LayerIndex | None, target: Target
) -> tuple[Array, ...]:
    """The same, in the place of a kernel that would have fused it."""
    return _write(lambda stage, operands: stage.xla(operands, target), write, fields, layer)


def _write(
    run: Callable[[Stage[WriteOperands, Array], WriteOperands], Array],
    write: CacheWrite,
    fields: Sequence[Array],
    layer: LayerIndex | None,
) -> tuple[Array, ...]:
    if (pages := write.scale_pages) is not None:
        (whole,), (rows, scales) = write.arrays, to_rows(write, fields)
        place, _ = places_of([whole], pages, write.slots)
        array = run(WRITE_ROWS, WriteOperands(whole, rows, place.slots, layer))
        _, place = places_of([dataclasses.replace(whole, array=array)], pages, write.slots)
        array = run(WRITE_SCALES, WriteOperands(place.array, scales, place.slots, layer))
        return (array.reshape(whole.array.shape),)
    arrays = []
    for own, rows in zip(write.arrays, to_rows(write, fields), strict=True):
        stage = WRITE_ROWS if own.channel_axes else WRITE_SCALES
        arrays.append(run(stage, WriteOperands(own, rows, write.slots, layer)))
    return tuple(arrays)


def outdate_the_rest(
    dispatcher: Dispatcher, cache: Cache, slots: Array, layer: LayerIndex | None
) -> Cache:
    """After a write of rows alone, what else is kept for those slots is another token's."""
    if cache.ends is not None:
        cache = forget_ends(cache, slots, layer)
    if (keys := cache.indexer) is None:
        return cache
    # A selection that meets NaN keys gives NaN.
    if cache.window_rows is None and cache.tails is not None:  # The keys are pooled from these.
        cache = dataclasses.replace(cache, tails=_write_nan(dispatcher, cache.tails, slots, layer))
        slots //= keys.compress_ratio
    return dataclasses.replace(cache, indexer=_write_nan(dispatcher, keys, slots, layer))


def _write_nan(
    dispatcher: Dispatcher, part: Cache, slots: Array, layer: LayerIndex | None
) -> Cache:
    """Of fp8 keys, the scales are enough."""
    *codes, last = cache_arrays(part)
    nan = jnp.full((len(slots), last.width), jnp.nan, last.array.dtype)
    stage = WRITE_SCALES if codes else WRITE_ROWS
    written = dispatcher.run(stage, WriteOperands(last, nan, slots, layer))
    return dataclasses.replace(part, arrays=(*part.arrays[:-1], written))
