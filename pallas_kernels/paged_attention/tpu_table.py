"""The page table on a TPU, where a kernel reads its entries from SMEM.

A table that fits is there whole. Of a longer one, SMEM holds a *window*. Sequences are visited in
order, so the window seldom moves, unless one prefill has more pages than it holds.
"""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.records import nbytes
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.tiling import require, require_multiple, require_within
from pallas_kernels.common.types import Ref
from pallas_kernels.tpu.launch import Blocked, in_hbm

# XLA tiles a long int32 vector by this many entries, and a DMA takes whole tiles.
TABLE_TILE = 1024
_WINDOW_ENTRIES = 16 * TABLE_TILE
# The compiler keeps some SMEM for itself.
_SPARE_SCALAR_BYTES = 88_576


class TableRoom(NamedTuple):
    """How many entries SMEM holds beside the lengths."""

    entries: int

    @classmethod
    def of(cls, mask: RaggedMask, device: Device) -> "TableRoom":
        entries = (device.scalar_bytes - _SPARE_SCALAR_BYTES - nbytes(mask)) // 4
        require(
            entries >= _WINDOW_ENTRIES,
            f"the lengths of {len(mask.kv_lens):,} sequences do not fit scalar memory",
        )
        return cls(entries)

    def default_window(self, table_size: int, block_pages: int) -> int | None:
        if table_size <= self.entries:
            return None
        return round_up(max(_WINDOW_ENTRIES, 2 * block_pages), TABLE_TILE)

    def check_window(self, window: int | None, table_size: int, block_pages: int) -> None:
        if window is None:
            require(table_size <= self.entries, "the page table does not fit SMEM")
        else:
            require_within("table_window", window, block_pages + TABLE_TILE, self.entries)
            require_multiple("table_window", window, TABLE_TILE)


class WindowScratch(NamedTuple):
    entries: Ref
    start: Ref  # the entry of the table that the window begins with
    semaphore: Ref


def for_scalars(page_table: Array, window: int | None) -> Array | None:
    """All of the table, unless there is a window."""
    return page_table.reshape(-1) if window is None else None


def for_inputs(page_table: Array, window: int | None) -> Blocked | None:
    """The table in HBM, if there is a window. One may start at the table's last tile."""
    if window is None:
        return None
    flat = page_table.reshape(-1)
    return in_hbm(jnp.pad(flat, (0, round_up(len(flat), TABLE_TILE) + window - len(flat))))


@dataclasses.dataclass(frozen=True)
class PageTable:
    flat: Ref  # It lies in SMEM, or with a window in HBM.
    window: WindowScratch | None

    @classmethod
    def of(cls, in_smem: Ref | None, in_hbm: Ref | None, window: WindowScratch | None) -> Self:
        """From the refs of `for_scalars` and `for_inputs`."""
        flat = in_smem if window is None else in_hbm
        assert flat is not None
        return cls(flat, window)

    def begin(self) -> None:
        """Marks the window as holding nothing."""
        if self.window is not None:
            self.window.start[0] = -len(self.window.entries)

    def reach(self, first: Array, count: int) -> tuple[Ref, Array]:
        """SMEM that holds `count` entries from `first` on, and where in it they start."""
        if self.window is None:
            return self.flat, first
        entries, start, semaphore = self.window

        @pl.when((first < start[0]) | (first + count > start[0] + len(entries)))
        def _move() -> None:
            aligned = pl.multiple_of(lax.div(first, TABLE_TILE) * TABLE_TILE, TABLE_TILE)
            source = self.flat.at[pl.ds(aligned, len(entries))]
            dma = pltpu.make_async_copy(source, entries, semaphore)
            dma.start()
            dma.wait()
            start[0] = aligned

        return entries, first - start[0]
