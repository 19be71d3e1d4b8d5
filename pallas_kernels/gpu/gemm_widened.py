"""The main loop for 8-bit weights under 16-bit inputs. Its products are transposed.

Only wgmma's left operand may be in registers, where the weights are widened. So they lie along a
product's 64 rows, and the tokens along its columns, of which it may have as few as eight.
"""

import functools
from typing import NamedTuple

from jax import Array

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.operands import MX_BLOCK, SCALE_BLOCK
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import Ref, Span
from pallas_kernels.gpu import mma
from pallas_kernels.gpu.gemm_tiling import GemmTiling
from pallas_kernels.gpu.launch import Block
from pallas_kernels.gpu.limits import WGMMA_ROWS
from pallas_kernels.gpu.memory import (
    BY_ROW,
    TILE,
    full,
    load,
    operand,
    spread,
    store,
    through_shared,
)
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.gpu.widening import widen, widen_microscaled


class Operands(NamedTuple):
    """One step of a main loop."""

    values: Ref
    weights: Ref
    weight_scales: Ref | None  # [blocks of inputs, channels]
    input_scales: Ref | None  # [blocks of inputs, tokens]


class _Piece(NamedTuple):
    """The weights of one product: 64 channels, by at most a block of inputs."""

    slab: int
    start: int
    width: int

    @property
    def channels(self) -> Span:
        return pl.ds(self.slab * WGMMA_ROWS, WGMMA_ROWS)

    @property
    def inputs(self) -> Span:
        return pl.ds(self.start, self.width)


def multiply(
    ring: Ring[Operands], tiling: GemmTiling, tokens: int, block: Block, staged: Ref | None
) -> list[Array]:
    """The sums `[64, tokens]` for each slab of channels. Those past `block_n` may be anything.

    `staged` is for an interpreter that takes no operand from registers.
    """
    width, slabs = min(tiling.block_k, SCALE_BLOCK), pl.cdiv(tiling.block_n, WGMMA_ROWS)
    pieces = [
        _Piece(slab, at, width) for at in range(0, tiling.block_k, width) for slab in range(slabs)
    ]
    # The registers have no room for two products of many tokens.
    together = 1 if staged is not None or tokens > WGMMA_ROWS else len(pieces)

    def pair(slot: Operands, piece: _Piece) -> tuple[Ref | Array, Ref]:
        weights, right = _widened(slot, piece), slot.values.at[pl.ds(0, tokens), piece.inputs]
        if staged is None:
            return weights, mma.transposed(right)
        store(staged, weights)
        plgpu.commit_smem()
        return staged, mma.transposed(right)

    def add_step(slot: Operands, totals: list[Array]) -> list[Array]:
        totals = list(totals)
        for first in range(0, len(pieces), together):
            own = pieces[first : first + together]
            pairs = [functools.partial(pair, slot, piece) for piece in own]
            for piece, product in zip(own, mma.multiply_as_made(pairs, tokens), strict=True):
                if slot.weight_scales is not None and slot.weight_scales.dtype == F32:
                    scales = slot.weight_scales.at[piece.start // SCALE_BLOCK, piece.channels]
                    product *= spread(load(scales, BY_ROW), product.shape, 0)
                totals[piece.slab] += product
        block.fence_loads()
        return totals

    return ring.fold(add_step, [full((WGMMA_ROWS, tokens), 0, TILE)] * slabs)


def upright(totals: list[Array], tiling: GemmTiling) -> list[Array]:
    """Through shared memory, to slabs of 64 tokens. Rows past the tokens may be anything."""

    def transpose(turned: Ref) -> list[Array]:
        for slab, total in enumerate(totals):
            target = turned.at[pl.ds(0, total.shape[1]), pl.ds(slab * WGMMA_ROWS, WGMMA_ROWS)]
            store(mma.transposed(target), plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED))
        starts = range(0, tiling.block_m, WGMMA_ROWS)
        return [load(turned.at[pl.ds(at, WGMMA_ROWS)], TILE)[:, : tiling.block_n] for at in starts]

    return through_shared(
        transpose, operand((tiling.block_m, round_up(tiling.block_n, WGMMA_ROWS)), F32)
    )


def _widened(slot: Operands, piece: _Piece) -> Array:
    codes, scales = load(slot.weights.at[piece.channels, piece.inputs], TILE), slot.weight_scales
    if scales is None or scales.dtype == F32:
        return widen(codes, slot.values.dtype)
    blocks = pl.ds(piece.start // MX_BLOCK, piece.width // MX_BLOCK)
    return widen_microscaled(codes, scales.at[blocks, piece.channels])
