"""8-bit codes to 16-bit floats, in registers."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.tile_math import F32


def widen(codes: Array, dtype: np.dtype) -> Array:
    """Either 16-bit float holds every 8-bit code exactly. Other floats are rounded."""
    if codes.dtype != dtype and codes.dtype in (jnp.float8_e4m3fn, jnp.bfloat16):
        return codes.astype(F32).astype(dtype)
    return codes.astype(dtype)
