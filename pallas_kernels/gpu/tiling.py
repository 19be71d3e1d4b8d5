"""Tile sizes for an H100. Planning raises `Unsupported` for what the kernels cannot take."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.operands import SCALE_BLOCK, Projection, Unsupported
from pallas_kernels.tile_math import input_dtype

SMS = 132
# A launch with this many blocks draws most of the memory's bandwidth.
ENOUGH_BLOCKS = 100
SHARED_BYTES = 227 * 1024
WGMMA_ROWS = 64
MOST_BLOCKS_A_STEP = 4  # of SCALE_BLOCK inputs
# Less than this of the weights is not worth a block of its own.
_FEWEST_BYTES = 16 * 1024
_WIDEST = 256
_MOST_SLOTS = 4
_LARGEST_CLUSTER = 8
# The float32 sums that a block can keep in registers beside its other values.
_SUMS = 128 * 128
_WIDEST_ROW, _WIDEST_ODD_ROW = 32_768, 1024


@dataclasses.dataclass(frozen=True)
class ProductTiling:
    rows: int  # tokens
    columns: int  # output channels
    depth: int  # inputs of a step
    slots: int
    # Whether each block of inputs is summed apart, and added up outside the tensor cores. Block
    # scales need that, and so does fp8, which they sum in about 14 bits. Widened weights share it.
    by_block: bool


def check_projection(name: str, projection: Projection, dtype: np.dtype) -> None:
    """`dtype` is x's."""
    (fan_out, fan_in), weights = projection.weight.shape[-2:], projection.weight.dtype
    inputs = input_dtype(projection.quantizer, dtype)
    check_floats(f"{name}'s input", inputs, *[weights] * (weights.itemsize > 1))
    check_width(f"{name}'s input width", fan_in, 32 // min(inputs.itemsize, weights.itemsize))
    check_width(f"{name}'s output width", fan_out, 8)
    check_row(f"{name}'s input width", fan_in)


def check_floats(name: str, dtype: np.dtype, *others: np.dtype) -> None:
    if any(other != dtype or other == jnp.float32 for other in (dtype, *others)):
        found = " by ".join(map(str, (dtype, *others)))
        raise Unsupported(f"{name} needs a float32 product ({found}), which wgmma does not have")


def check_width(name: str, width: int, multiple: int) -> None:
    if width % multiple:
        raise Unsupported(f"{name}, {width}, is not a multiple of {multiple}")


def check_row(name: str, width: int) -> None:
    """A block keeps such a row in its registers."""
    check_width(name, width, 8 if width <= _WIDEST_ODD_ROW else 128)
    if width > _WIDEST_ROW:
        raise Unsupported(f"{name}, {width}, is over {_WIDEST_ROW}")


def plan_matmul(tokens: int, projections: list[Projection], dtype: np.dtype) -> list[ProductTiling]:
    """The largest tiles that still give enough blocks. Each weight is read once for 64 tokens."""
    widths = [projection.weight.shape[-2] for projection in projections]
    sums = min(_sums(projection, dtype) for projection in projections)
    for rows, widest in [
        (128, sums // 128),
        *((64, n) for n in range(min(sums // 64, _WIDEST), 0, -8)),
    ]:
        columns = [_divisor(width, widest) for width in widths]
        blocks = pl.cdiv(tokens, rows) * sum(w // c for w, c in zip(widths, columns, strict=True))
        is_enough = blocks >= ENOUGH_BLOCKS or _is_small(projections[0], max(columns))
        if is_enough and (rows == WGMMA_ROWS or tokens > WGMMA_ROWS):
            break
    return [
        plan_product(p, dtype, rows, c, blocks) for p, c in zip(projections, columns, strict=True)
    ]


def plan_heads(
    tokens: int, heads: int, projection: Projection, dtype: np.dtype, widths: Iterable[int]
) -> tuple[ProductTiling, int]:
    """A head's tile, and how many blocks share the head. Each of `widths` must divide by that.

    A head is shared when its sums outgrow the registers, or to give enough blocks.
    """
    width, widths = projection.weight.shape[-2] // heads, list(widths)
    sums = _sums(projection, dtype)
    options = [
        parts
        for parts in range(1, _LARGEST_CLUSTER + 1)
        if all(w % parts == 0 for w in (width // 8, *widths))
        and width // parts <= min(sums // WGMMA_ROWS, _WIDEST)
    ]
    if not options:
        raise Unsupported(f"the head width, {width}, cannot be cut into tiles")
    tiles = heads * pl.cdiv(tokens, WGMMA_ROWS)
    enough = (n for n in options if tiles * n >= ENOUGH_BLOCKS or _is_small(projection, width // n))
    parts = next(enough, options[-1])
    is_tall = 128 * width // parts <= sums and tokens > WGMMA_ROWS and tiles >= 4 * SMS
    rows = 128 if is_tall else WGMMA_ROWS
    return plan_product(projection, dtype, rows, width // parts, 2 * SMS), parts


def plan_product(
    projection: Projection, dtype: np.dtype, rows: int, columns: int, blocks: int
) -> ProductTiling:
    """The deepest step that leaves three slots. Two blocks share an SM if there are more."""
    fan_in, weight_size = projection.weight.shape[-1], projection.weight.dtype.itemsize
    size, by_block = input_dtype(projection.quantizer, dtype).itemsize, _by_block(projection, dtype)
    budget = SHARED_BYTES // (1 if blocks <= SMS else 2) - 6 * 1024
    shallowest = SCALE_BLOCK if by_block else 128 // size
    for depth in range(MOST_BLOCKS_A_STEP * shallowest, 0, -shallowest):
        widened = columns * depth * size * (size != weight_size)
        slots = (budget - widened) // ((rows * size + columns * weight_size) * depth + 16 * columns)
        live_sums = rows * columns * (1 + depth // SCALE_BLOCK) * by_block
        if slots >= 3 and live_sums <= _SUMS and depth < fan_in + shallowest:
            break
    slots = min(max(slots, 2), _MOST_SLOTS, pl.cdiv(fan_in, depth))
    return ProductTiling(rows, columns, depth, slots, by_block)


def _is_small(projection: Projection, columns: int) -> bool:
    """Whether half as many columns would be too few."""
    weight = projection.weight
    return columns * weight.shape[-1] * weight.dtype.itemsize < 2 * _FEWEST_BYTES


def _by_block(projection: Projection, dtype: np.dtype) -> bool:
    weights: Any = projection.weight.dtype
    return weights == jnp.float8_e4m3fn or weights != input_dtype(projection.quantizer, dtype)


def _sums(projection: Projection, dtype: np.dtype) -> int:
    return _SUMS // (2 if _by_block(projection, dtype) else 1)


def _divisor(width: int, most: int) -> int:
    return max(size for size in range(8, most + 1, 8) if width % size == 0)
