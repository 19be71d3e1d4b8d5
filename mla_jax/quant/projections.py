"""What can be done to a `Projection`, whatever its scheme."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.runtime.types import BF16, F32, FLOATS, FP8
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.tile_math import scale_blocks


def take_rows(projection: Projection, rows: np.ndarray, heads: int = 1) -> Projection:
    """The projection onto some output channels of each head. Scales and biases move with them."""
    if np.array_equal(rows, np.arange(projection.fan_out // heads)):
        return projection
    return map_outputs(functools.partial(_take_by_head, rows, heads), projection)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _take_by_head(rows: Array, heads: int, axis: int, array: Array) -> Array:
    """A gather across devices would be a sum, which turns -0 into 0. Heads stay on theirs."""
    if array.dtype == FP8:
        return _take_by_head(rows, heads, axis, array.view(jnp.uint8)).view(FP8)
    before, after = array.shape[:axis], array.shape[axis:][1:]
    by_head = array.reshape(*before, heads, -1, *after)
    return jnp.take(by_head, rows, axis, mode="clip").reshape(*before, heads * len(rows), *after)


def map_outputs(function: Callable[..., Array], *projections: Projection) -> Projection:
    """`function(axis, *arrays)` of each array that has their outputs along that negative axis."""
    vectors = jax.tree.map(functools.partial(function, -1), *(p.vectors for p in projections))
    weight = function(-2, *(projection.weight for projection in projections))
    return dataclasses.replace(vectors, weight=weight, quantizer=projections[0].quantizer)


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


def in_floats(projection: Projection, dtype: np.dtype) -> Projection:
    """The same map, or a stack of them, with weights of `dtype`."""
    weight = projection.weight
    if weight.dtype not in FLOATS:
        weight = (float_weight if weight.ndim == 2 else jax.vmap(float_weight))(projection)
    return Projection(weight.astype(dtype), bias=projection.bias)


@jax.jit
def float_weight(projection: Projection) -> Array:
    """The float32 matrix that a projection stands for."""
    weight, scale = projection.weight.astype(F32), with_float_inputs(projection).scale
    if projection.block_scale is not None:
        weight = scale_blocks(weight, projection.block_scale.T, projection.scale_block)
    return weight if scale is None else weight * scale.T
