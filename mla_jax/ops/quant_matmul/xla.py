"""Projections on XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.ops.quant_matmul import cpu
from mla_jax.runtime.stacking import one_layer_of_weights
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32, FP8
from pallas_kernels.common import tile_math
from pallas_kernels.common.operands import SCALE_BLOCK, Activations, Projection
from pallas_kernels.gpu.limits import WIDEN_AHEAD_TOKENS
from pallas_kernels.quant_matmul.operands import MatmulOperands


def quant_matmul(operands: MatmulOperands, target: Target) -> Array:
    x = operands.x
    projection = one_layer_of_weights(operands.projection, operands.layer, target)
    if operands.groups > 1:
        return _by_group(x, projection, operands.groups, target)
    inputs = Activations(x, operands.x_scale)
    if operands.x_scale is None:
        inputs = tile_math.quantize_input(x, projection.quantizer, x.dtype)
    return project(inputs, projection, target).astype(operands.dtype)


def _by_group(x: Array, projection: Projection, groups: int, target: Target) -> Array:
    if _takes_strips(target) and projection.weight.dtype.itemsize == 1:
        acc = cpu.multiply_widened(x, projection, groups)
        return tile_math.dequantize(acc, projection, None).astype(x.dtype)

    def run(own: Array, weights: Projection) -> Array:
        return project(Activations(own), weights, target).astype(x.dtype)

    vectors = jax.tree.map(
        lambda vector: vector.reshape(len(vector), groups, -1).swapaxes(0, 1), projection.vectors
    )
    weight = projection.weight.reshape(groups, -1, projection.fan_in)
    stack = dataclasses.replace(vectors, weight=weight)
    parts = x.reshape(len(x), groups, projection.fan_in)
    return jax.vmap(run, (1, 0), 1)(parts, stack).reshape(len(x), projection.fan_out)


def project(inputs: Activations, projection: Projection, target: Target) -> Array:
    """float32 `[tokens, out]`."""
    values, weight, block_scale = inputs.values, projection.weight, projection.block_scale
    token_scale, input_scales = inputs.scale, None
    if projection.has_block_inputs:
        token_scale, input_scales = None, inputs.scale
    is_widened = weight.dtype.itemsize == 1 and values.dtype != weight.dtype
    is_long = len(values) >= WIDEN_AHEAD_TOKENS

    if _takes_strips(target) and (is_widened or weight.dtype == FP8):
        if input_scales is not None:
            values = tile_math.scale_blocks(values, input_scales, projection.scale_block)
        acc = cpu.multiply_widened(values, projection)
    elif block_scale is None:
        acc = _dot(values, weight, target.platform)
    elif projection.has_microscales:
        acc = _microscaled(inputs, weight, block_scale)
    elif target.platform == "gpu" and is_widened and is_long:
        # The loop over blocks would move the float32 sums through memory once for each.
        scales = jnp.repeat(block_scale.T, SCALE_BLOCK, axis=1)[:, : projection.fan_in]
        acc = tile_math.dot(values, (weight.astype(F32) * scales).astype(values.dtype))
    else:
        acc = _sum_by_block(values, input_scales, weight, block_scale, target.platform)
    return tile_math.dequantize(acc, projection, token_scale)


def _takes_strips(target: Target) -> bool:
    """The CPU's strips would cut across the channels that a mesh has split."""
    return target.platform == "cpu" and not target.is_partitioned


def _microscaled(inputs: Activations, weight: Array, microscales: Array) -> Array:
    """Blocks this short are widened, which is exact."""
    values = inputs.values if inputs.scale is None else tile_math.widen_microscaled(inputs)
    return tile_math.dot(values, tile_math.widen_microscaled(Activations(weight, microscales.T)))


def _sum_by_block(
    values: Array, input_scales: Array | None, weight: Array, scales: Array, platform: str
) -> Array:
    """This is a loop, so that only one block of the weights is widened at a time."""

    def block(index: Array | int, width: int = SCALE_BLOCK) -> Array:
        left, right = (
            lax.dynamic_slice_in_dim(array, index * SCALE_BLOCK, width, axis=1)
            for array in (values, weight)
        )
        product = _dot(left, right, platform) * lax.dynamic_index_in_dim(scales, index)
        if input_scales is None:
            return product
        return product * lax.dynamic_index_in_dim(input_scales, index, axis=1)

    last = len(scales) - 1
    acc = block(last, weight.shape[1] - last * SCALE_BLOCK)
    return lax.fori_loop(0, last, lambda index, acc: acc + block(index), acc) if last else acc


def _dot(values: Array, weight: Array, platform: str) -> Array:
    if platform == "cpu":
        return cpu.multiply(values, weight)
    if platform == "gpu" and values.dtype == weight.dtype == FP8:
        # By default cuBLAS leaves a whole fp8 sum in the tensor cores, which keep about 14 bits.
        return jnp.einsum(
            "tk,nk->tn", values, weight, precision="highest", preferred_element_type=jnp.float32
        )
    return tile_math.dot(values, weight)
