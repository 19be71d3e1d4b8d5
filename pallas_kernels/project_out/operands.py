"""What the V projection takes."""

import chex
from jax import Array

from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.records import record


@record
class ValuesOperands:
    latents: Array  # [tokens, heads, latent]
    value_up: Array  # [heads, v, latent]
    layer: LayerIndex | None  # None unless `value_up` is stacked

    def check(self) -> None:
        chex.assert_rank(self.latents, 3)
        _, heads, latent = self.latents.shape
        chex.assert_shape(self.value_up, (*layer_axis(self.layer), heads, None, latent))
        chex.assert_type([self.latents, self.value_up], float)
