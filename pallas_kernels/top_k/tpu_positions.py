"""Lists the positions of a row's flags, on a TPU, which has neither a scatter nor a fast gather.

A *chunk* is the 128 columns of a lane tile, and a *group* is 8 chunks. A group's flags are packed
into a byte for each lane, with chunk c in bit c. The flag of each rank is found in three steps:
its group, its chunk, and its lane. A product with a one-hot matrix brings each rank its group's
bytes. Products take bfloat16, which holds a byte exactly. All counts are float32.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tile_math import F32, dot
from pallas_kernels.tpu.limits import LANES

_CHUNKS = 8
GROUP = _CHUNKS * LANES


def pack_group(flags: Array) -> Array:
    """From booleans `[rows, GROUP]` to bytes, as float32 `[rows, LANES]`."""
    chunks = jnp.split(jnp.where(flags, 1.0, 0.0), _CHUNKS, axis=1)
    return sum((chunks[bit] * 2.0**bit for bit in range(1, _CHUNKS)), chunks[0])


class FlagIndex(NamedTuple):
    """One row's flags, ready to be searched by rank."""

    group_ends: Array  # [groups, 1]: the flags up to the end of each group
    # It has a column for each group: its bytes, and then the flags up to the end of each of its
    # chunks, in a high and a low byte.
    table: Array

    @classmethod
    def of(cls, packed: Array) -> "FlagIndex":
        """`packed` is `[groups, LANES]`."""
        by_lane = packed.T
        bytes_ = by_lane.astype(jnp.int32)
        counts = [_bit(bytes_, chunk).sum(axis=0, keepdims=True) for chunk in range(_CHUNKS)]
        running = list(itertools.accumulate(counts))
        chunk = lax.broadcasted_iota(jnp.int32, (_CHUNKS, len(packed)), 0)
        chunk_ends = jnp.zeros(chunk.shape, F32)
        for index, end in enumerate(running):
            chunk_ends = jnp.where(chunk == index, end, chunk_ends)
        high = jnp.floor(chunk_ends * (1 / 256))
        table = jnp.concatenate([by_lane, high, chunk_ends - 256 * high])
        group_ends = jnp.where(_triangle(len(packed)), running[-1], 0).sum(axis=1, keepdims=True)
        return cls(group_ends, table.astype(jnp.bfloat16))

    def positions(self, ranks: Array) -> Array:
        """Where the flags of `ranks`, int32 `[1, n]`, lie. A rank past the last flag gets -1."""
        groups = len(self.group_ends)
        group, rank = _locate(self.group_ends, ranks.astype(F32))
        is_own = lax.broadcasted_iota(jnp.int32, (groups, ranks.shape[1]), 0) == group
        own = dot(self.table, _to_ones(is_own), contract=0)
        bytes_, high, low = jnp.split(own, [LANES, LANES + _CHUNKS])
        chunk, rank = _locate(256 * high + low, rank)
        flags = _bit(bytes_.astype(jnp.int32), chunk).astype(jnp.bfloat16)
        lane, _ = _locate(dot(_to_ones(_triangle(LANES)), flags, contract=0), rank)
        return jnp.where(group < groups, group * GROUP + chunk * LANES + lane, -1)


def _locate(ends: Array, rank: Array) -> tuple[Array, Array]:
    """Given running counts down the sublanes: the part that holds `rank`, and the rank in it."""
    is_passed = ends <= rank
    part = jnp.where(is_passed, 1.0, 0.0).sum(axis=0, keepdims=True)
    return part.astype(jnp.int32), rank - jnp.where(is_passed, ends, 0).max(axis=0, keepdims=True)


def _bit(words: Array, index: Array | int) -> Array:
    return jnp.where(words & (1 << index) != 0, 1.0, 0.0)


def _triangle(size: int) -> Array:
    """Row i is true up to column i."""
    row, column = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in range(2))
    return column <= row


def _to_ones(flags: Array) -> Array:
    """Older chips select only among 32-bit values."""
    return jnp.where(flags, 1.0, 0.0).astype(jnp.bfloat16)
