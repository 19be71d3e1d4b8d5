"""Quantises, multiplies and dequantises in one kernel.

A chunk of tokens stays in VMEM, quantised, while the weights stream past once. The grid walks the
chunks, then the blocks of output channels, then a chunk's tiles.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Activations, Projection
from pallas_kernels.common.tile_math import project, quantize_input
from pallas_kernels.common.types import Ref, Span, placeholder
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling
from pallas_kernels.tpu.blocks import by_output_channel
from pallas_kernels.tpu.launch import Blocked, launch
from pallas_kernels.tpu.vmem import for_each_strip, input_scratch, load, store


def quant_matmul(operands: MatmulOperands, tiling: TpuTiling, device: Device) -> Array:
    x, projection = operands.x, operands.projection
    block_m, block_n, tiles_per_chunk = tiling.block_m, tiling.block_n, tiling.tiles_per_chunk
    tiles, group_columns = pl.cdiv(len(x), block_m), pl.cdiv(operands.group_outputs, block_n)

    def locate(column: Array) -> tuple[Array | int, Array]:
        """Its group, and whether it is the first of that."""
        if operands.groups == 1:
            return 0, column == 0
        return lax.div(column, group_columns), lax.rem(column, group_columns) == 0

    def tile_at(chunk: Array, index: Array) -> Array:
        return jnp.minimum(chunk * tiles_per_chunk + index, tiles - 1)

    def x_index(chunk: Array, column: Array, index: Array, _: object) -> tuple[Array, Array | int]:
        """x is read while a group's first block of weights passes, and then rests."""
        group, is_first = locate(column)
        return tile_at(chunk, jnp.where(is_first, index, tiles_per_chunk - 1)), group

    def out_index(chunk: Array, column: Array, index: Array, _: object) -> tuple[Array, Array]:
        return tile_at(chunk, index), column

    def kernel(
        _: object,
        given: Activations[Ref],
        weights: Projection[Ref],
        out: Ref,
        quantized: Activations[Ref],
    ) -> None:
        index, (_, is_first_block) = pl.program_id(2), locate(pl.program_id(1))

        def quantize(rows: Span) -> None:
            codes = load(given, rows)
            if given.scale is None:
                codes = quantize_input(codes.values, load(weights.quantizer), x.dtype)
            store(quantized, codes, (index, rows))

        @pl.when(pl.program_id(0) * tiles_per_chunk + index < tiles)
        def _project() -> None:
            run_if(is_first_block, for_each_strip, block_m, quantize)
            store(out, project(load(quantized, index), load(weights)).astype(out.dtype))

    blocked_weights = by_output_channel(
        projection, block_n, lambda chunk, column, *_: column, stacked=operands.layer is not None
    )
    columns = pl.cdiv(projection.fan_out, block_n)
    chunk_shape = tiles_per_chunk, block_m, projection.fan_in
    result = placeholder((len(x), projection.fan_out), operands.dtype)
    blocked_x, blocked_scale = Blocked(x, pl.BlockSpec((block_m, projection.fan_in), x_index)), None
    if operands.x_scale is not None:
        blocked_scale = Blocked(operands.x_scale, pl.BlockSpec((block_m, 1), x_index))
    return launch(
        kernel,
        name=f"quant_matmul_t{block_m}x{tiles_per_chunk}_n{block_n}",
        device=device,
        grid=(pl.cdiv(tiles, tiles_per_chunk), columns, tiles_per_chunk),
        parallel_axes=1,
        layer=operands.layer,
        inputs=(Activations._make((blocked_x, blocked_scale)), blocked_weights),
        outputs=[Blocked(result, pl.BlockSpec((block_m, block_n), out_index))],
        scratch=[input_scratch(projection.quantizer, chunk_shape, operands.dtype)],
    )[0]
