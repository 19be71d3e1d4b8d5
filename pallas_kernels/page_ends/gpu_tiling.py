"""It has no choices: the work is too little for a second block."""

import dataclasses
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.page_ends.operands import EndsOperands


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[EndsOperands]):
    @classmethod
    def default(cls, operands: EndsOperands, device: Device) -> Self:
        return cls()

    def check(self, operands: EndsOperands, device: Device) -> None:
        """It takes any shapes."""
