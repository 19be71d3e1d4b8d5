"""Merges a tile of rows into a cache in HBM, from inside a kernel.

Narrow rows share words with their neighbours, so a write reads a unit of the cache, merges into
it and writes it back. A tile's tokens are cut into *runs* of consecutive positions within one
unit. All runs of a unit merge, in token order, into one buffer: the last duplicate wins, and no
two DMAs touch the same bytes. Each tile calls, in order:

    read -> merge_and_write -> wait     (the next tile's read must follow that wait)
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import from_words, round_up, to_words
from pallas_kernels.common.types import Dma, Ref, Span
from pallas_kernels.tpu.launch import Blocked
from pallas_kernels.tpu.limits import LANES, SUBLANES
from pallas_kernels.tpu.placement import Placement
from pallas_kernels.tpu.scalars import divide

# XLA tiles a long int32 vector by 1,024, and a block must hold whole tiles.
_SLOT_BLOCK = 1024
_FIBONACCI_HASH = -1640531535  # 2**32 / golden ratio, as an int32
_LARGEST_DECODE_BATCH = 128
PREFILL_UNIT_ROWS = 16


class WriterScratch(NamedTuple):
    units: Ref  # a buffer for each token, since each may lie in a unit of its own
    staged: Ref  # the tile's rows as 32-bit words, with a margin on both sides
    buffer_of: Ref  # a hash table from units to their buffers
    run_start: Ref
    run_stop: Ref
    run_buffer: Ref
    buffer_unit: Ref
    counts: Ref  # the number of runs, and of buffers in use
    semaphore: Ref


def default_unit_rows(tokens: int) -> int:
    """Decode touches one row a unit, so it moves the least it can. Prefill saves on DMAs."""
    return 1 if tokens <= _LARGEST_DECODE_BATCH else PREFILL_UNIT_ROWS


def writer_scratch(placement: Placement, tile: int, dtype: np.dtype) -> WriterScratch:
    margin, window = _margin_and_window(placement)
    length = margin + round_up(tile, _alignment(placement)) + window
    staged = (placement.width, length) if placement.tokens_on_lanes else (length, placement.width)
    runs = pltpu.SMEM((tile + 1,), jnp.int32)
    return WriterScratch(
        units=pltpu.VMEM((tile, *placement.unit), dtype),
        staged=pltpu.VMEM(staged, jnp.int32),
        buffer_of=pltpu.SMEM((pl.next_power_of_2(2 * tile),), jnp.int32),
        run_start=runs,
        run_stop=runs,
        run_buffer=runs,
        buffer_unit=runs,
        counts=pltpu.SMEM((2,), jnp.int32),
        semaphore=pltpu.SemaphoreType.DMA(()),
    )


def writer_bytes(placement: Placement, tile: int, dtype: np.dtype) -> int:
    """VMEM for the scratch, and for a unit and the tile as they are merged."""
    groups, sublanes, lanes = placement.unit
    unit = groups * sublanes * round_up(lanes, LANES)
    staged = math.prod(writer_scratch(placement, tile, dtype).staged.shape)
    return tile * unit * dtype.itemsize + 4 * (2 * staged + 4 * unit)


def layer_to_write(cache: CacheArray, layer: LayerIndex[Ref] | None) -> Array | int:
    return layer.value[0] if cache.stacked and layer is not None else 0


def slots_to_write(cache: CacheArray, slots: Array, layer: LayerIndex | None) -> Array:
    """A writer knows only its own array's layers, so with one it cannot tell a missing layer."""
    return slots if cache.stacked or layer is None else jnp.where(layer.exists(), slots, -1)


def blocked_slots(slots: Array, tile: int, tile_index: Callable[..., Array]) -> Blocked:
    """Slots in SMEM, a block at a time. With several tiles, `tile` must divide 1,024."""
    block = min(len(slots), _SLOT_BLOCK)

    def index(*step: object) -> tuple[Array]:
        return (lax.div(tile_index(*step) * tile, _SLOT_BLOCK),)

    return Blocked(slots, pl.BlockSpec((block,), index, memory_space=pltpu.SMEM))


def _alignment(placement: Placement) -> int:
    return LANES if placement.tokens_on_lanes else SUBLANES


def _margin_and_window(placement: Placement) -> tuple[int, int]:
    """An aligned window covers a unit's worth of staged rows, wherever they start."""
    margin = round_up(placement.unit_length, _alignment(placement))
    return margin, margin + _alignment(placement)


