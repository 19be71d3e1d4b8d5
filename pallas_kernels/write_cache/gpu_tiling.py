"""The GPU write has no tiles, since a block has one token."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.gpu.limits import MOST_SCANNED_SLOTS, require_writable
from pallas_kernels.write_cache.operands import WriteOperands


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[WriteOperands]):
    sorts_slots: bool  # whether XLA sorts them first, to spare each block a scan for duplicates

    @classmethod
    def default(cls, operands: WriteOperands, device: Device) -> Self:
        return cls(sorts_slots=len(operands.slots) > MOST_SCANNED_SLOTS).checked(operands, device)

    def check(self, operands: WriteOperands, device: Device) -> None:
        require_writable(operands.cache)

    def neighbours(self, operands: WriteOperands, device: Device) -> Iterator[Self]:
        yield dataclasses.replace(self, sorts_slots=not self.sorts_slots)
