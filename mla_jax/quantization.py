"""Turns a weight matrix into a `Projection`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax import checks
from mla_jax.checks import F32, FLOATS, FP8, INT8
from pallas_kernels.operands import SCALE_BLOCK, Projection, Quantizer
from pallas_kernels.tile_math import quantize_input

CODES = {"int8": INT8, "fp8": FP8, "fp8_block": FP8}
QUANTS = (None, *CODES)
# int8 products are summed in int32.
_MAX_INT8_FAN_IN = 2**31 // 128**2 - 1


def quantize(
    w: Any,
    quant: str | None,
    *,
    scale: Any = None,
    bias: Any = None,
    input_scale: Any = None,
    input_offset: Any = None,
) -> Projection:
    """A projection for `quant_matmul` or `make_weights`.

    Args:
      w: `[out, in]`, as in checkpoints: floats to quantise, or codes that come with `scale`.
      quant: None keeps `w` as it is. `"int8"` and `"fp8"` (e4m3) have one scale for each output
        channel, and quantise activations per token. `"fp8_block"` has one for each 128 x 128
        block, and leaves activations as floats.
      scale: what the codes are multiplied by: one value, or one for each output channel; for
        `"fp8_block"`, `[ceil(out / 128), ceil(in / 128)]`.
      bias: `[out]`, added to the result.
      input_scale: makes the activations' quantiser static, `x / input_scale + input_offset`.
      input_offset: a whole number, 0 by default. Only for `"int8"`.
    """
    checks.one_of("quant", quant, QUANTS)
    w = as_device_array("w", w)
    codes = () if quant is None else (CODES[quant],)
    checks.array("w", w, out=None, fan_in=None)
    checks.array(f"w (with {quant=})", w, (*FLOATS, *codes))
    fan_out, fan_in = w.shape
    if 0 in w.shape:
        raise ValueError(f"w has shape {w.shape}, expected at least one row and one column")
    if bias is not None:
        bias = as_row("bias", bias, fan_out)
    if w.dtype in FLOATS and scale is not None:
        raise ValueError(f"scale was given, but w is {w.dtype}: pass the codes, or drop scale")
    if w.dtype not in FLOATS and scale is None:
        raise ValueError(f"w holds {w.dtype} codes, so scale is required: pass scale=")
    if input_offset is not None and input_scale is None:
        raise ValueError("input_offset was given without input_scale: pass both")
    if input_offset is not None and quant != "int8":
        raise ValueError(f'input_offset was given with {quant=}, but only "int8" has one')
    if input_scale is not None and quant in (None, "fp8_block"):
        raise ValueError(f'input_scale was given with {quant=}: pass quant="int8" or "fp8"')
    if quant is None:
        return Projection(w, bias=bias)
    if quant == "fp8_block":
        w, scale = _quantize_blocks(w) if scale is None else (w, _given_block_scales(scale, w))
        return Projection(
            w, bias=bias, block_scale=jnp.repeat(scale.T, SCALE_BLOCK, 1)[:, :fan_out]
        )

    if quant == "int8" and fan_in > _MAX_INT8_FAN_IN:
        raise ValueError(f"w has {fan_in} columns, expected at most {_MAX_INT8_FAN_IN} for int8")
    if scale is None:
        w, scale = _quantize_rows(w, CODES[quant])
    else:
        scale = channel_scales("scale", scale, fan_out)
    projection = Projection(w, scale, bias=bias, quantizer=Quantizer(w.dtype))
    return (
        projection if input_scale is None else _make_static(projection, input_scale, input_offset)
    )


def as_device_array(name: str, value: Any) -> Array:
    checks.array(name, value)
    if value.dtype == np.float64:
        value = value.astype(F32)
    if value.dtype.itemsize == 8:
        raise TypeError(f"{name} has dtype {value.dtype}, expected floats or 8-bit codes")
    return jnp.asarray(value)


def as_row(name: str, vector: Any, size: int) -> Array:
    """A vector of floats as float32 `[1, size]`."""
    vector = as_device_array(name, vector)
    checks.array(name, vector, FLOATS, channels=size)
    return vector.astype(F32)[None]


@functools.partial(jax.jit, static_argnums=1)
def _quantize_rows(w: Array, dtype: np.dtype) -> tuple[Array, Array]:
    codes, scale = quantize_input(w, Quantizer(dtype), dtype)
    assert scale is not None
    return codes, scale.T


def block_grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // SCALE_BLOCK) for size in shape)


@jax.jit
def _quantize_blocks(w: Array) -> tuple[Array, Array]:
    rows, columns = block_grid(w.shape)
    padded = jnp.pad(w, [(0, -size % SCALE_BLOCK) for size in w.shape])
    blocks = padded.reshape(rows, SCALE_BLOCK, columns, SCALE_BLOCK).swapaxes(1, 2)
    codes, scale = _quantize_rows(blocks.reshape(rows * columns, -1), FP8)
    codes = codes.reshape(blocks.shape).swapaxes(1, 2).reshape(padded.shape)
    return codes[: w.shape[0], : w.shape[1]], scale.reshape(rows, columns)


def _given_scales(name: str, scale: Any) -> Array:
    scale = as_device_array(name, scale if hasattr(scale, "dtype") else np.array(scale, F32))
    checks.array(name, scale, (*FLOATS, jnp.dtype(jnp.float8_e8m0fnu)))
    return scale.astype(F32)


def _given_block_scales(scale: Any, w: Array) -> Array:
    scale, (rows, columns) = _given_scales("scale", scale), block_grid(w.shape)
    checks.array("scale", scale, out_blocks=rows, in_blocks=columns)
    return scale


def channel_scales(name: str, scale: Any, fan_out: int) -> Array:
    scale = _given_scales(name, scale)
    if scale.size != 1 and scale.shape not in ((fan_out,), (fan_out, 1), (1, fan_out)):
        raise ValueError(f"{name} has shape {scale.shape}, expected one value or [out={fan_out}]")
    return jnp.broadcast_to(scale.reshape(1, -1), (1, fan_out))


def affine(names: tuple[str, str], scale: Any, offset: Any) -> Array:
    """A static quantiser's scale and offset as `[1, 2]`."""
    if not checks.is_traced(offset):
        value = np.asarray(offset).astype(np.float64)
        if value.size != 1 or value.item() not in range(-128, 128):
            raise ValueError(f"{names[1]} is {value}, expected a whole number in -128..127")
    return jnp.append(checks.scale(names[0], scale), jnp.asarray(offset, F32))[None]


