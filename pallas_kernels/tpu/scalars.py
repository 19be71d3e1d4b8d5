"""Arithmetic for a TPU's scalar unit."""

import numpy as np
from jax import Array, lax


def divide(value: Array, divisor: int) -> tuple[Array, Array]:
    """The quotient and remainder of int32 values that are not negative."""
    if divisor.bit_count() == 1:  # A signed division takes several instructions.
        return value >> (divisor.bit_length() - 1), value & (divisor - 1)
    return lax.div(value, np.int32(divisor)), lax.rem(value, np.int32(divisor))
