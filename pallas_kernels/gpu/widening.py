"""8-bit codes to 16-bit floats."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import Layout
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import MX_BLOCK, Projection
from pallas_kernels.common.tile_math import F32, scale_values, to_bits
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.memory import load, spread


def widen(codes: Array, dtype: np.dtype) -> Array:
    """Either 16-bit float holds every 8-bit code exactly. Other floats are rounded."""
    if codes.dtype == jnp.float8_e4m3fn and dtype == jnp.bfloat16:
        return _upper_half(codes.astype(F32))
    if codes.dtype != dtype and codes.dtype in (jnp.float8_e4m3fn, jnp.bfloat16):
        return codes.astype(F32).astype(dtype)
    return codes.astype(dtype)


def widen_microscaled(codes: Array, microscales: Ref, layout: Layout) -> Array:
    """A tile `[channels, inputs]` times `[blocks of inputs, channels]`, which is exact too."""
    pieces = []
    for block in range(codes.shape[1] // MX_BLOCK):
        piece = codes[:, block * MX_BLOCK : (block + 1) * MX_BLOCK].astype(F32)
        scales = scale_values(load(microscales.at[block], layout.reduce(1)))
        piece *= spread(scales, piece.shape, 0, layout)
        pieces.append(piece.astype(jnp.bfloat16))
    return jnp.concatenate(pieces, axis=1)


def widen_ahead(projection: Projection, dtype: np.dtype, layer: LayerIndex | None) -> Projection:
    """On XLA, with any block scales, which may round. A stack then has only `layer`'s weights."""
    weight, scales = projection.weight, projection.block_scale
    if layer is not None:
        weight = weight[layer.nearest()]
        scales = None if scales is None else scales[layer.nearest()]
    if scales is not None:
        # XLA fuses this gather, where it would give a transpose a launch of its own.
        shape = len(weight), len(scales), projection.scale_block
        channels, blocks = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        own = scales.at[blocks, channels].get(mode="promise_in_bounds", wrap_negative_indices=False)
        own = own.reshape(len(weight), -1)[:, : weight.shape[1]]
        weight = weight.astype(F32) * scale_values(own)
    weight = weight.astype(dtype) if layer is None else weight.astype(dtype)[None]
    return dataclasses.replace(projection, weight=weight, block_scale=None)


def _upper_half(values: Array) -> Array:
    """For float32 that bfloat16 holds exactly. To round them would take a slower instruction."""
    return lax.bitcast_convert_type((to_bits(values) >> 16).astype(jnp.int16), jnp.bfloat16)
