"""Which block of an operand each grid step sees. The layer axis of a stack is indexed away."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from jax import Array

from pallas_kernels.common.compat import pl
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.types import Ref
from pallas_kernels.tpu.launch import Blocked

T = TypeVar("T")
# It takes the grid indices and then the `LayerIndex`, and gives the number of a block.
BlockIndex = Callable[..., Array | int]


def along(
    array: Array, axis: int, size: int, index: BlockIndex, *, stacked: bool = False
) -> Blocked:
    """Blocks of `size` along `axis`, which is counted within one layer."""
    block = list(array.shape[1:] if stacked else array.shape)
    block[axis] = size

    def index_map(*step: object) -> tuple[Array | int, ...]:
        at = tuple(index(*step) if other == axis else 0 for other in range(len(block)))
        return (cast(LayerIndex[Ref], step[-1]).nearest(), *at) if stacked else at

    return Blocked(array, pl.BlockSpec([None, *block] if stacked else block, index_map))


def by_tile(array: Array, rows: int) -> Blocked:
    """The grid's first axis walks its tiles of that many rows."""
    return along(array, 0, rows, lambda tile, *_: tile)


def whole(vectors: T, *, stacked: bool = False) -> T:
    """Makes each `[rows, n]` array a `Blocked`, all of which every step sees."""
    return jax.tree.map(
        lambda array: along(array, 0, array.shape[-2], lambda *_: 0, stacked=stacked), vectors
    )


def by_output_channel(
    projection: Projection, size: int, index: BlockIndex, *, stacked: bool
) -> Projection:
    """Makes each array a `Blocked`."""
    vectors = jax.tree.map(
        lambda vector: along(vector, 1, size, index, stacked=stacked), projection.vectors
    )
    return dataclasses.replace(
        vectors,
        weight=along(projection.weight, 0, size, index, stacked=stacked),
        quantizer=whole(projection.quantizer, stacked=stacked),
    )
