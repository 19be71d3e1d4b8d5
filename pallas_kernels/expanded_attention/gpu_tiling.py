"""The tiles of GPU attention without absorption."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within
from pallas_kernels.expanded_attention.operands import KEY_ALIGN, ExpandedOperands
from pallas_kernels.gpu.limits import (
    WGMMA_MOST_COLUMNS,
    WGMMA_ROWS,
    require_hopper,
    require_wgmma_dtypes,
)

CONSUMERS = 2
_SMALL_BUFFER_BYTES = 3072  # the barriers, and a reduction's scratch
_STRIP = 64  # The result leaves this many channels at a time.
# A consumer has registers for this many columns of scores and sums.
_MOST_COLUMNS = 320


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[ExpandedOperands]):
    block_keys: int
    stages: int

    @classmethod
    def default(cls, operands: ExpandedOperands, device: Device) -> Self:
        large = cls(KEY_ALIGN, 2)
        tiling = large if large.is_valid(operands, device) else cls(KEY_ALIGN // 2, 2)
        return tiling.checked(operands, device)

    def check(self, operands: ExpandedOperands, device: Device) -> None:
        require_hopper("attention", device)
        widths, v = [q.shape[2] for q in operands.q], operands.values.shape[2]
        require_wgmma_dtypes("attention", operands.values.dtype)
        for width in (*widths, v):
            require_multiple("a head's width", width, 16)
        require_within("the values' width", v, 16, WGMMA_MOST_COLUMNS)
        require_within("block_keys", self.block_keys, 64, _MOST_COLUMNS - v)
        require_multiple("the keys' alignment", KEY_ALIGN, self.block_keys)
        require_within("stages", self.stages, 2, 8)
        row = sum(widths) + _STRIP
        elements = CONSUMERS * WGMMA_ROWS * row + self.stages * self.block_keys * (sum(widths) + v)
        require(
            2 * elements <= device.on_chip_bytes - _SMALL_BUFFER_BYTES,
            f"heads of {sum(widths)} and values of {v} do not fit shared memory",
        )

    def neighbours(self, operands: ExpandedOperands, device: Device) -> Iterator[Self]:
        yield dataclasses.replace(self, stages=self.stages + 1)
        yield dataclasses.replace(self, block_keys=self.block_keys // 2, stages=self.stages * 2)
