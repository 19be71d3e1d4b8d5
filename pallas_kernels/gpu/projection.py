"""One tile of a projection: TMA into wgmma, then its scales and bias."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import mma
from pallas_kernels.gpu.memory import (
    BY_COLUMN,
    BY_ROW,
    TILE,
    Copy,
    full,
    load,
    operand,
    spread,
    store,
    stream,
    swizzle,
)
from pallas_kernels.gpu.tiling import MOST_BLOCKS_A_STEP, ProductTiling
from pallas_kernels.operands import SCALE_BLOCK, Activations, Projection
from pallas_kernels.tile_math import F32, dequantize, round_up

# Warps lie side by side, so that it fits a weight tile of as few as 8 rows.
_WIDE = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 128), (8, 32), (8,))), warp_dims=(-4,), lane_dims=(-2, -3), vector_dim=-1
)


def project_tile(
    inputs: Activations, projection: Projection, tiling: ProductTiling, token: Array, channel: Array
) -> Array:
    """float32 `[tiling.rows, tiling.columns]`, from that token and output channel on."""
    shape = tiling.rows, tiling.columns
    tokens, channels = pl.ds(token, tiling.rows), pl.ds(channel, tiling.columns)
    sums = _sums(inputs.values, projection, tiling, token, channels)
    vectors = dataclasses.replace(projection.vectors, block_scale=None)
    vectors = jax.tree.map(lambda v: spread(load(v.at[0, channels], BY_COLUMN), shape, 1), vectors)
    scale = inputs.scale
    if scale is not None:
        scale = spread(load(scale.at[tokens], BY_ROW), shape, 0)
    return dequantize(sums, vectors, scale)


def _sums(
    values: Any, projection: Projection, tiling: ProductTiling, token: Array, channels: Any
) -> Array:
    weight, block_scale, depth = projection.weight, projection.block_scale, tiling.depth
    steps, blocks = pl.cdiv(values.shape[1], depth), depth // SCALE_BLOCK
    # Only the rows that exist are copied, since TMA is slow to fill the rest with zeros. Whatever
    # the rest hold reaches only rows that are dropped.
    height = min(tiling.rows, round_up(values.shape[0], 8))

    def ring(rows: int, dtype: Any, *slots: int) -> Any:
        return operand((*slots, rows, depth), dtype, swizzle(values.shape[1], dtype))

    def run(left: Any, right: Any, widened: Any, scales: Any) -> Array:
        def copies(step: Array, slot: Array) -> list[Copy]:
            span = pl.ds(step * depth, depth)
            both = [
                (values.at[pl.ds(token, height), span], left.at[slot, pl.ds(0, height)]),
                (weight.at[channels, span], right.at[slot]),
            ]
            if block_scale is None:
                return both
            rows = pl.ds(step * blocks, MOST_BLOCKS_A_STEP)
            return [*both, (block_scale.at[rows, channels], scales.at[slot])]

        def add_blocks(_: Array, slot: Array, sums: Array) -> Array:
            weights = right.at[slot]
            if widened is not None:
                store(widened, widen(load(weights, _WIDE), widened.dtype))
                weights = widened
            spans = [pl.ds(i * SCALE_BLOCK, SCALE_BLOCK) for i in range(blocks)]
            pairs = [(left.at[slot, :, s], mma.transposed(weights.at[:, s])) for s in spans]
            for i, product in enumerate(mma.multiply(*pairs)):
                if scales is not None:
                    product *= spread(load(scales.at[slot, i], BY_COLUMN), product.shape, 1)
                sums += product
            return sums

        if not tiling.by_block:
            return mma.accumulate(steps, copies, left, right)
        zeros = full((tiling.rows, tiling.columns), 0, TILE)
        return stream(steps, tiling.slots, copies, add_blocks, zeros)

    scale_shape = tiling.slots, MOST_BLOCKS_A_STEP, tiling.columns
    return pl.run_scoped(
        run,
        ring(tiling.rows, values.dtype, tiling.slots),
        ring(tiling.columns, weight.dtype, tiling.slots),
        None if weight.dtype == values.dtype else ring(tiling.columns, values.dtype),
        None if block_scale is None else plgpu.SMEM(scale_shape, F32),
    )


def widen(codes: Array, dtype: Any) -> Array:
    """Exact: either 16-bit float holds every 8-bit code."""
    return codes.astype(dtype) if codes.dtype == jnp.int8 else codes.astype(F32).astype(dtype)
