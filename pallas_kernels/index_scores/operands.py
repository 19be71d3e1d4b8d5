"""What the indexer's scores take.

A token scores a key as the sum over heads of `head_weight * max(q . key, 0)`, times the key's
scale. The result is float32 `[tokens, keys.capacity or more]`. It may hold anything for a key that
the mask hides.
"""

import chex
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.records import record
from pallas_kernels.paged_attention.operands import PagedKeys


@record
class ScoreOperands:
    q: Array  # [tokens, heads, width]
    head_weights: Array  # float32 [tokens, heads]
    keys: PagedKeys  # of one array and one field
    key_scales: Array | None  # float32 [pages, page_size], stacked like the keys, if they are fp8
    mask: RaggedMask

    def check(self) -> None:
        (cache,), (field,) = self.keys.arrays, self.keys.fields
        chex.assert_shape(self.q, (*self.head_weights.shape, field.width))
        chex.assert_rank(self.head_weights, 2)
        chex.assert_type([self.q, self.head_weights], [float, jnp.float32])
        self.keys.check()
        if self.key_scales is not None:
            layers = cache.array.shape[: cache.layer_axes]
            chex.assert_shape(self.key_scales, (*layers, cache.num_pages, cache.page_size))
            chex.assert_type(self.key_scales, jnp.float32)
        self.mask.check(sequences=len(self.keys.page_table))
