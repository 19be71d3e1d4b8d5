"""What attention without absorption takes.

The contexts of a batch's *chunks* of prefill are laid end to end, each from a multiple of
`KEY_ALIGN`, and that line is cut into *pieces* of one size. A call takes in one piece. So at most
one chunk is under way between two calls.
"""

from typing import Generic, NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.records import record
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import Leaf

KEY_ALIGN = 128
ROW_ALIGN = 8  # TMA moves rows in eights.
LARGEST_TILE = 128


class Chunks(NamedTuple):
    """Each is `[chunks]`, in the order of the rows. Unused entries come last, and have no rows."""

    start: Array
    stop: Array
    first_key: Array  # where its context begins, counted from the piece's start
    kv_len: Array

    def at(self, index: Array) -> "Chunks":
        return Chunks(*(field[index] for field in self))

    def keys_end(self, row: Array) -> Array:
        """Where the keys that a row sees end. That may be ahead of the piece, or past it."""
        return self.first_key + self.kv_len - (self.stop - 1 - row)


class Running(NamedTuple, Generic[Leaf]):
    """The results so far. A row's `out` is final after the piece that has the last of its keys.

    Until then, `mean` and `log2_sum` hold its softmax. They need no initial values.
    """

    out: Leaf  # [rows, heads, v]
    mean: Leaf  # float32 [rows in whole tiles, heads, v]
    log2_sum: Leaf  # float32 [heads, rows in whole tiles]


@record
class ExpandedOperands(Generic[Leaf]):
    """Each of `q` and `keys` has the nope channels, and then the rope channels if there are any."""

    q: tuple[Leaf, ...]  # [rows, heads, width]
    keys: tuple[Leaf, ...]  # [piece, heads, nope] and [piece, rope]; zeros between the contexts
    values: Leaf  # [piece, heads, v]
    chunks: Chunks  # A kernel reads it with `at`.
    scale: Leaf  # float32 [1]: the softmax scale, with the change to base 2
    running: Running[Leaf]

    def check(self) -> None:
        chex.assert_rank([*self.q, self.values], 3)
        (rows, heads, nope), (piece, _, v) = self.q[0].shape, self.values.shape
        chex.assert_is_divisible(rows, ROW_ALIGN)
        chex.assert_is_divisible(piece, KEY_ALIGN)
        chex.assert_shape([self.keys[0], self.values], [(piece, heads, nope), (piece, heads, v)])
        for q_rope, k_rope in zip(self.q[1:], self.keys[1:], strict=True):
            chex.assert_shape([q_rope, k_rope], [(rows, heads, None), (piece, q_rope.shape[2])])
        tiled = round_up(rows, LARGEST_TILE)
        chex.assert_shape([*self.running], [(rows, heads, v), (tiled, heads, v), (heads, tiled)])
        chex.assert_type([*self.q, *self.keys, self.running.out], self.values.dtype)
        chex.assert_type([self.scale, self.running.mean, self.running.log2_sum], F32)
        chex.assert_equal_shape(self.chunks)
        chex.assert_type([*self.chunks], jnp.int32)
