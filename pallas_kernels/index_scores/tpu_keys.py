"""The indexer's keys on a TPU: attention's key source, with the scales of 8-bit keys beside it."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Dma, Ref
from pallas_kernels.paged_attention.operands import PagedKeys
from pallas_kernels.paged_attention.tpu_keys import PagedSource
from pallas_kernels.tpu.limits import LANES, SUBLANES
from pallas_kernels.tpu.placement import by_tiles, physical_order
from pallas_kernels.tpu.scalars import divide
from pallas_kernels.tpu.vmem import wait_for_all


class ScaleScratch(NamedTuple):
    rows: Ref  # [2, lane tiles of a row, pages, LANES]
    semaphores: Ref


@dataclasses.dataclass(frozen=True)
class ScaleRows:
    """The keys' scales, as a row of whole lanes for each page, which is what a DMA can take.

    They are read in place if they lie so. Otherwise one layer's are copied ahead of the launch,
    and a short page's are repeated along the lanes. The view is `by_tiles`, since a DMA can take a
    single row only from an array that is one tile wide.
    """

    keys: PagedKeys
    scales: Array  # Inside the kernel these two give only shapes.

    @property
    def lanes(self) -> int:
        return max(self.keys.page_size, LANES)

    @property
    def is_in_place(self) -> bool:
        *_, sublane_axis, lane_axis = self._order
        has_whole_tiles = self.lanes == LANES or self.scales.shape[sublane_axis] % SUBLANES == 0
        has_pages_in_rows = self.keys.page_size == self.lanes and lane_axis == self.scales.ndim - 1
        return has_pages_in_rows and has_whole_tiles

    def view(self) -> Array:
        rows = self._rows()
        height = rows.shape[1] if self.lanes == LANES else math.gcd(rows.shape[1], SUBLANES)
        return by_tiles(rows, height)

    def row(self, view: Ref, layer: Array | int, page: Array | int) -> Ref:
        major, sublane = layer if self.is_in_place else 0, page
        if self.is_in_place and self._order == (1, 0, 2):  # The layers lie along the sublanes.
            major, sublane = page, layer
        if view.shape[1] == 1:
            return view.at[major, 0, :, pl.ds(sublane, 1)]
        strip, in_strip = divide(jnp.int32(sublane), view.shape[3])
        return view.at[major, strip, :, pl.ds(in_strip, 1)]

    def scratch(self, pages: int) -> ScaleScratch:
        rows = pltpu.VMEM((2, self.lanes // LANES, pages, LANES), F32)
        return ScaleScratch(rows, pltpu.SemaphoreType.DMA((2,)))

    def _rows(self) -> Array:
        """`[major, sublanes, lanes]`."""
        if self.is_in_place:
            in_order = self.scales.transpose(self._order)
            return in_order.reshape(-1, *in_order.shape[-2:])
        (cache,), scales = self.keys.arrays, self.scales
        if cache.stacked:
            layer = cache.layer_number(self.keys.layer)
            scales = lax.dynamic_index_in_dim(scales, layer, keepdims=False)
        return jnp.tile(scales, (1, self.lanes // self.keys.page_size))[None]

    @property
    def _order(self) -> tuple[int, ...]:
        return physical_order(self.scales.shape, self.scales.dtype)


@dataclasses.dataclass(frozen=True)
class ScaleReader:
    """Its methods take one of the two buffers, and a page's position in it."""

    rows: ScaleRows
    view: Ref
    scratch: ScaleScratch
    layer: Array | int

    def copy(self, page: Array | int, buffer: Array, position: Array) -> Dma:
        return pltpu.make_async_copy(
            self.rows.row(self.view, self.layer, page),
            self.scratch.rows.at[buffer, :, pl.ds(position, 1)],
            self.scratch.semaphores.at[buffer],
        )

    def wait_for_block(self, buffer: Array) -> None:
        wait_for_all(self.scratch.rows.at[buffer], self.scratch.semaphores.at[buffer])

    def read(self, buffer: Array, position: Array, pages: int) -> Array:
        """`[1, keys]`."""
        page_size, parts = self.rows.keys.page_size, []
        sharing = self.rows.lanes // page_size  # This many pages fill a row of lanes.
        lane_tiles = range(self.rows.lanes // LANES)
        for first, tile in itertools.product(range(0, pages, sharing), lane_tiles):
            rows = self.scratch.rows[buffer, tile, pl.ds(position + first, sharing)]
            if sharing > 1:
                page, lane = (lax.broadcasted_iota(jnp.int32, rows.shape, a) for a in range(2))
                is_own = (lane >= page * page_size) & (lane < (page + 1) * page_size)
                rows = jnp.where(is_own, rows, 0).sum(axis=0, keepdims=True)
            parts.append(rows)
        return jnp.concatenate(parts, axis=1)


@dataclasses.dataclass(frozen=True)
class IndexSource(PagedSource):
    """These pages are so small that scalar work counts, so a full block has one wait."""

    scales: ScaleReader | None = None

    def start_page(self, page: Array, buffer: Array, position: Array) -> None:
        super().start_page(page, buffer, position)
        if self.scales is not None:
            self.scales.copy(page, buffer, position).start()

    def wait_for_page(self, buffer: Array, position: Array) -> None:
        super().wait_for_page(buffer, position)
        if self.scales is not None:
            self.scales.copy(0, buffer, position).wait()

    def wait(self, length: Array, block: Array, buffer: Array) -> None:
        is_full = self.pages_in(length, block) == self.block_pages
        run_if(~is_full, super().wait, length, block, buffer)

        @pl.when(is_full)
        def _wait_once() -> None:
            self.readers[0].wait_for_block(buffer)
            if self.scales is not None:
                self.scales.wait_for_block(buffer)
