"""What the indexer's scores take.

A token scores a key as the sum over heads of `head_weight * max(q . key, 0)`, times the key's
scale. The result is float32 `[tokens, keys.capacity or more]`. It may hold anything for a key that
the mask hides.
"""

import dataclasses
from typing import Self

import chex
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import placeholder
from pallas_kernels.paged_attention.gpu_plan import Plan
from pallas_kernels.paged_attention.operands import PagedKeys


@record
class ScoreOperands:
    q: Array  # [tokens, heads, width]
    head_weights: Array  # float32 [tokens, heads or more]
    keys: PagedKeys  # of one array and one field
    key_scales: Array | None  # float32 [pages, page_size], stacked like the keys, if they are fp8
    mask: RaggedMask
    plan: Plan | None = None  # a GPU's, for this mask, if it was made ahead
    # The head weights are the columns from this one on, times this factor. A TPU takes neither.
    first_weight: int = static(default=0)
    weight_factor: float = static(default=1.0)

    def with_own_weights(self) -> Self:
        own = self.head_weights[:, self.first_weight :][:, : self.q.shape[1]] * self.weight_factor
        return dataclasses.replace(self, head_weights=own, first_weight=0, weight_factor=1.0)

    def for_tuning(self) -> Self:
        """What a tiling depends on, which is known before there is a plan."""
        weights = placeholder(self.q.shape[:2], jnp.float32)
        return type(self)(self.q, weights, self.keys, self.key_scales, self.mask)

    def check(self) -> None:
        (cache,), (field,) = self.keys.arrays, self.keys.fields
        chex.assert_shape([self.q, self.head_weights], [(..., field.width), (len(self.q), None)])
        chex.assert_axis_dimension_gteq(self.head_weights, 1, self.first_weight + self.q.shape[1])
        chex.assert_type([self.q, self.head_weights], [float, jnp.float32])
        self.keys.check()
        if self.key_scales is not None:
            layers = cache.array.shape[: cache.layer_axes]
            chex.assert_shape(self.key_scales, (*layers, cache.num_pages, cache.page_size))
            chex.assert_type(self.key_scales, jnp.float32)
        self.mask.check(sequences=len(self.keys.page_table))
