"""The key source on a TPU for a table that lists slots: a DMA for each key.

A DMA cannot take less than a row of 32-bit words. So a key arrives with the neighbours that share
its words, and is shifted out of them as it is read. The scalar unit, which issues the DMAs, sets
the pace. To spare it, the slots are clipped and the shifts worked out ahead of the launch, and one
wait serves a whole block.
"""

import dataclasses
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import from_words
from pallas_kernels.common.tiling import require
from pallas_kernels.common.types import Dma, Leaf, Ref
from pallas_kernels.paged_attention import tpu_rows
from pallas_kernels.paged_attention.block import KeyBlock
from pallas_kernels.paged_attention.operands import PagedKeys
from pallas_kernels.paged_attention.tpu_keys import KeySource, way_to_read
from pallas_kernels.paged_attention.tpu_pages import WholePages, keep_first
from pallas_kernels.paged_attention.tpu_rows import SingleRows
from pallas_kernels.paged_attention.tpu_table import PageTable
from pallas_kernels.tpu.limits import LANES, SUBLANES
from pallas_kernels.tpu.placement import rows_per_word
from pallas_kernels.tpu.scalars import divide
from pallas_kernels.tpu.vmem import aligned_span, wait_for_all

# This many DMAs are unrolled, and a block's keys are rounded up to it.
_ROUND = 16


class SlotInputs(NamedTuple, Generic[Leaf]):
    rows: Leaf  # the cache array, in its short groups or else `by_word_rows`
    shifts: Leaf  # [table entries / LANES, 1, LANES]: the bit at which a key starts in its words


class SlotScratch(NamedTuple):
    """Each has an entry for each of the two buffers."""

    rows: Ref
    shifts: Ref
    row_semaphores: Ref
    shift_semaphores: Ref


