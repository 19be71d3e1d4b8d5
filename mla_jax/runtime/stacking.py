"""The `layer=` argument, which indexes stacked weights, a stacked cache, or both.

Each function takes the `num_layers` of what is indexed, which is None if nothing is stacked.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.runtime import checks
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import BF16, FP8, INT8, Index, Tensor
from pallas_kernels.common.compat import CPU_HAS_BFLOAT16
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import to_bits

T = TypeVar("T")

# To slice an array of one of these, the CPU first widens all of it.
_WIDENED_ON_CPU = (FP8,) if CPU_HAS_BFLOAT16 else (FP8, BF16)


def shared_layers(of_weights: int | None, of_cache: int | None) -> int | None:
    """The `num_layers` of a call that has both."""
    if of_weights and of_cache and of_weights != of_cache:
        raise ValueError(f"cache has {of_cache} layers, expected the weights' {of_weights}")
    return of_weights or of_cache


def host_layer(layer: Index | None, num_layers: int | None) -> Tensor | None:
    """Checks what can be checked ahead of the trace."""
    if num_layers is None:
        if layer is not None:
            raise ValueError(
                "layer was given, but nothing is stacked: drop it, or add a layer axis"
            )
        return None
    if layer is None:
        raise ValueError(f"layer is missing: {num_layers} layers are stacked, so pass layer=")
    layer = checks.host_indices("layer", layer, num_layers, "the number of layers")
    if isinstance(layer, np.ndarray) and np.any(layer < 0):
        raise ValueError(f"layer is {layer}, expected 0 to {num_layers - 1}")
    return layer


def layer_index(layer: Array | None, num_layers: int | None) -> LayerIndex | None:
    """The traced argument, as every stage takes it."""
    if layer is None or num_layers is None:
        return None
    layer = checks.indices("layer", layer)
    if layer.ndim:
        raise ValueError(f"layer has shape {layer.shape}, expected a scalar")
    return LayerIndex(layer.reshape(1), num_layers)


def nan_unless_it_exists(layer: LayerIndex | None, values: T) -> T:
    """The stages read the nearest layer in place of one that does not exist. This shows it."""
    if layer is None:
        return values

    def mark(array: Array) -> Array:
        return array if array.dtype == INT8 else jnp.where(layer.exists(), array, jnp.nan)

    return jax.tree.map(mark, values)


def one_layer(stacked: T, layer: LayerIndex | None) -> T:
    """Slices a layer out of each array, for XLA. With None, they are no stack."""
    if layer is None:
        return stacked
    index = layer.nearest()
    return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), stacked)


def one_layer_of_weights(stacked: T, layer: LayerIndex | None, target: Target) -> T:
    """`one_layer`, without the CPU's conversion of a whole stack of narrow floats."""
    if layer is None or target.platform != "cpu":
        return one_layer(stacked, layer)

    def take(array: Array) -> Array:
        if array.dtype not in _WIDENED_ON_CPU:
            return one_layer(array, layer)
        return lax.bitcast_convert_type(slice_as_bits(array, layer.nearest(), 1)[0], array.dtype)

    return jax.tree.map(take, stacked)


def slice_as_bits(array: Array, start: Array, size: int) -> Array:
    """A slice along the first axis, as signed integers of the same width."""
    # Without the barrier, XLA hoists the bitcast out of a loop, where it copies the whole array.
    array, start = lax.optimization_barrier((array, start))
    return lax.dynamic_slice_in_dim(to_bits(array), start, size)
