"""Turns a weight matrix into a `Projection`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax import checks
from mla_jax.checks import F32, FLOATS, INT8
from pallas_kernels.operands import Projection, Quantizer
from pallas_kernels.tile_math import quantize_input

QUANTS = (None, "int8")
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
      quant: None keeps `w` as it is. `"int8"` has one scale for each output channel, and
        quantises activations per token.
      scale: what the codes are multiplied by: one value, or one for each output channel.
      bias: `[out]`, added to the result.
      input_scale: makes the activations' quantiser static, `x / input_scale + input_offset`.
      input_offset: a whole number, 0 by default. Only for `"int8"`.
    """
    checks.one_of("quant", quant, QUANTS)
    w = as_device_array("w", w)
    checks.array("w", w, (*FLOATS, INT8), out=None, fan_in=None)
    fan_out, fan_in = w.shape
    if 0 in w.shape:
        raise ValueError(f"w has shape {w.shape}, expected at least one row and one column")
    if bias is not None:
        bias = as_row("bias", bias, fan_out)
    if w.dtype in FLOATS and scale is not None:
        raise ValueError(f"scale was given, but w is {w.dtype}: pass the codes, or drop scale")
    if input_offset is not None and input_scale is None:
        raise ValueError("input_offset was given without input_scale: pass both")
    if quant is None:
        checks.array("w (with quant=None)", w, FLOATS)
        if input_scale is not None:
            raise ValueError('input_scale was given with quant=None: pass quant="int8"')
        return Projection(w, bias=bias)

    if fan_in > _MAX_INT8_FAN_IN:
        raise ValueError(f"w has {fan_in} columns, expected at most {_MAX_INT8_FAN_IN} for int8")
    if w.dtype in FLOATS:
        w, scale = _quantize_rows(w, INT8)
    elif scale is None:
        raise ValueError(f"w holds {w.dtype} codes, so scale is required: pass scale=[out] values")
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


def channel_scales(name: str, scale: Any, fan_out: int) -> Array:
    scale = as_device_array(name, scale if hasattr(scale, "dtype") else np.array(scale, F32))
    checks.array(name, scale, FLOATS)
    if scale.size != 1 and scale.shape not in ((fan_out,), (fan_out, 1), (1, fan_out)):
        raise ValueError(f"{name} has shape {scale.shape}, expected one value or [out={fan_out}]")
    return jnp.broadcast_to(scale.astype(F32).reshape(1, -1), (1, fan_out))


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


def float_weight(projection: Projection) -> Array:
    """The float32 matrix that a projection stands for."""
    weight = projection.weight.astype(F32)
    if projection.scale is None:
        return weight
    constants = None if projection.quantizer is None else projection.quantizer.affine
    return (
        weight * (projection.scale if constants is None else projection.scale / constants[0, 0]).T
    )
