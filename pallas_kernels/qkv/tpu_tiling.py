"""The tiles of the fused TPU kernel: the largest that fit VMEM."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import nbytes
from pallas_kernels.common.tile_math import input_dtype, round_up
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within, resized
from pallas_kernels.common.types import placeholder
from pallas_kernels.qkv.operands import QkvOperands
from pallas_kernels.tpu import limits
from pallas_kernels.tpu.limits import BLOCK_HEADS, LANES, WEIGHT_BLOCK_BYTES, WIDTH_MULTIPLE
from pallas_kernels.tpu.placement import Placement, place
from pallas_kernels.tpu.row_writer import PREFILL_UNIT_ROWS, default_unit_rows, writer_bytes

# The tokens of a chunk, from the most to a single tile.
_CHUNK_TOKENS = (4096, 2048, 1024, 512, 0)


@dataclasses.dataclass(frozen=True)
class TpuTiling(Tiling[QkvOperands]):
    block_m: int  # tokens of a tile
    tiles_per_chunk: int  # tiles whose q latents stay in VMEM while the up weights stream past once
    block_k: int  # inputs of a step of the down projections
    down_stages: int  # such steps in VMEM. With all of them, the down weights are read only once.
    fuses_write: bool

    @classmethod
    def default(cls, operands: QkvOperands, device: Device) -> Self:
        _check_operands(operands)
        tokens, hidden = operands.x.shape
        down_bytes = _layer_bytes(operands, [p.weight for p in operands.down.projections])
        block_k = _lane_divisor(hidden, WEIGHT_BLOCK_BYTES * hidden // down_bytes)
        k_steps, fuses_write = hidden // block_k, write_placement(operands) is not None
        for block_m in limits.token_tiles(tokens):
            tiles = pl.cdiv(tokens, block_m)
            for chunk_tokens in _CHUNK_TOKENS:
                chunks = pl.cdiv(tiles, max(chunk_tokens // block_m, 1))
                for down_stages in (k_steps, min(k_steps, 2)):
                    tiling = cls(block_m, pl.cdiv(tiles, chunks), block_k, down_stages, fuses_write)
                    if tiling.is_valid(operands, device):
                        return tiling
        raise Unsupported(f"no tiling of these weights fits the VMEM of a {device.kind}")

    def check(self, operands: QkvOperands, device: Device) -> None:
        _check_operands(operands)
        tokens, hidden = operands.x.shape
        limits.require_token_tile(self.block_m, tokens)
        require_within("tiles_per_chunk", self.tiles_per_chunk, 1, pl.cdiv(tokens, self.block_m))
        require_within("block_k", self.block_k, 1, hidden)
        if self.block_k < hidden:
            require_multiple("block_k", self.block_k, LANES)
            require_multiple("the hidden size", hidden, self.block_k)
        k_steps = hidden // self.block_k
        require_within("down_stages", self.down_stages, min(k_steps, 2), k_steps)
        if self.fuses_write:
            require(write_placement(operands) is not None, "this write cannot be fused")
        limits.require_vmem(self._vmem_bytes(operands), device)

    def neighbours(self, operands: QkvOperands, device: Device) -> Iterator[Self]:
        chunk, hidden = self.block_m * self.tiles_per_chunk, operands.x.shape[1]
        for tiling in resized(self, "block_m"):
            yield dataclasses.replace(tiling, tiles_per_chunk=chunk // tiling.block_m)
        yield from resized(self, "tiles_per_chunk")
        for most in (self.block_k // 2, self.block_k, 2 * self.block_k):
            block_k = _lane_divisor(hidden, most)
            for down_stages in (hidden // block_k, 2):
                yield dataclasses.replace(self, block_k=block_k, down_stages=down_stages)
        yield dataclasses.replace(self, fuses_write=False)

    def _vmem_bytes(self, operands: QkvOperands) -> int:
        """An upper estimate: blocks are double-buffered, and a step's values are float32."""
        dtype, block_m, heads = operands.dtype, self.block_m, operands.num_heads
        down, up, hidden = operands.down.projections, operands.up.projections, operands.x.shape[1]

        def input_bytes(projection: Projection) -> int:
            itemsize = input_dtype(projection.quantizer, dtype).itemsize
            return block_m * (projection.fan_in * itemsize + LANES * 4)

        down_weights = _layer_bytes(operands, [p.weight for p in down])
        down_weights = down_weights * self.down_stages * self.block_k // hidden
        up_weights = _layer_bytes(operands, operands.up.matrices) * min(heads, BLOCK_HEADS) // heads
        head_width = sum(
            round_up(max(projection.fan_out // heads, part.width), LANES)
            for projection, part in zip(up, operands.q_parts, strict=True)
        )
        q_block = block_m * BLOCK_HEADS * head_width
        down_width = sum(round_up(projection.fan_out, LANES) for projection in down)

        total = down_weights + 2 * up_weights
        total += 2 * (block_m * hidden + q_block) * dtype.itemsize
        total += sum(map(input_bytes, down)) + self.tiles_per_chunk * input_bytes(operands.q_up)
        total += 4 * (3 * block_m * down_width + 2 * q_block)
        for side in operands.down.sides:
            total += 2 * 4 * block_m * side.projection.fan_out
        if any(p.weight.dtype != input_dtype(p.quantizer, dtype) for p in (*down, *up)):
            # A block of the weights is widened for its product.
            down_block = down_weights // self.down_stages
            total += 4 * max(up_weights, down_block, WEIGHT_BLOCK_BYTES)
        if dtype == jnp.float32:
            total += 3 * up_weights  # A float32 product splits its operands into three.
        placement = write_placement(operands) if self.fuses_write else None
        if placement is not None:
            total += writer_bytes(placement, block_m, operands.kv_codecs[0].dtype)
        return total


def write_placement(operands: QkvOperands) -> Placement | None:
    """Where the kernel can write the rows itself: into one array that has them on sublanes."""
    write = operands.write
    if write is None or len(write.arrays) > 1 or write.own_scales is not None:
        return None
    try:
        placement = place(write.arrays[0], default_unit_rows(len(operands.x)))
    except Unsupported:
        return None
    has_whole_rows = placement.positions_are_slots and not placement.tokens_on_lanes
    has_small_units = placement.unit_length <= 2 * PREFILL_UNIT_ROWS
    return placement if has_whole_rows and has_small_units else None


def _check_operands(operands: QkvOperands) -> None:
    require(not operands.down.keeps_raw_q, "the up projection also takes the raw q latent")
    require(not operands.return_gate_input, "the kernel gives no input for a gate")
    floats = placeholder((), operands.dtype)
    limits.refuse_float16(floats, operands.down, operands.up, operands.rope, operands.kv_codecs)
    limits.refuse_other_blocks(*operands.down.projections, operands.q_up)
    widths = {
        "the hidden size": operands.x.shape[1],
        "the q rank": operands.q_up.fan_in,
        "the kv row": operands.down.kv_down.fan_out,
        "the head width": operands.head_width,
        "the rope width": operands.rope_width,
    }
    for name, width in widths.items():
        require_multiple(name, width, WIDTH_MULTIPLE)


def _lane_divisor(size: int, most: int) -> int:
    """The largest block of whole lane tiles, about `most` at most, that divides `size`."""
    blocks = range(LANES, max(most, LANES) + 1, LANES)
    return max((block for block in blocks if size % block == 0), default=size)


def _layer_bytes(operands: QkvOperands, matrices: list[Array]) -> int:
    layer = operands.weight_layer
    return nbytes(matrices) // (1 if layer is None else layer.num_layers)
