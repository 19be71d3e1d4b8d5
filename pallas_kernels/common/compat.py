"""What differs between the JAX versions that we support."""

import jax
import jax.numpy as jnp
import numpy as np

OLDEST_FOR_GPU = (0, 11, 2)
# Whether the CPU updates and multiplies bfloat16 arrays without widening them first.
CPU_HAS_BFLOAT16 = jax.__version_info__ >= (0, 11, 2)
# Whether the GPU interpreter takes a wgmma accumulator that does not start from zero.
INTERPRETS_INITIAL_SUMS = jax.__version_info__ >= (0, 12)
# Whether it takes a wgmma whose left operand is in registers.
INTERPRETS_REGISTER_OPERANDS = jax.__version_info__ >= (0, 12)
# Whether a GPU store that may not be coalesced has to say so.
DECLARES_SLOW_STORES = jax.__version_info__ >= (0, 12)
# Whether inline GPU code has to say that it only reads a kernel's input.
DECLARES_READ_ONLY_REFS = jax.__version_info__ >= (0, 12, 1)
# Whether `RefUnion` has moved from Mosaic GPU to Pallas itself.
HAS_COMMON_REF_UNION = jax.__version_info__ >= (0, 12, 2)
# Whether the CPU is known to keep a NaN in a `maximum` that feeds a sum. That of 0.10.2 loses it.
CPU_MAXIMUM_KEEPS_NAN = jax.__version_info__ >= (0, 12, 2)


def cpu_updates_in_place(dtype: np.dtype) -> bool:
    """Whether XLA's CPU backend updates part of such an array without widening all of it."""
    if dtype == jnp.bfloat16:
        return CPU_HAS_BFLOAT16
    return dtype != jnp.float8_e4m3fn
