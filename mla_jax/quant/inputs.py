"""Checks the arrays that weights are made from, and gives them the form that kernels read."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.runtime import checks
from mla_jax.runtime.types import E8M0, F32, FLOATS, MAX_INT32, Index, Scale, Tensor
from pallas_kernels.common.tile_math import to_bits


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
    checks.array(name, scales, (*FLOATS, E8M0))
    return scales.astype(F32)


def microscales(name: str, scale: Scale) -> Array:
    """e8m0 bytes as uint8, from those or from powers of two. Another traced float becomes NaN."""
    if isinstance(scale, Array | np.ndarray) and scale.dtype in (E8M0, np.uint8):
        return jnp.asarray(scale).view(jnp.uint8)
    bits = to_bits(given_scales(name, scale))
    is_power = (bits >= 0) & (bits & 0x7FFFFF == 0)
    if not checks.is_traced(bits) and not is_power.all():
        found = np.asarray(scale, F32)[~np.asarray(is_power)][0]
        raise ValueError(f"{name} holds {found}, expected powers of two, as MXFP8's scales are")
    return jnp.where(is_power, bits >> 23, 0xFF).astype(jnp.uint8)


def channel_scales(name: str, scale: Scale, fan_out: int) -> Array:
    """`[1, fan_out]`, from one value or one for each output channel."""
    scales = given_scales(name, scale)
    if scales.size != 1 and scales.shape not in ((fan_out,), (fan_out, 1), (1, fan_out)):
        raise ValueError(f"{name} has shape {scales.shape}, expected one value or [out={fan_out}]")
    return jnp.broadcast_to(scales.reshape(1, -1), (1, fan_out))


def known_offset(name: str, offset: Index | float) -> int | None:
    """A static quantiser's offset, or None if it is traced."""
    if checks.is_traced(offset):
        if np.size(offset) != 1:
            raise ValueError(f"{name} has shape {np.shape(offset)}, expected one value")
        return None
    value = checks.host_numbers(name, offset).astype(np.float64)
    if value.size != 1 or value.item() not in range(-128, 128):
        raise ValueError(f"{name} is {value}, expected a whole number in -128..127")
    return int(value.item())


def static_input(scale: Tensor, offset: Index | float) -> Array:
    """A static quantiser's scale and offset, which have been checked, as `[1, 2]`."""
    return jnp.append(scale, jnp.asarray(offset, F32))[None]


def check_int8_sums(name: str, fan_in: int, unit: str, offset: int | None = 0) -> None:
    """Refuses a product that could overflow int32. An `offset` of None may be any.

    Once the offset is cancelled, each term is a weight times a code's distance from the offset.
    """
    distance = 255 if offset is None else max(127 - offset, offset + 128)
    if fan_in > (most := MAX_INT32 // (128 * distance)):
        inputs = "" if offset == 0 else f" with {_describe_offset(offset)}"
        raise ValueError(
            f"{name} has {fan_in} {unit}, expected at most {most} for int8{inputs}: "
            "its sums must fit int32"
        )


def _describe_offset(offset: int | None) -> str:
    return "a traced input offset" if offset is None else f"an input offset of {offset}"