@dataclasses.dataclass(frozen=True)
class RowWriter:
    """The write of one tile, of the `tokens` in the whole call."""

    placement: Placement
    cache: CacheArray  # It gives only shapes.
    view: Ref  # the placement's view of that array
    slots: Ref
    scratch: WriterScratch
    tile_index: Array
    tokens: int
    layer: Array | int  # from `layer_to_write`. If the array lacks it, nothing is written.

    def read(self) -> None:
        """Finds the tile's runs and starts to fetch their units."""
        scratch = self.scratch

        @pl.when(self.tile_index == 0)
        def _clear_hash_table() -> None:
            @pl.loop(0, len(scratch.buffer_of))
            def _for_each_bucket(bucket: Array) -> None:
                scratch.buffer_of[bucket] = -1

        count = jnp.minimum(self._tile, self.tokens - self.tile_index * self._tile)
        count = jnp.where((self.layer >= 0) & (self.layer < self.cache.num_layers), count, 0)

        def visit(batch: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """A branch would cost more than all of this, so idle stores land past the runs."""
            runs, expected = carry
            for token in (batch * SUBLANES + i for i in range(SUBLANES)):
                slot = self._slot(jnp.minimum(token, count - 1))
                kept = (slot >= 0) & (slot < self._layer_length) & (token < count)
                opens = kept & ((slot != expected) | (self._offset(slot) == 0))
                scratch.run_start[runs] = token
                runs += opens.astype(jnp.int32)
                scratch.run_stop[jnp.where(kept, runs - 1, runs)] = token + 1
                expected = jnp.where(kept, slot + 1, -1)
            return runs, expected

        batches = lax.div(count + SUBLANES - 1, SUBLANES)
        runs, _ = lax.fori_loop(0, batches, visit, (jnp.int32(0), jnp.int32(-1)))
        scratch.counts[0] = runs
        scratch.counts[1] = lax.fori_loop(0, runs, self._find_buffer, jnp.int32(0))

    def merge_and_write(self, words: Array) -> None:
        """Merges the tile's rows, given by `to_words`, and starts to write the units back."""
        margin, _ = _margin_and_window(self.placement)
        if self.placement.tokens_on_lanes:
            if padding := -len(words) % LANES:
                words = jnp.concatenate([words, jnp.zeros((padding, words.shape[1]), jnp.int32)])
            self.scratch.staged[:, margin : margin + len(words)] = words.T
        else:
            self.scratch.staged[margin : margin + len(words)] = words
        self.wait()
        pl.loop(0, self.scratch.counts[0])(self._merge_run)
        units = self.scratch.buffer_unit
        self._for_each_buffer(lambda i: self._copy(units[i], i, to_cache=True).start())

    def wait(self) -> None:
        """Waits for the DMAs last started. All have one size, so any descriptor serves."""
        self._for_each_buffer(lambda _: self._copy(0, 0, to_cache=False).wait())

    @property
    def _tile(self) -> int:
        return len(self.scratch.units)

    @property
    def _layer_length(self) -> int:
        return math.prod(self.placement.shape) // self.placement.width // self.cache.num_layers

    def _slot(self, token: Array) -> Array:
        return self.slots[lax.rem(self.tile_index * self._tile, _SLOT_BLOCK) + token]

    def _unit(self, slot: Array) -> Array:
        return self._divmod(slot + self.layer * self._layer_length)[0]

    def _offset(self, slot: Array) -> Array:
        return self._divmod(slot + self.layer * self._layer_length)[1]

    def _divmod(self, position: Array) -> tuple[Array, Array]:
        return divide(position, self.placement.unit_length)

    def _find_buffer(self, run: Array, buffers: Array) -> Array:
        """Gives the run its unit's buffer, which it fetches if it is new. Returns their count."""
        scratch, table = self.scratch, self.scratch.buffer_of
        unit = self._unit(self._slot(scratch.run_start[run]))
        # Entries count from the start of the call, so those of earlier tiles read as empty.
        tile_start = self.tile_index * self._tile

        def holds_another_unit(bucket: Array) -> Array:
            buffer = table[bucket] - tile_start
            return (buffer >= 0) & (scratch.buffer_unit[jnp.maximum(buffer, 0)] != unit)

        hashed = lax.shift_right_logical(unit * _FIBONACCI_HASH, 33 - len(table).bit_length())
        bucket = lax.while_loop(holds_another_unit, lambda b: (b + 1) & (len(table) - 1), hashed)
        is_new = table[bucket] < tile_start
        buffer = jnp.where(is_new, buffers, table[bucket] - tile_start)
        table[bucket], scratch.buffer_unit[buffer] = tile_start + buffer, unit
        scratch.run_buffer[run] = buffer

        @pl.when(is_new)
        def _fetch_unit() -> None:
            self._copy(unit, buffer, to_cache=False).start()

        return buffers + is_new.astype(jnp.int32)

    def _merge_run(self, run: Array) -> None:
        scratch, length = self.scratch, self.placement.unit_length
        axis, align = int(self.placement.tokens_on_lanes), _alignment(self.placement)
        margin, window = _margin_and_window(self.placement)
        start, stop = scratch.run_start[run], scratch.run_stop[run]
        offset = self._offset(self._slot(start))

        origin = margin + start - offset  # the staged row that lands on the unit's first position
        slack = lax.rem(origin, align)
        span = pl.ds(pl.multiple_of(origin - slack, align), window)
        new = scratch.staged[:, span] if axis else scratch.staged[span, :]
        new = pltpu.roll(new, lax.rem(window - slack, window), axis)
        new = lax.slice_in_dim(new, 0, length, axis=axis)

        buffer = scratch.units.at[scratch.run_buffer[run]]
        at = lax.broadcasted_iota(jnp.int32, new.shape, axis)
        old = to_words(buffer[...]).reshape(new.shape)
        merged = jnp.where((at >= offset) & (at < offset + stop - start), new, old)
        buffer[...] = from_words(merged.reshape(buffer.shape), buffer.dtype)

    def _for_each_buffer(self, action: Callable[[Array], None]) -> None:
        pl.loop(0, self.scratch.counts[1])(action)

    def _copy(self, unit: Array | int, buffer: Array | int, *, to_cache: bool) -> Dma:
        extent, cut_axis = self.placement.unit, 2 if self.placement.tokens_on_lanes else 1
        cuts = self.placement.shape[cut_axis] // extent[cut_axis]
        groups = pl.ds(lax.div(unit, cuts) * extent[0], extent[0])
        index: list[Span] = [groups, slice(None), slice(None)]
        if cuts > 1:
            size = extent[cut_axis]
            index[cut_axis] = pl.ds(pl.multiple_of(lax.rem(unit, cuts) * size, size), size)
        in_cache, in_vmem = self.view.at[tuple(index)], self.scratch.units.at[buffer]
        if to_cache:
            return pltpu.make_async_copy(in_vmem, in_cache, self.scratch.semaphore)
        return pltpu.make_async_copy(in_cache, in_vmem, self.scratch.semaphore)
