"""What the write takes."""

import chex
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import record


@record
class WriteOperands:
    cache: CacheArray
    rows: Array  # [tokens, cache.width], already as they are stored
    slots: Array  # [tokens]. One that does not exist is skipped, and of equal ones the last wins.
    layer: LayerIndex | None

    def check(self) -> None:
        self.cache.check(self.layer)
        chex.assert_shape([self.rows, self.slots], [(None, self.cache.width), (len(self.rows),)])
        chex.assert_type([self.rows, self.slots], [self.cache.array.dtype, jnp.int32])
