"""Projections."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import tile_math
from pallas_kernels.operands import Activations, Projection

# XLA's CPU matmul is many times slower for fewer rows than this.
_CPU_MIN_ROWS = 8


def quant_matmul(x: Array, projection: Projection, platform: str) -> Array:
    inputs = tile_math.quantize_input(x, projection.quantizer, x.dtype)
    return project(inputs, projection, platform).astype(x.dtype)


def project(inputs: Activations, projection: Projection, platform: str) -> Array:
    """float32 `[tokens, out]`."""
    return tile_math.project(inputs, projection, functools.partial(_dot, platform=platform))


def pad_rows(values: Array, platform: str) -> Array:
    is_sharded = any(jax.typeof(values).sharding.spec[:1])
    if platform != "cpu" or is_sharded or len(values) >= _CPU_MIN_ROWS:
        return values
    return jnp.pad(values, [(0, _CPU_MIN_ROWS - len(values))] + [(0, 0)] * (values.ndim - 1))


def _dot(values: Array, weight: Array, platform: str) -> Array:
    if platform != "cpu":
        return tile_math.dot(values, weight)
    # With the weights on the left, the CPU streams them as they lie and repacks only the tokens.
    return tile_math.dot(weight, pad_rows(values, platform)).T[: len(values)]
