"""q in 8 bits. It is rounded to the call's dtype first, as it is without this."""

from typing import Generic

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import F32, code_range, is_scale, to_codes
from pallas_kernels.common.types import Leaf

# Some engines divide q's rope part by the scale too, which must not overflow for a head of zeros.
_LEAST_AMAX = 1e-12


@record
class QCodes(Generic[Leaf]):
    """With `scale`, both parts of q become codes. Without, each head's nope part gets its own."""

    dtype: np.dtype = static()
    scale: Leaf | None = None  # float32 [1, 1]

    def static_multiplier(self) -> Array:
        """It is NaN for a wrong scale. Kernels see to that, since XLA would spend a launch."""
        assert self.scale is not None
        scale = self.scale[0, 0]
        return jnp.where(is_scale(scale), 1 / scale, jnp.nan)

    def own_scaling(self, amax: Array) -> tuple[Array, Array]:
        """What takes a head's values to its codes, and its scale."""
        amax, limit = jnp.maximum(amax, _LEAST_AMAX), code_range(self.dtype)[1]
        return limit / amax, amax / limit

    def encode(self, q: Array, multiplier: Array) -> Array:
        return to_codes(q.astype(F32) * multiplier, self.dtype, via_fp16=False)


def scales_each_head(codes: QCodes[Leaf] | None) -> bool:
    return codes is not None and codes.scale is None
