"""What top-k takes, and the order that it selects by.

The result is int32 `[rows, k]`: the positions of each row's `min(k, length)` highest scores,
rising, and then -1. Of equal scores, the lower position wins.
"""

from typing import Generic

import chex
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf

_INFINITY = 0x7F800000


@record
class TopKOperands(Generic[Leaf]):
    scores: Leaf  # float32 [rows, columns]
    lengths: Leaf  # [rows], from 0 to `columns`. Later scores may hold anything.
    k: int = static()

    def check(self) -> None:
        chex.assert_rank(self.scores, 2)
        chex.assert_shape(self.lengths, (len(self.scores),))
        chex.assert_type([self.scores, self.lengths], [jnp.float32, jnp.int32])


def ordered_bits(scores: Array) -> Array:
    """int32 that compare as the scores do. Both zeros are 0, and a NaN is minus infinity."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    return jnp.where(magnitude > _INFINITY, -_INFINITY, jnp.where(bits < 0, -magnitude, magnitude))
