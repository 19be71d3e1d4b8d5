"""The products of `plain_attention`, which round as the ops do and can be differentiated."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.quant.projections import float_weight
from mla_jax.runtime.transforms import without_gradients_of_codes
from mla_jax.runtime.types import CODES, F32
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.tile_math import quantize_input, scale_blocks

# Accelerators would multiply float32 in fewer bits by default.
einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=F32)


def linear(values: Array, projection: Projection, dtype: np.dtype) -> Array:
    if projection.weight.dtype in CODES:
        projection = without_gradients_of_codes(projection)
    product = einsum("ti,oi->to", _rounded(values, projection, dtype), float_weight(projection))
    return (product if projection.bias is None else product + projection.bias).astype(dtype)


def _rounded(values: Array, projection: Projection, dtype: np.dtype) -> Array:
    """What a projection's input becomes: floats of `dtype`, or the values of its codes."""
    quantizer = projection.quantizer
    if quantizer is None:
        return values.astype(dtype)
    values = values.astype(F32)
    codes, scales = quantize_input(lax.stop_gradient(values), quantizer, dtype)
    if scales is None:
        assert quantizer.affine is not None
        scale, offset = quantizer.affine[0]
        rounded = (codes.astype(F32) - offset) * scale
    elif projection.has_block_inputs:
        rounded = scale_blocks(codes, scales, projection.scale_block)
    else:
        rounded = codes.astype(F32) * scales
    # Rounding has a gradient of zero, which would hide how the result depends on its input.
    return lax.stop_gradient(rounded) + (values - lax.stop_gradient(values))
