"""What top-k takes, and the order that it selects by.

The result is int32 `[rows, k]`: the positions of each row's `min(k, length)` highest scores,
rising, and then -1. Of equal scores, the lower position wins.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf

_INFINITY = 0x7F800000
ABOVE_INFINITY = _INFINITY + 1


@record
class TopKOperands(Generic[Leaf]):
    scores: Leaf  # float32 [rows, columns]
    lengths: Leaf  # [rows], from 0 to `columns`. Later scores may hold anything.
    k: int = static()

    def check(self) -> None:
        chex.assert_rank(self.scores, 2)
        chex.assert_shape(self.lengths, (len(self.scores),))
        chex.assert_type([self.scores, self.lengths], [jnp.float32, jnp.int32])


@record
class RowPages(Generic[Leaf]):
    """Where each row's keys lie in a cache."""

    page_table: Leaf  # [sequences, pages]
    sequences: Leaf  # [rows]
    page_size: int = static()
    num_pages: int = static()

    def slots(self, positions: Array, look_up: Callable[[Array], Array]) -> Array:
        """`look_up` reads the table's columns. Kernels fetch whole blocks, so -1 gets a slot."""
        positions, size = jnp.maximum(positions, 0), np.int32(self.page_size)
        pages = jnp.clip(look_up(lax.div(positions, size)), 0, self.num_pages - 1)
        return pages * size + lax.rem(positions, size)

    def slots_of_rows(self: "RowPages", positions: Array) -> Array:
        """For `[rows, k]`, on XLA."""
        return self.slots(positions, lambda at: self.page_table[self.sequences[:, None], at])


@record
class LocateOperands(TopKOperands[Leaf]):
    """For an indexer, which gets a `Located`."""

    pages: RowPages[Leaf]

    def check(self) -> None:
        super().check()
        chex.assert_rank(self.pages.page_table, 2)
        chex.assert_shape(self.pages.sequences, (len(self.scores),))


class Located(NamedTuple, Generic[Leaf]):
    positions: Leaf
    slots: Leaf
    # int32 [rows]: whether the choice was among NaN. It is then of any keys that the row sees.
    is_faulty: Leaf


def ordered_bits(scores: Array, nan: int = -_INFINITY) -> Array:
    """int32 that compare as the scores do. Both zeros are 0, and a NaN is `nan`."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    return jnp.where(magnitude > _INFINITY, nan, jnp.where(bits < 0, -magnitude, magnitude))
