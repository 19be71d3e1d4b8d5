"""Projections."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import tile_math
from pallas_kernels.operands import SCALE_BLOCK, Activations, Projection

# XLA's CPU matmul is many times slower for a single row.
_CPU_MIN_ROWS = 2


def quant_matmul(x: Array, projection: Projection, platform: str) -> Array:
    inputs = tile_math.quantize_input(x, projection.quantizer, x.dtype)
    return project(inputs, projection, platform).astype(x.dtype)


def project(inputs: Activations, projection: Projection, platform: str) -> Array:
    """float32 `[tokens, out]`."""
    if projection.block_scale is None:
        sums = _dot(inputs.values, projection.weight, platform)
    else:
        sums = _block_sums(inputs.values, projection.weight, projection.block_scale, platform)
    return tile_math.dequantize(sums, projection, inputs.scale)


def pad_rows(values: Array, platform: str) -> Array:
    is_sharded = any(jax.typeof(values).sharding.spec[:1])
    if platform != "cpu" or is_sharded or len(values) >= _CPU_MIN_ROWS:
        return values
    return jnp.pad(values, [(0, _CPU_MIN_ROWS - len(values))] + [(0, 0)] * (values.ndim - 1))


def _block_sums(values: Array, weight: Array, scales: Array, platform: str) -> Array:
    """A loop, so that only one block of the weights is widened at a time."""

    def block(index: Array | int, width: int = SCALE_BLOCK) -> Array:
        left, right = (
            lax.dynamic_slice_in_dim(array, index * SCALE_BLOCK, width, axis=1)
            for array in (values, weight)
        )
        return _dot(left, right, platform) * lax.dynamic_index_in_dim(scales, index)

    last = len(scales) - 1
    sums = block(last, weight.shape[1] - last * SCALE_BLOCK)
    return lax.fori_loop(0, last, lambda index, sums: sums + block(index), sums) if last else sums


def _dot(values: Array, weight: Array, platform: str) -> Array:
    if platform == "gpu" and values.dtype == weight.dtype == jnp.float8_e4m3fn:
        # By default cuBLAS leaves a whole fp8 sum in the tensor cores, which keep about 14 bits.
        return jnp.einsum(
            "tk,nk->tn", values, weight, precision="highest", preferred_element_type=jnp.float32
        )
    return tile_math.dot(pad_rows(values, platform), weight)[: len(values)]
