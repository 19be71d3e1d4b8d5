"""The tiles of the indexer's scores on a GPU."""

import dataclasses
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within
from pallas_kernels.gpu.limits import WGMMA_MOST_COLUMNS
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS, Cut
from pallas_kernels.paged_attention.gpu_tiling import check_keys, useful_parts

_MOST_TOKENS = 8
_MOST_WIDTH = 256
_SMALL_BUFFER_BYTES = 2048  # the barriers, and what the hardware keeps for each block
# With up to this many columns, a block needs at most a quarter of an SM's registers.
_FEW_COLUMNS = 64


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[ScoreOperands]):
    block_q: int  # tokens, whose heads lie side by side along the columns of a product
    stages: int
    num_parts: int  # blocks that share the batch's keys

    def cut(self, operands: ScoreOperands) -> Cut:
        return Cut(self.block_q, self.num_parts)

    @classmethod
    def default(cls, operands: ScoreOperands, device: Device) -> Self:
        _check_operands(operands, device)
        (tokens, heads, _), keys = operands.q.shape, operands.keys
        # An engine's table has many idle rows beside a long chunk, so the mean is doubled.
        mean = operands.mask.mean_tokens(tokens)
        wanted = 1 if mean == 1 else 2 * mean
        block_q = min(wanted, tokens, _MOST_TOKENS, WGMMA_MOST_COLUMNS // heads)
        has_few_columns = block_q * heads <= _FEW_COLUMNS
        tiling = cls(block_q, stages=3 if has_few_columns else 2, num_parts=1)
        # Several blocks share an SM, so that one's sums pass during another's products.
        fitting = device.on_chip_bytes // tiling._shared_bytes(operands)
        blocks = device.cores * min(fitting, 4 if has_few_columns else 2)
        parts = useful_parts(blocks, tokens, keys)
        return dataclasses.replace(tiling, num_parts=parts).checked(operands, device)

    def check(self, operands: ScoreOperands, device: Device) -> None:
        _check_operands(operands, device)
        most_tokens = min(WGMMA_MOST_COLUMNS // operands.q.shape[1], _MOST_TOKENS)
        require_within("block_q", self.block_q, 1, most_tokens)
        require_within("stages", self.stages, 2, 8)
        require_within("num_parts", self.num_parts, 1, 8 * device.cores)
        require(self._shared_bytes(operands) <= device.on_chip_bytes, "shared memory is too small")

    def _shared_bytes(self, operands: ScoreOperands) -> int:
        (_, heads, width), itemsize = operands.q.shape, operands.keys.arrays[0].array.dtype.itemsize
        a_channel = 2 * self.block_q * heads + self.stages * BLOCK_KEYS * itemsize
        return width * a_channel + _SMALL_BUFFER_BYTES


def _check_operands(operands: ScoreOperands, device: Device) -> None:
    tokens, heads, width = operands.q.shape
    check_keys("the indexer", operands.keys, tokens, operands.q.dtype, device)
    require_multiple("the page size", operands.keys.page_size, 8)
    require_multiple("the indexer's head count", heads, 8)
    require_within("the indexer's head count", heads, 8, WGMMA_MOST_COLUMNS)
    for size in (operands.first_weight, operands.head_weights.shape[1]):  # They load in pairs.
        require_multiple("the head weights' place in their rows", size, 2)
    require_multiple("the indexer's width", width, 64)
    require_within("the indexer's width", width, 64, _MOST_WIDTH)