def _make_static(projection: Projection, input_scale: Any, input_offset: Any) -> Projection:
    assert projection.scale is not None
    constants = affine(
        ("input_scale", "input_offset"), input_scale, 0 if input_offset is None else input_offset
    )
    code_bias = None
    if input_offset is not None:
        row_sums = projection.weight.sum(1, dtype=jnp.int32)[None]
        code_bias = -constants[0, 1].astype(jnp.int32) * row_sums
    return dataclasses.replace(
        projection,
        scale=constants[0, 0] * projection.scale,
        code_bias=code_bias,
        quantizer=Quantizer(projection.weight.dtype, constants),
    )


def take_rows(projection: Projection, rows: np.ndarray) -> Projection:
    """The projection onto some output channels. Scales and biases move with their rows."""
    if np.array_equal(rows, np.arange(len(projection.weight))):
        return projection
    taken = jax.tree.map(lambda vector: vector[:, rows], projection.vectors)
    return dataclasses.replace(
        taken, weight=projection.weight[rows], quantizer=projection.quantizer
    )


@jax.jit
def float_weight(projection: Projection) -> Array:
    """The float32 matrix that a projection stands for."""
    weight = projection.weight.astype(F32)
    if projection.block_scale is not None:
        weight *= jnp.repeat(projection.block_scale.T, SCALE_BLOCK, 1)[:, : weight.shape[1]]
    if projection.scale is None:
        return weight
    constants = None if projection.quantizer is None else projection.quantizer.affine
    return (
        weight * (projection.scale if constants is None else projection.scale / constants[0, 0]).T
    )