@dataclasses.dataclass(frozen=True)
class SlotRows:
    """How one array is read by slot."""

    way: WholePages | SingleRows

    @classmethod
    def of(cls, cache: CacheArray) -> "SlotRows":
        """Raises `Unsupported` where a DMA cannot take one row of words."""
        rows = cls(way_to_read(cache))
        if isinstance(rows.way, WholePages):
            placement = rows.way.placement
            require(
                not placement.tokens_on_lanes
                and (rows.has_short_groups or placement.shape[1] % SUBLANES == 0),
                f"one token's row of {cache.array.dtype}{list(cache.array.shape)} cannot be "
                'fetched alone. Use layout="packed", with its default packing',
            )
        return rows

    @property
    def cache(self) -> CacheArray:
        return self.way.cache

    @property
    def rows_per_word(self) -> int:
        return rows_per_word(self.cache.array.dtype)

    @property
    def has_short_groups(self) -> bool:
        """Whether a group is one row of words, as in "packed". It is then fetched as it is."""
        way = self.way
        return isinstance(way, WholePages) and way.placement.shape[1] == self.rows_per_word

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """Each slot's group within its layer, and its sublane."""
        if isinstance(self.way, WholePages):
            return divide(slots, self.way.placement.shape[1])
        page, token = divide(slots, self.cache.page_size)
        return token, page

    @property
    def layer_groups(self) -> int:
        if isinstance(self.way, WholePages):
            return self.way.groups * self.cache.num_pages
        return self.cache.page_size

    def inputs(self, slots: Array) -> SlotInputs:
        view = self.way.view()
        if isinstance(self.way, WholePages) and not self.has_short_groups:
            view = tpu_rows.by_word_rows(view)
        shifts = tpu_rows.word_shift(self.locate(slots)[1], self.cache.array.dtype)
        return SlotInputs(view, shifts.reshape(-1, 1, LANES))

    def scratch(self, keys: int) -> SlotScratch:
        rows = tpu_rows.word_buffers(self.cache, keys)
        if self.has_short_groups:
            group = self.rows_per_word, self.cache.width
            rows = pltpu.VMEM((2, keys, *group), self.cache.array.dtype)
        shifts = pltpu.VMEM((2, keys // LANES, 1, LANES), jnp.int32)
        semaphores = pltpu.SemaphoreType.DMA((2,))
        return SlotScratch(rows, shifts, semaphores, semaphores)


@dataclasses.dataclass(frozen=True)
class SlotReader:
    """Its methods take one of the two buffers, and a key's position in it."""

    rows: SlotRows
    inputs: SlotInputs[Ref]
    scratch: SlotScratch
    first_group: Array | int  # of the layer

    def start(self, slot: Array, buffer: Array, position: Array) -> None:
        (group, sublane), view = self.rows.locate(slot), self.inputs.rows
        if self.rows.has_short_groups:
            source = view.at[pl.ds(self.first_group + group, 1)]
            target = self.scratch.rows.at[buffer, pl.ds(position, 1)]
        else:
            source = tpu_rows.word_row(view, self.first_group + group, sublane)
            target = self.scratch.rows.at[buffer, position]
        pltpu.make_async_copy(source, target, self.scratch.row_semaphores.at[buffer]).start()

    def wait(self, buffer: Array, keys: int) -> None:
        """Waits for as many bytes as that many keys have."""
        rows = self.scratch.rows.at[buffer, pl.ds(0, keys)]
        wait_for_all(rows, self.scratch.row_semaphores.at[buffer])

    def copy_shifts(self, first_entry: Array | int, buffer: Array) -> Dma:
        shifts, target = self.inputs.shifts, self.scratch.shifts.at[buffer]
        source = shifts.at[pl.ds(lax.div(first_entry, LANES), target.shape[0])]
        return pltpu.make_async_copy(source, target, self.scratch.shift_semaphores.at[buffer])

    def clear(self, buffer: Array, chunk: Array, keep: Array) -> None:
        """Zeroes all but the first `keep` keys of a chunk of `LANES`."""
        rows = self.scratch.rows.at[buffer, aligned_span(chunk, LANES)]
        keep_first(rows, lax.broadcasted_iota(jnp.int32, rows.shape, 0), keep)

    def keys(self, buffer: Array, position: Array | int, count: int, channels: slice) -> KeyBlock:
        first, cache = pl.multiple_of(jnp.int32(position), LANES), self.rows.cache
        if self.rows.has_short_groups:
            groups = self.scratch.rows[buffer, pl.ds(first, count)]
            words = pltpu.bitcast(groups.reshape(-1, cache.width), jnp.int32)
        else:
            words = tpu_rows.load_words(self.scratch.rows, buffer, pl.ds(first, count))
        # A chunk's shifts lie along the lanes, and its keys along the sublanes.
        chunk, _ = divide(first, LANES)
        rows = (self.scratch.shifts[buffer, chunk + i] for i in range(count // LANES))
        shifts = jnp.concatenate([jnp.broadcast_to(row, (LANES, LANES)).T for row in rows])
        words >>= jnp.concatenate([shifts] * (cache.width // LANES), axis=1)
        return KeyBlock(from_words(words, cache.array.dtype)[:, channels])


def in_whole_blocks(keys: PagedKeys, block_keys: int) -> PagedKeys:
    """With a table of whole blocks, all of whose entries are slots that exist."""
    table = jnp.pad(keys.page_table, [(0, 0), (0, -keys.pages_per_sequence % block_keys)])
    return dataclasses.replace(keys, page_table=keys.nearest_page(table))


@dataclasses.dataclass(frozen=True)
class GatheredSource(KeySource[SlotReader]):
    """Its keys are `in_whole_blocks`, and a page is one key."""

    @staticmethod
    def inputs(keys: PagedKeys) -> list[SlotInputs]:
        return [SlotRows.of(cache).inputs(keys.page_table) for cache in keys.arrays]

    @staticmethod
    def scratch(keys: PagedKeys, block_pages: int) -> list[SlotScratch]:
        return [SlotRows.of(cache).scratch(block_pages) for cache in keys.arrays]

    @classmethod
    def of(
        cls,
        keys: PagedKeys,
        block_pages: int,
        inputs: list[SlotInputs[Ref]],
        table: PageTable,
        layer: LayerIndex[Ref] | None,
        scratch: list[SlotScratch],
    ) -> "GatheredSource":
        number, readers = keys.arrays[0].layer_number(layer), []
        for cache, own_inputs, own_scratch in zip(keys.arrays, inputs, scratch, strict=True):
            rows = SlotRows.of(cache)
            readers.append(SlotReader(rows, own_inputs, own_scratch, number * rows.layer_groups))
        return cls(keys, block_pages, readers, table)

    def fetch(self, first_entry: Array, length: Array, block: Array, buffer: Array) -> None:
        entries, first = self.table.reach(first_entry, self.block_pages)

        @pl.when(length > 0)
        def _fetch_shifts() -> None:
            for reader in self.readers:
                reader.copy_shifts(first_entry, buffer).start()

        @pl.loop(0, self._rounds(length, block))
        def _for_each_round(index: Array) -> None:
            # The loads come first, so that no DMA waits for one.
            positions = [index * _ROUND + offset for offset in range(_ROUND)]
            slots = [entries[first + position] for position in positions]
            for position, slot in zip(positions, slots, strict=True):
                for reader in self.readers:
                    reader.start(slot, buffer, position)

    def wait(self, length: Array, block: Array, buffer: Array) -> None:
        def wait_for(keys: int) -> None:
            for reader in self.readers:
                reader.wait(buffer, keys)

        rounds = self._rounds(length, block)
        is_full = rounds * _ROUND == self.block_keys
        run_if(is_full, wait_for, self.block_keys)
        pl.loop(0, jnp.where(is_full, 0, rounds))(lambda _: wait_for(_ROUND))
        for reader in self.readers:
            reader.copy_shifts(0, buffer).wait()

    def hide_unused(self, buffer: Array, keys: Array, pages: Array) -> None:
        @pl.loop(lax.div(keys, LANES), lax.div(pages, LANES))
        def _for_each_chunk(chunk: Array) -> None:
            self.readers[0].clear(buffer, chunk, keys - chunk * LANES)

    def _rounds(self, length: Array, block: Array) -> Array:
        return pl.cdiv(self.keys_in(length, block), _ROUND)
