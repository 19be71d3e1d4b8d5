"""The tiles of TPU top-k."""

import dataclasses
import math
from typing import Self

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within
from pallas_kernels.top_k.operands import TopKOperands
from pallas_kernels.top_k.tpu_positions import GROUP
from pallas_kernels.tpu.limits import LANES, SPARE_BYTES, SUBLANES

# Steps of these sizes are long beside a loop's overhead and a product's latency.
_BLOCK_COLUMNS, _BLOCK_RANKS = 8 * GROUP, 1024
# A step is unrolled.
_LONGEST_STEP = 32 * GROUP


@dataclasses.dataclass(frozen=True)
class TpuTiling(Tiling[TopKOperands]):
    block_columns: int  # scores of a row that one step of a pass takes
    block_ranks: int  # positions of a row that are found together

    @classmethod
    def default(cls, operands: TopKOperands, device: Device) -> Self:
        block_columns = min(round_up(operands.scores.shape[1], GROUP), _BLOCK_COLUMNS)
        block_ranks = min(round_up(operands.k, LANES), _BLOCK_RANKS)
        return cls(block_columns, block_ranks).checked(operands, device)

    def check(self, operands: TopKOperands, device: Device) -> None:
        columns, k = operands.scores.shape[1], operands.k
        longest = min(round_up(columns, GROUP), _LONGEST_STEP)
        require_within("block_columns", self.block_columns, GROUP, longest)
        require_multiple("block_columns", self.block_columns, GROUP)
        require_within("block_ranks", self.block_ranks, LANES, round_up(k, LANES))
        require_multiple("block_ranks", self.block_ranks, LANES)
        # This also keeps every count and position below 2**24, where float32 holds it exactly.
        require(
            self._vmem_bytes(operands) + SPARE_BYTES <= device.on_chip_bytes,
            f"rows of {columns:,} scores, with k = {k:,}, do not fit the VMEM of a {device.kind}",
        )

    def padded_columns(self, operands: TopKOperands) -> int:
        return round_up(operands.scores.shape[1], self.block_columns)

    def padded_groups(self, operands: TopKOperands) -> int:
        """A row's groups lie along the lanes of a product."""
        return round_up(self.padded_columns(operands) // GROUP, LANES)

    def folds(self, operands: TopKOperands) -> int:
        """How many sublanes a row is spread over as it is counted, if there are too few rows."""
        spare = max(SUBLANES // pl.next_power_of_2(len(operands.scores)), 1)
        return math.gcd(spare, self.block_columns // GROUP)

    def _vmem_bytes(self, operands: TopKOperands) -> int:
        """An upper estimate."""
        groups, ranks = self.padded_groups(operands), round_up(operands.k, self.block_ranks)
        # The scores and the result are double-buffered, and the scores' bits are kept beside them.
        tile = SUBLANES * (3 * self.padded_columns(operands) + groups * LANES + 2 * ranks)
        if (folds := self.folds(operands)) > 1:
            tile += SUBLANES * self.padded_columns(operands) // folds
        # A step holds a few forms of what it works on.
        step = 4 * (SUBLANES * self.block_columns + (groups + LANES) * self.block_ranks)
        return 4 * (tile + step + 2 * groups * groups)
