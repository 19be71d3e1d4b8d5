"""Quantised matmuls: one launch quantises the tokens, and the next multiplies and dequantises."""

import functools
from typing import Any

from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from pallas_kernels.gpu.launch import Block, launch, one_layer
from pallas_kernels.gpu.memory import store_tile
from pallas_kernels.gpu.projection import project_tile
from pallas_kernels.gpu.rows import prepare
from pallas_kernels.gpu.tiling import ProductTiling, check_projection, plan_matmul
from pallas_kernels.operands import Activations, Projection


def quant_matmul(x: Array, projection: Projection, layer: Array | None, interpret: bool) -> Array:
    """`[tokens, in]` to `[tokens, out]`."""
    check_projection("the projection", projection, x.dtype)
    layer = layer.reshape(1) if layer is not None and projection.weight.ndim == 3 else None
    inputs = prepare(x, None, [projection.quantizer], layer, interpret)
    return project_all("quant_matmul", x, inputs, [projection], layer, x.dtype, interpret)[0]


def project_all(
    name: str,
    x: Array,
    inputs: list[Activations],
    projections: list[Projection],
    layer: Array | None,
    dtype: Any,
    interpret: bool,
) -> list[Array]:
    """Each input, prepared from x, through its projection. All share one launch."""
    tilings = plan_matmul(len(x), projections, x.dtype)
    widths, rows = [projection.weight.shape[-2] for projection in projections], tilings[0].rows
    counts = [width // tiling.columns for width, tiling in zip(widths, tilings, strict=True)]

    def kernel(block: Block, refs: Any, outs: list[Any]) -> None:
        (tile, column), (inputs, projections, layer) = block.at, refs
        jobs = zip(inputs, one_layer(projections, layer), tilings, outs, strict=True)
        for i, job in enumerate(jobs):
            own = column - sum(counts[:i])
            run = functools.partial(_run_tile, *job, tile * rows, own)
            pl.when((own >= 0) & (own < counts[i]))(run)

    return launch(
        kernel,
        name=f"{name}_t{rows}_n{tilings[0].columns}",
        interpret=interpret,
        grid=(pl.cdiv(len(x), rows), sum(counts)),
        inputs=(inputs, projections, layer),
        outputs=[ShapeDtypeStruct((len(x), width), dtype) for width in widths],
    )[0]


def _run_tile(
    inputs: Activations,
    projection: Projection,
    tiling: ProductTiling,
    out: Any,
    token: Array,
    column: Array,
) -> None:
    channel = column * tiling.columns
    tile = project_tile(inputs, projection, tiling, token, channel).astype(out.dtype)
    store_tile(out.at[pl.ds(token, tiling.rows)], tile, channel)
