"""The tiles of the indexer's scores on a TPU."""

import dataclasses
from typing import Self

from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.paged_attention.tpu_keys import way_to_read
from pallas_kernels.paged_attention.tpu_rows import has_pages_on_sublanes
from pallas_kernels.paged_attention.tpu_table import TableRoom
from pallas_kernels.paged_attention.tpu_tiling import pages_for, pages_of_whole_lanes
from pallas_kernels.tpu.limits import LANES, SUBLANES, refuse_float16, require_vmem

# A key is short, so only a block of this many takes as long to arrive as a DMA takes to start.
_BLOCK_KEYS = 8192
_PRODUCT_KEYS = 2048
# A tile of this many tokens makes prefill compute-bound.
_TILE_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class TpuTiling(Tiling[ScoreOperands]):
    block_q: int  # tokens of a grid step
    block_pages: int  # pages that are fetched together
    product_pages: int  # pages of one product
    table_window: int | None  # entries of the page table in SMEM, or None for all of it

    @classmethod
    def default(cls, operands: ScoreOperands, device: Device) -> Self:
        _check_operands(operands)
        (tokens, heads, _), keys = operands.q.shape, operands.keys
        room, least = TableRoom.of(operands.mask, device), pages_of_whole_lanes(keys.page_size)
        for share in (1, 2, 4, 8):
            block_q = round_up(min(_TILE_TOKENS // share, tokens), SUBLANES)
            product_pages = pages_for(_PRODUCT_KEYS // share, keys, operands.mask, least)
            block_pages = pages_for(_BLOCK_KEYS // share, keys, operands.mask, product_pages)
            window = room.default_window(keys.page_table.size, block_pages)
            tiling = cls(block_q, block_pages, product_pages, window)
            if tiling.is_valid(operands, device):
                return tiling
        raise Unsupported(
            f"{heads} heads and pages of {keys.page_size} do not fit the VMEM of a {device.kind}"
        )

    def check(self, operands: ScoreOperands, device: Device) -> None:
        _check_operands(operands)
        keys, room = operands.keys, TableRoom.of(operands.mask, device)
        require_within("block_q", self.block_q, SUBLANES, round_up(len(operands.q), SUBLANES))
        require_multiple("block_q", self.block_q, SUBLANES)
        require_within("product_pages", self.product_pages, 1, self.block_pages)
        require_multiple("product_pages", self.product_pages, pages_of_whole_lanes(keys.page_size))
        require_multiple("block_pages", self.block_pages, self.product_pages)
        room.check_window(self.table_window, keys.page_table.size, self.block_pages)
        require_vmem(self._vmem_bytes(operands), device)

    def _vmem_bytes(self, operands: ScoreOperands) -> int:
        """An upper estimate, with everything in float32."""
        (cache,), heads = operands.keys.arrays, round_up(operands.q.shape[1], SUBLANES)
        width = round_up(cache.width, LANES)
        block, product = (cache.page_size * n for n in (self.block_pages, self.product_pages))
        # q is double-buffered, and a head's weight takes a row of lanes.
        tile = self.block_q * (heads * (2 * width + LANES) + 2 * block)
        # Keys that are read by row also have their shifts buffered.
        keys = 2 * block * (width + LANES if has_pages_on_sublanes(cache) else width)
        if operands.key_scales is not None:
            keys += 2 * self.block_pages * max(cache.page_size, LANES)
        # A product's keys are loaded and widened, and its terms are kept in two forms.
        return 4 * (tile + keys + 2 * product * (width + SUBLANES * heads))


def _check_operands(operands: ScoreOperands) -> None:
    (cache,) = operands.keys.arrays
    refuse_float16(operands.q)
    way_to_read(cache)
    require(
        operands.key_scales is None or cache.page_size % LANES == 0 or LANES % cache.page_size == 0,
        f"the scales of pages of {cache.page_size} 8-bit keys do not fill rows of {LANES} lanes. "
        f"Use a page size that divides {LANES} or is a multiple of it, or bfloat16 indexer keys",
    )
