"""RoPE on a tile of tokens."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import mma
from pallas_kernels.gpu.memory import iota, load_tile, operand, store
from pallas_kernels.gpu.tiling import WGMMA_ROWS
from pallas_kernels.operands import Rope
from pallas_kernels.tile_math import F32, round_up


def rotate_tile(values: Array, rope: Rope | None, pairs: bool, token: Array) -> Array:
    """`values` are 16-bit `[tokens, rope]`, from that token on, and so is the result.

    Registers cannot be shuffled here, so each channel gets its partner from a product with a
    matrix of 0, 1 and -1, which is exact.
    """
    if rope is None:
        return values
    (rows, width), dtype = values.shape, values.dtype
    shape, distance = (round_up(width, WGMMA_ROWS), width), 1 if pairs else width // 2

    def run(staged: Any, shuffle: Any) -> Array:
        source, channel = iota(shape, 0), iota(shape, 1)
        leads = lax.rem(channel, 2 * distance) < distance
        is_partner = source == jnp.where(leads, channel + distance, channel - distance)
        store(shuffle, jnp.where(is_partner, jnp.where(leads, -1.0, 1.0), 0.0).astype(dtype))
        store(staged, values)
        return mma.multiply((staged, shuffle.at[pl.ds(0, width)]))[0]

    partners = pl.run_scoped(run, operand(values.shape, dtype), operand(shape, dtype))
    cos, sin = (load_tile(table.at[pl.ds(token, rows)]).astype(F32) for table in rope)
    return (values.astype(F32) * cos + partners * sin).astype(dtype)
