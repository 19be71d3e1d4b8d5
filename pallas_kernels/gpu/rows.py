"""Work on one token's row, which a block holds in its registers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.launch import Block, launch, one_layer
from pallas_kernels.gpu.memory import (
    THREADS,
    load,
    load_vector,
    store,
    through_shared,
    vector_layout,
)
from pallas_kernels.operands import Activations, Encoding, Norm, Quantizer
from pallas_kernels.tile_math import F32, encode, input_dtype, quantize_input, rms_norm, round_up

_TALLEST_TILE = 128


def prepare(
    x: Array,
    norm: Norm | None,
    quantizers: list[Quantizer | None],
    layer: Array | None,
    interpret: bool,
) -> list[Activations]:
    """x as each quantiser's projection takes it. `layer` is None unless the weights are stacked."""
    is_ready = len(x) <= 8 or len(x) % 8 == 0
    if is_ready and norm is None and all(quantizer is None for quantizer in quantizers):
        return [Activations(x)] * len(quantizers)

    def kernel(block: Block, inputs: Any, outs: list[Activations]) -> None:
        (token,), (x_ref, weights, layer_ref) = block.at, inputs
        norm, quantizers = one_layer(weights, layer_ref)
        normed = normalise(load_vector(x_ref.at[token]), norm)
        for quantizer, out in zip(quantizers, outs, strict=True):
            store_input(out, token, quantize(normed, quantizer, x.dtype))

    return launch(
        kernel,
        name="mla_prepare",
        interpret=interpret,
        grid=(len(x),),
        inputs=(x, (norm, quantizers), layer),
        outputs=[input_shapes(quantizer, x.shape, x.dtype) for quantizer in quantizers],
    )[0]


def input_shapes(quantizer: Quantizer | None, shape: tuple[int, ...], dtype: Any) -> Any:
    """With room for whole tiles of tokens. What lies there only reaches rows that are dropped."""
    tokens, width = shape
    values = ShapeDtypeStruct(
        (tokens if tokens < 8 else round_up(tokens, 8), width), input_dtype(quantizer, dtype)
    )
    if quantizer is None or quantizer.affine is not None:
        return Activations(values)  # type: ignore[arg-type]
    return Activations(values, ShapeDtypeStruct((round_up(tokens, _TALLEST_TILE),), F32))  # type: ignore[arg-type]


def store_input(out: Activations, token: Array, row: Activations) -> None:
    store(out.values.at[token], row.values)
    if out.scale is not None:
        out.scale[token] = row.scale


def normalise(row: Array, norm: Norm | None) -> Array:
    return rms_norm(row, jax.tree.map(lambda ref: load_vector(ref.at[0]), norm))


def quantize(row: Array, quantizer: Quantizer | None, dtype: Any) -> Activations:
    if quantizer is not None and quantizer.affine is not None:
        constants: Any = quantizer.affine[0, 0], quantizer.affine[0, 1]
        quantizer = dataclasses.replace(quantizer, affine=constants)
    return quantize_input(row, quantizer, dtype)


def encode_row(row: Array, encoding: Encoding) -> Array:
    return encode(row, jax.tree.map(lambda scale: scale[0, 0], encoding))


def roll(row: Array, shift: int, _: int) -> Array:
    """Through shared memory, and once more to undo an odd offset, which pairs cannot load from."""
    (width,), padded = row.shape, round_up(len(row), THREADS)

    def run(twice: Any, aligned: Any) -> Array:
        store(twice.at[pl.ds(0, width)], row)
        store(twice.at[pl.ds(width, width)], row)
        store(aligned, load(twice.at[pl.ds(width - shift, padded)], vector_layout(padded, 1)))
        return load_vector(aligned.at[pl.ds(0, width)])

    return through_shared(run, plgpu.SMEM((width + padded,), F32), plgpu.SMEM((padded,), F32))


def zero(ref: Any) -> None:
    store(ref, plgpu.layout_cast(jnp.zeros(ref.shape, ref.dtype), vector_layout(ref.shape[0])))
