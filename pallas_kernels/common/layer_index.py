"""Which layer of a stack a call is for."""

from typing import Generic, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf, Ref

T = TypeVar("T")


@record
class LayerIndex(Generic[Leaf]):
    """A traced index may name a layer that does not exist. These methods are the rule for that.

    A stage then reads the `nearest` layer, and writes only if the layer `exists`. Kernels apply the
    rule themselves, since XLA would spend a launch on it. The op puts NaN into its result.
    """

    value: Leaf  # int32 [1]
    num_layers: int = static()

    def nearest(self) -> Array:
        return jnp.clip(self.value[0], 0, self.num_layers - 1)

    def clamped(self) -> "LayerIndex":
        """The nearest layer, as an index that exists."""
        return LayerIndex(self.nearest()[None], self.num_layers)

    def exists(self) -> Array:
        index = self.value[0]
        return (index >= 0) & (index < self.num_layers)

    def check(self) -> None:
        chex.assert_shape(self.value, (1,))
        chex.assert_type(self.value, jnp.int32)


def layer_axis(layer: LayerIndex[Leaf] | None) -> tuple[int, ...]:
    """The leading axis of the arrays that `layer` indexes, or none."""
    return () if layer is None else (layer.num_layers,)


def one_layer(refs: T, layer: LayerIndex[Ref] | None) -> T:
    """Stacked refs at `layer`. With None, they are no stack."""
    if layer is None or not jax.tree.leaves(refs):
        return refs
    index = layer.nearest()
    return jax.tree.map(lambda ref: ref.at[index], refs)
