"""One token's row, cut into blocks that each get a scale. A warp has whole blocks."""

import functools
import math
from collections.abc import Callable

from jax import Array, lax

from pallas_kernels.common.compat import Layout, pl, plgpu
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import by_lines, full, load, smem, store, through_shared

_TILE = 4 * THREADS  # A thread holds four values side by side.


def layout(block: int) -> Layout:
    if block < THREADS:
        return by_lines(_TILE // block, block)
    tiling = plgpu.Tiling(((4, block), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def count(width: int, block: int) -> int:
    """Enough for whole tiles of the layout. Blocks past the end of the row are zeros."""
    return round_up(width, _TILE) // block


def cut(row: Array, block: int) -> Array:
    """From float32 whose width the threads divide, through shared memory, to `[count, block]`."""
    return through_shared(functools.partial(_stage, row), _buffer(row, block))


def rescale(
    row: Array, block: int, function: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """`function` takes what `cut` gives to new blocks, which become a row, and their scales."""
    shape = len(row) // block, block

    def run(staged: Ref) -> tuple[Array, Array]:
        scaled, scales = function(_stage(row, staged))
        store(staged, scaled)
        return load(staged.at[pl.ds(0, shape[0])], _flat(shape)).reshape(row.shape), scales

    return through_shared(run, _buffer(row, block))


def spread(by_block: Array, block: int) -> Array:
    """A value for each block, over its channels."""
    tile = lax.broadcast_in_dim(by_block, (len(by_block), block), [0])
    return plgpu.layout_cast(tile, layout(block))


def _buffer(row: Array, block: int) -> Ref:
    return smem((count(len(row), block), block), F32)


def _stage(row: Array, staged: Ref) -> Array:
    block = staged.shape[1]
    shape = len(row) // block, block
    if len(staged) > shape[0]:
        store(staged, full(staged.shape, 0, layout(block)))
    store(staged.at[pl.ds(0, shape[0])], plgpu.layout_cast(row.reshape(shape), _flat(shape)))
    return load(staged, layout(block))


def _flat(shape: tuple[int, int]) -> Layout:
    """That of the row itself."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=math.gcd(math.prod(shape) // THREADS, 4))
