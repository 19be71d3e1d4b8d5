"""Quantise, multiply and dequantise in one kernel."""

from typing import Any

import jax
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
    tile, block = plan_matmul(x, projection, chip)
    (tokens, fan_in), fan_out = x.shape, projection.weight.shape[-2]
    return launch(
        _kernel,
        name=f"quant_matmul_t{tile}_n{block}",
        chip=chip,
        grid=(pl.cdiv(tokens, tile), pl.cdiv(fan_out, block)),
        parallel_axes=1,
        layer=layer,
        inputs=(
            Blocked(x, pl.BlockSpec((tile, fan_in), lambda i, j, _: (i, 0))),
            by_output_channel(projection, block, lambda i, j, _: j),
        ),
        outputs=Blocked(
            jax.ShapeDtypeStruct((tokens, fan_out), x.dtype),
            pl.BlockSpec((tile, block), lambda i, j, _: (i, j)),
        ),
        scratch=in_vmem(input_shapes(projection.quantizer, (tile, fan_in), x.dtype)),
    )


def _kernel(_: Any, inputs: Any, out: Any, quantized: Any) -> None:
    x, projection = inputs

    def quantize(rows: Any) -> None:
        store(quantized, quantize_input(x[rows], load(projection.quantizer), x.dtype), rows)

    pl.when(pl.program_id(1) == 0)(lambda: for_each_strip(len(x), quantize))
    store(out, project(load(quantized), load(projection)).astype(out.dtype))
