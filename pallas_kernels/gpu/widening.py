"""8-bit codes to 16-bit floats, in registers."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import plgpu
from pallas_kernels.common.operands import MX_BLOCK
from pallas_kernels.common.tile_math import F32, scale_values
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.memory import by_lines, load

_SQUARES = by_lines(MX_BLOCK, MX_BLOCK)


def widen(codes: Array, dtype: np.dtype) -> Array:
    """Either 16-bit float holds every 8-bit code exactly. Other floats are rounded."""
    if codes.dtype != dtype and codes.dtype in (jnp.float8_e4m3fn, jnp.bfloat16):
        return codes.astype(F32).astype(dtype)
    return codes.astype(dtype)


def load_microscaled(weights: Ref, microscales: Ref) -> Array:
    """`[channels, inputs]` times `[blocks of inputs, channels]`, which bfloat16 holds exactly."""
    codes, pieces = load(weights, _SQUARES), []
    for block in range(weights.shape[1] // MX_BLOCK):
        piece = codes[:, block * MX_BLOCK : (block + 1) * MX_BLOCK].astype(F32)
        scales = scale_values(load(microscales.at[block], _SQUARES.reduce(1)))
        piece *= plgpu.layout_cast(lax.broadcast_in_dim(scales, piece.shape, [0]), _SQUARES)
        pieces.append(piece.astype(jnp.bfloat16))
    return jnp.concatenate(pieces, axis=1)
