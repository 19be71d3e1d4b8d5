"""Stacked weights."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def one_layer(stacked: T, layer: Array | None) -> T:
    """A layer that does not exist reads the nearest one, as in the kernels."""
    assert layer is not None
    index = jnp.maximum(layer, 0)
    return jax.tree.map(lambda w: lax.dynamic_index_in_dim(w, index, keepdims=False), stacked)
