"""The TPU matmul's tiles: the largest that fit VMEM."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.tile_math import input_dtype, round_up
from pallas_kernels.common.tiling import Tiling, require_multiple, require_within, resized
from pallas_kernels.common.types import placeholder
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.tpu import limits
from pallas_kernels.tpu.limits import LANES, SPARE_BYTES, WEIGHT_BLOCK_BYTES, WIDTH_MULTIPLE
from pallas_kernels.tpu.vmem import STRIP_ROWS

_TALL_TILE = 512


@dataclasses.dataclass(frozen=True)
class TpuTiling(Tiling[MatmulOperands]):
    block_m: int  # tokens of a grid step
    block_n: int  # output channels of a grid step
    tiles_per_chunk: int  # tiles of tokens that stay in VMEM while the weights stream past once

    @classmethod
    def default(cls, operands: MatmulOperands, device: Device) -> Self:
        _check_operands(operands)
        for block_m, block_n in _largest_first(operands):
            if operands.groups > 1:
                block_n = math.gcd(block_n, operands.group_outputs)
            if (most := _most_tiles(operands, block_m, block_n, device)) > 0:
                tiles = pl.cdiv(len(operands.x), block_m)
                chunks = pl.cdiv(tiles, most)
                return cls(block_m, block_n, pl.cdiv(tiles, chunks))
        fan_in = operands.projection.fan_in
        raise Unsupported(f"an input width of {fan_in} is too wide for the VMEM of a {device.kind}")

    def check(self, operands: MatmulOperands, device: Device) -> None:
        _check_operands(operands)
        limits.require_token_tile(self.block_m, len(operands.x))
        require_within("block_n", self.block_n, LANES, round_up(operands.projection.fan_out, LANES))
        require_multiple("block_n", self.block_n, LANES)
        if operands.groups > 1:
            require_multiple("a group's outputs", operands.group_outputs, self.block_n)
        tiles = pl.cdiv(len(operands.x), self.block_m)
        most = min(tiles, _most_tiles(operands, self.block_m, self.block_n, device))
        require_within("tiles_per_chunk", self.tiles_per_chunk, 1, most)

    def neighbours(self, operands: MatmulOperands, device: Device) -> Iterator[Self]:
        chunk = self.block_m * self.tiles_per_chunk
        for tiling in resized(self, "block_m"):
            yield dataclasses.replace(tiling, tiles_per_chunk=chunk // tiling.block_m)
        yield from resized(self, "block_n", "tiles_per_chunk")


def _check_operands(operands: MatmulOperands) -> None:
    limits.refuse_float16(placeholder((), operands.dtype), operands.projection)
    limits.refuse_other_blocks(operands.projection)
    require_multiple("the input width", operands.projection.fan_in, WIDTH_MULTIPLE)
    if operands.groups > 1:
        require_multiple("a group's inputs", operands.projection.fan_in, LANES)
        require_multiple("a group's outputs", operands.group_outputs, LANES)


def _largest_first(operands: MatmulOperands) -> Iterator[tuple[int, int]]:
    """Pairs of `block_m` and `block_n`."""
    tokens, projection = len(operands.x), operands.projection
    row_bytes = projection.fan_in * projection.weight.dtype.itemsize
    # The matrix unit of the newer chips is two lane tiles wide.
    block_n = max(WEIGHT_BLOCK_BYTES // row_bytes // (2 * LANES), 1) * 2 * LANES
    widest = round_up(projection.fan_out, LANES)
    heights = list(limits.token_tiles(tokens))
    # Taller tiles load each weight into the matrix unit less often. Block scales unroll too far.
    if tokens >= _TALL_TILE and projection.quantizer is not None and projection.block_scale is None:
        yield _TALL_TILE, min(2 * block_n, 16 * LANES, widest)
        heights.insert(0, _TALL_TILE)
    for block_m in heights:
        yield block_m, min(block_n, 8 * LANES, widest)
        yield block_m, LANES


def _most_tiles(operands: MatmulOperands, block_m: int, block_n: int, device: Device) -> int:
    """How many tiles of quantised tokens fit beside one step's blocks, by an upper estimate."""
    x, projection = operands.x, operands.projection
    fan_in = projection.fan_in
    # Blocks are double-buffered. A strip of x is kept three times in float32 as it is quantised.
    x_bytes = 2 * block_m * fan_in * x.dtype.itemsize + 3 * 4 * min(block_m, STRIP_ROWS) * fan_in
    # The weights may also be widened to x's dtype.
    weight_bytes = 2 * block_n * fan_in * (projection.weight.dtype.itemsize + x.dtype.itemsize)
    result_bytes = 4 * 4 * block_m * block_n
    room = device.on_chip_bytes - x_bytes - weight_bytes - result_bytes - SPARE_BYTES
    # A token's scale takes a whole row of lanes. One more tile is in use as a value.
    token_bytes = fan_in * input_dtype(projection.quantizer, x.dtype).itemsize + 4 * LANES
    return room // (block_m * token_bytes) - 1
