"""Checks the arrays that weights are made from, and gives them the form that kernels read."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.runtime import checks
from mla_jax.runtime.types import F32, FLOATS, Index, Scale, Tensor


def as_device_array(name: str, value: Tensor) -> Array:
    checks.array(name, value)
    if value.dtype == np.float64:
        value = value.astype(F32)
    if value.dtype.itemsize == 8:
        raise TypeError(f"{name} has dtype {value.dtype}, expected floats or 8-bit codes")
    return jnp.asarray(value)


def as_row(name: str, vector: Tensor, size: int) -> Array:
    """A vector of floats as float32 `[1, size]`."""
    vector = as_device_array(name, vector)
    checks.array(name, vector, FLOATS, channels=size)
    return vector.astype(F32)[None]


def given_scales(name: str, scale: Scale) -> Array:
    """Scales of any shape, as float32."""
    if not isinstance(scale, Array | np.ndarray):
        scale = checks.host_numbers(name, scale).astype(F32)
    scales = as_device_array(name, scale)
    checks.array(name, scales, (*FLOATS, jnp.dtype(jnp.float8_e8m0fnu)))
    return scales.astype(F32)


def channel_scales(name: str, scale: Scale, fan_out: int) -> Array:
    """`[1, fan_out]`, from one value or one for each output channel."""
    scales = given_scales(name, scale)
    if scales.size != 1 and scales.shape not in ((fan_out,), (fan_out, 1), (1, fan_out)):
        raise ValueError(f"{name} has shape {scales.shape}, expected one value or [out={fan_out}]")
    return jnp.broadcast_to(scales.reshape(1, -1), (1, fan_out))


def static_input(scale_name: str, scale: Scale, offset_name: str, offset: Index | float) -> Array:
    """A static quantiser's scale and offset, as `[1, 2]`."""
    if not checks.is_traced(offset):
        value = checks.host_numbers(offset_name, offset).astype(np.float64)
        if value.size != 1 or value.item() not in range(-128, 128):
            raise ValueError(f"{offset_name} is {value}, expected a whole number in -128..127")
    return jnp.append(checks.scale(scale_name, scale), jnp.asarray(offset, F32))[None]
