"""Quantise, multiply and dequantise in one kernel.

A chunk of tokens stays in VMEM, quantised, while the weights stream past once.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.operands import Projection
from pallas_kernels.tile_math import project, quantize_input
from pallas_kernels.tpu.blocks import by_output_channel
from pallas_kernels.tpu.launch import Blocked, Chip, launch
from pallas_kernels.tpu.pieces import for_each_strip, in_vmem, input_shapes, load, store
from pallas_kernels.tpu.tiling import plan_matmul


def quant_matmul(x: Array, projection: Projection, layer: Array | None, chip: Chip) -> Array:
    """`[tokens, in]` to `[tokens, out]`."""
    tile, tiles_per_chunk, block = plan_matmul(x, projection, chip)
    (tokens, fan_in), fan_out = x.shape, projection.weight.shape[-2]
    tiles = pl.cdiv(tokens, tile)

    def tile_at(chunk: Array, index: Array | int) -> Array:
        return jnp.minimum(chunk * tiles_per_chunk + index, tiles - 1)

    def x_index(chunk: Array, column: Array, index: Array, _: Any) -> tuple[Array, int]:
        """x is read while the first block of weights passes, and then rests."""
        return tile_at(chunk, jnp.where(column == 0, index, tiles_per_chunk - 1)), 0

    def kernel(layer: Any, inputs: Any, out: Any, quantized: Any) -> None:
        (x, projection), index = inputs, pl.program_id(2)
        is_first_block = pl.program_id(1) == 0

        def quantize(rows: Any) -> None:
            codes = quantize_input(x[rows], load(projection.quantizer), x.dtype)
            store(quantized, codes, (index, rows))

        @pl.when(pl.program_id(0) * tiles_per_chunk + index < tiles)
        def _() -> None:
            pl.when(is_first_block)(lambda: for_each_strip(tile, quantize))
            store(out, project(load(quantized, index), load(projection)).astype(out.dtype))

    return launch(
        kernel,
        name=f"quant_matmul_t{tile}x{tiles_per_chunk}_n{block}",
        chip=chip,
        grid=(pl.cdiv(tiles, tiles_per_chunk), pl.cdiv(fan_out, block), tiles_per_chunk),
        parallel_axes=1,
        layer=layer,
        inputs=(
            Blocked(x, pl.BlockSpec((tile, fan_in), x_index)),
            by_output_channel(projection, block, lambda chunk, column, *_: column),
        ),
        outputs=Blocked(
            jax.ShapeDtypeStruct((tokens, fan_out), x.dtype),
            pl.BlockSpec((tile, block), lambda chunk, column, i, _: (tile_at(chunk, i), column)),
        ),
        scratch=in_vmem(
            input_shapes(projection.quantizer, (tiles_per_chunk, tile, fan_in), x.dtype)
        ),
    )
