"""The TPU write's tiles: the tallest that fit VMEM."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.tiling import Tiling, require, require_within, resized
from pallas_kernels.tpu.limits import LANES, require_token_tile, require_vmem, token_tiles
from pallas_kernels.tpu.placement import Placement, place
from pallas_kernels.tpu.row_writer import PREFILL_UNIT_ROWS, default_unit_rows, writer_bytes
from pallas_kernels.write_cache.operands import WriteOperands


@dataclasses.dataclass(frozen=True)
class TpuTiling(Tiling[WriteOperands]):
    block_m: int  # rows of a grid step
    unit_rows: int  # rows of the cache that one DMA moves, where the layout leaves a choice

    @classmethod
    def default(cls, operands: WriteOperands, device: Device) -> Self:
        unit_rows = default_unit_rows(len(operands.rows))
        for block_m in token_tiles(_count_rows(operands, _place(operands, unit_rows))):
            if (tiling := cls(block_m, unit_rows)).is_valid(operands, device):
                return tiling
        raise Unsupported(f"a row of {operands.cache.width} channels is too wide for VMEM")

    def check(self, operands: WriteOperands, device: Device) -> None:
        require_within("unit_rows", self.unit_rows, 1, LANES)
        placement, dtype = _place(operands, self.unit_rows), operands.rows.dtype
        require_token_tile(self.block_m, _count_rows(operands, placement))
        rows_bytes = 2 * self.block_m * round_up(placement.width, LANES) * dtype.itemsize
        require_vmem(rows_bytes + writer_bytes(placement, self.block_m, dtype), device)

    def neighbours(self, operands: WriteOperands, device: Device) -> Iterator[Self]:
        yield from resized(self, "block_m")
        for unit_rows in (1, PREFILL_UNIT_ROWS):
            yield dataclasses.replace(self, unit_rows=unit_rows)


def _place(operands: WriteOperands, unit_rows: int) -> Placement:
    placement = place(operands.cache, unit_rows)
    positions = math.prod(placement.shape) // placement.width
    require(positions < 2**31, "the cache has more rows than an int32 can count")
    return placement


def _count_rows(operands: WriteOperands, placement: Placement) -> int:
    """Some placements cut a token's row into several."""
    return len(operands.rows) * operands.cache.width // placement.width
