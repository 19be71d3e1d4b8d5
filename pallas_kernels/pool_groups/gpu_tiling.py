"""The tiles of the pooling on a GPU."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling, require, require_multiple, resized
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.pool_groups.operands import PoolOperands

# A thread keeps about five values for each channel of each member that is in flight.
_MOST_IN_FLIGHT = 32 * THREADS
_FEWEST_CHANNELS = 64


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[PoolOperands]):
    block_channels: int
    unroll: int  # members whose loads are in flight together

    @classmethod
    def default(cls, operands: PoolOperands, device: Device) -> Self:
        """A decode waits for one long group, so a thread has one channel of many members."""
        require_multiple("the pooled channels", operands.channels, _FEWEST_CHANNELS)
        channels = math.gcd(operands.channels, THREADS)
        return cls(channels, math.gcd(operands.span, _MOST_IN_FLIGHT // _held(channels)))

    def check(self, operands: PoolOperands, device: Device) -> None:
        require(
            self.block_channels == _FEWEST_CHANNELS or self.block_channels % THREADS == 0,
            f"block_channels is neither {_FEWEST_CHANNELS} nor a multiple of {THREADS}",
        )
        require_multiple("the pooled channels", operands.channels, self.block_channels)
        require_multiple("a group's members", operands.span, self.unroll)
        require(
            self.unroll * _held(self.block_channels) <= _MOST_IN_FLIGHT,
            "the members in flight do not fit the registers",
        )

    def neighbours(self, operands: PoolOperands, device: Device) -> Iterator[Self]:
        yield from resized(self, "unroll")
        yield type(self)(2 * self.block_channels, max(self.unroll // 2, 1))
        yield dataclasses.replace(self, block_channels=operands.channels)


def _held(channels: int) -> int:
    """A vector that the threads do not divide is spread over only four of them."""
    return channels if channels % THREADS == 0 else channels * THREADS // 4
