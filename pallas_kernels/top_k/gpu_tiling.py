"""The tiles of GPU top-k."""

import dataclasses
import math
from typing import Self

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling, require, require_within
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.top_k.operands import TopKOperands

_MOST_PER_THREAD = 32  # A thread has registers for two such tiles, and their ranks.
_MOST_SPLITS = 64
_FEWEST_SPLIT_COLUMNS = 32_768  # With fewer, a second launch costs more than it saves.


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[TopKOperands]):
    per_thread: int  # scores that a thread loads at a time
    splits: int  # blocks that share a row

    @classmethod
    def default(cls, operands: TopKOperands, device: Device) -> Self:
        rows, columns = operands.scores.shape
        # The two launches take about as long as each other at this square root.
        splits = min(device.cores // rows, math.isqrt(columns // operands.k), _MOST_SPLITS)
        if columns < _FEWEST_SPLIT_COLUMNS:
            splits = 1
        per_thread = min(pl.cdiv(columns, THREADS), _MOST_PER_THREAD)
        return cls(per_thread, max(splits, 1)).checked(operands, device)

    def check(self, operands: TopKOperands, device: Device) -> None:
        require_within("per_thread", self.per_thread, 1, _MOST_PER_THREAD)
        require_within("splits", self.splits, 1, _MOST_SPLITS)
        longest = max(operands.scores.shape[1], self.splits * operands.k)
        require(longest <= 2**30, f"a row of {longest:,} is over 2**30 long")
