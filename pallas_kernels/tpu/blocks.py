"""Which block of a weight each grid step sees. A leading layer axis is indexed and dropped."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.operands import Projection
from pallas_kernels.tpu.launch import Blocked

# Takes the grid indices and the layer's ref.
Index = Callable[..., Array]


def along(array: Array, axis: int, size: int, index: Index | None, *, rank: int = 2) -> Blocked:
    """Blocks of `size` along one of the array's last `rank` axes; all of it if `index` is None."""
    stacked = array.ndim > rank
    block = list(array.shape[stacked:])
    if index is not None:
        block[axis] = size

    def index_map(*step: Any) -> tuple[Any, ...]:
        at = [index(*step) if index is not None and a == axis else 0 for a in range(rank)]
        return (jnp.clip(step[-1][0], 0, len(array) - 1), *at) if stacked else tuple(at)

    return Blocked(array, pl.BlockSpec([None] * stacked + block, index_map))


def whole(arrays: Any) -> Any:
    return jax.tree.map(lambda array: along(array, 0, 0, None), arrays)


def by_output_channel(projection: Projection | None, size: int, index: Index) -> Any:
    if projection is None:
        return None
    return dataclasses.replace(
        jax.tree.map(lambda vector: along(vector, 1, size, index), projection.vectors),
        weight=along(projection.weight, 0, size, index),
        quantizer=whole(projection.quantizer),
    )
