"""Codes with a scale for each block, of any size. MXFP8's blocks are 32 inputs of one channel."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mla_jax.checkpoint.modules import Module
from mla_jax.checkpoint.tensors import Tensor
from mla_jax.quant.quantize import quantize
from mla_jax.runtime.types import E8M0, F32, FP8
from pallas_kernels.common.operands import MX_BLOCK, SCALE_BLOCK, Projection

Block = tuple[int, int]  # its output channels, and its inputs


class BlockScales(NamedTuple):
    values: np.ndarray  # [blocks of outputs, blocks of inputs], in float32 or e8m0
    block: Block

    def quant(self, codes: np.dtype) -> str | None:
        """The kind whose kernels take such codes as they are, if there is one."""
        if codes == FP8 and self.block[1] % SCALE_BLOCK == 0:
            return "fp8_block"
        is_microscaled = self.values.dtype == E8M0 and self.block[1] % MX_BLOCK == 0
        return "mxfp8" if codes == FP8 and is_microscaled else None

    def projection(self, codes: np.ndarray, span: slice, bias: np.ndarray | None) -> Projection:
        """For some output channels. Its inputs stay floats."""
        quant, fan_in = self.quant(codes.dtype), codes.shape[1]
        step = {"fp8_block": SCALE_BLOCK, "mxfp8": MX_BLOCK, None: 1}[quant]
        channels, inputs = np.arange(span.start, span.stop), np.arange(0, fan_in, step)
        scales = self.values[channels // self.block[0]][:, inputs // self.block[1]]
        if quant is None:
            return quantize(codes.astype(F32) * scales.astype(F32), None, bias=bias)
        stored = scales.view(np.uint8) if quant == "mxfp8" else scales.astype(F32)
        bias_row = None if bias is None else jnp.asarray(bias)[None]
        return Projection(jnp.asarray(codes), block_scale=jnp.asarray(stored.T), bias=bias_row)


def read_block_scales(module: Module, part: str, declared: object) -> BlockScales:
    """`declared` is the size that the checkpoint's settings give its blocks, if they do."""
    stored = module.peek(part)
    block = _find_block(module.shape, stored, declared)
    rows, columns = _grid(module.shape, block)
    shapes = (rows, columns), (rows, 1, columns, 1)  # The second is ModelOpt's.
    if stored.dtype not in (E8M0, np.uint8):
        return BlockScales(module.floats(part, *shapes).reshape(rows, columns), block)
    exponents = module.tensor(part, [stored.dtype], shapes).read().view(np.uint8)
    if (exponents == 0xFF).any():
        raise ValueError(f"{stored} holds NaN or Inf")
    return BlockScales(exponents.view(E8M0).reshape(rows, columns), block)


def _find_block(shape: tuple[int, ...], scale: Tensor, declared: object) -> Block:
    """Without settings, only a shape that cannot be a mistake, such as a transpose, shows one."""
    grid = scale.shape[::2] if len(scale.shape) == 4 else scale.shape
    if scale.dtype.itemsize == 1 and grid == _grid(shape, (1, MX_BLOCK)):
        return 1, MX_BLOCK
    if declared is not None:
        sizes = declared if isinstance(declared, list) else []
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(
                f"quantization_config gives {scale.name} blocks of {declared!r}, expected two "
                "positive integers"
            )
        return sizes[0], sizes[1]
    if len(grid) == 2 and grid[0] == shape[0] and grid[1] and shape[1] % grid[1] == 0:
        return 1, shape[1] // grid[1]
    squares = ((size, size) for size in (SCALE_BLOCK, 16, 32, 64, 256, 512))
    return next((b for b in squares if _grid(shape, b) == grid), (SCALE_BLOCK, SCALE_BLOCK))


def _grid(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])
