"""The order of the fused TPU kernel's steps.

The grid's first axis counts chunks of tokens. Its second has a down step for each of the chunk's
tiles, and then an up step for each group of heads and each tile.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl
from pallas_kernels.qkv.operands import QkvOperands
from pallas_kernels.qkv.tpu_tiling import TpuTiling
from pallas_kernels.tpu.limits import BLOCK_HEADS


class Step(NamedTuple):
    """Where the kernel is.

    While one phase runs, the other's indices stand still, so that none of its blocks moves.
    """

    is_down: Array
    is_live: Array  # It is false for the last chunk's tiles that lie past the tokens.
    tile: Array
    tile_in_chunk: Array
    down_tile: Array
    up_tile: Array
    chunk: Array
    head_group: Array


@dataclasses.dataclass(frozen=True)
class Grid:
    tiles: int
    tiles_per_chunk: int
    k_steps: int
    block_heads: int
    head_groups: int

    @classmethod
    def of(cls, operands: QkvOperands, tiling: TpuTiling) -> "Grid":
        tokens, hidden = operands.x.shape
        block_heads = min(operands.num_heads, BLOCK_HEADS)
        return cls(
            tiles=pl.cdiv(tokens, tiling.block_m),
            tiles_per_chunk=tiling.tiles_per_chunk,
            k_steps=hidden // tiling.block_k,
            block_heads=block_heads,
            head_groups=pl.cdiv(operands.num_heads, block_heads),
        )

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.tiles, self.tiles_per_chunk)

    @property
    def steps_per_chunk(self) -> int:
        return self.tiles_per_chunk * (1 + self.head_groups)

    def locate(self, chunk: Array, step: Array) -> Step:
        down_steps = self.tiles_per_chunk
        down_tile, up = jnp.minimum(step, down_steps - 1), jnp.maximum(step - down_steps, 0)
        up_tile = lax.rem(up, self.tiles_per_chunk)
        in_chunk = jnp.where(step < down_steps, down_tile, up_tile)

        def overall(tile: Array) -> Array:
            return jnp.minimum(chunk * self.tiles_per_chunk + tile, self.tiles - 1)

        return Step(
            is_down=step < down_steps,
            is_live=chunk * self.tiles_per_chunk + in_chunk < self.tiles,
            tile=overall(in_chunk),
            tile_in_chunk=in_chunk,
            down_tile=overall(down_tile),
            up_tile=overall(up_tile),
            chunk=chunk,
            head_group=lax.div(up, self.tiles_per_chunk),
        )
