"""What can be done to a `Projection`, whatever its scheme."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.runtime.types import BF16, F32, FLOATS
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.tile_math import scale_blocks


def take_rows(projection: Projection, rows: np.ndarray) -> Projection:
    """The projection onto some output channels. Scales and biases move with their rows."""
    if np.array_equal(rows, np.arange(projection.fan_out)):
        return projection
    taken = jax.tree.map(lambda vector: vector[:, rows], projection.vectors)
    return dataclasses.replace(
        taken, weight=projection.weight[rows], quantizer=projection.quantizer
    )


def with_float_inputs(projection: Projection) -> Projection:
    """The same weights, whose input is no longer quantised."""
    scale, quantizer = projection.scale, projection.quantizer
    if scale is not None and quantizer is not None and quantizer.affine is not None:
        scale /= quantizer.affine[..., :1]  # The inputs' static scale was folded in.
    return dataclasses.replace(projection, scale=scale, code_bias=None, quantizer=None)


@functools.partial(jax.jit, static_argnums=2)
def offset_corrections(codes: Array, offset: Array, parts: int) -> Array:
    """int32 `[parts, out]`: what cancels `offset` in the sum over each equal run of the inputs."""
    sums = codes.reshape(len(codes), parts, -1).sum(2, dtype=jnp.int32)
    return -offset.astype(jnp.int32) * sums.T


def float_matrix(projection: Projection) -> Array:
    """Its own floats, or else its codes dequantised to bfloat16."""
    weight = projection.weight
    return weight if weight.dtype in FLOATS else float_weight(projection).astype(BF16)


@jax.jit
def float_weight(projection: Projection) -> Array:
    """The float32 matrix that a projection stands for."""
    weight, scale = projection.weight.astype(F32), with_float_inputs(projection).scale
    if projection.block_scale is not None:
        weight = scale_blocks(weight, projection.block_scale.T, projection.scale_block)
    return weight if scale is None else weight * scale.T
