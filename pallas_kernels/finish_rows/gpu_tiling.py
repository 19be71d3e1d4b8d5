"""It has no tiles, since a block has one token."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling, require_multiple
from pallas_kernels.finish_rows.operands import FinishOperands
from pallas_kernels.gpu.limits import MOST_SCANNED_SLOTS, require_encodable, require_row


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[FinishOperands]):
    sorts_slots: bool  # whether XLA sorts them first, to spare each block a scan for duplicates

    @classmethod
    def default(cls, operands: FinishOperands, device: Device) -> Self:
        return cls(sorts_slots=operands.tokens > MOST_SCANNED_SLOTS).checked(operands, device)

    def check(self, operands: FinishOperands, device: Device) -> None:
        for rows in operands.targets:
            require_encodable(rows.write)
            first, *others = (source.shape[1] for source in rows.sources)
            for width in (rows.width, *others):
                require_row("a part of the row", width)
            for size in (first, rows.start):  # Threads load several channels together.
                require_multiple("a row's place in its source", size, 8)
            if rows.rope is not None:
                require_multiple("the rope width", rows.rope.cos.shape[1], 16)

    def neighbours(self, operands: FinishOperands, device: Device) -> Iterator[Self]:
        yield dataclasses.replace(self, sorts_slots=not self.sorts_slots)
