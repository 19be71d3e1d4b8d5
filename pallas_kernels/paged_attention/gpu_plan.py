"""Shares a batch's keys evenly among the SMs, from its real lengths.

A *group* is the few tokens of one sequence that a block takes together, or one padding token. The
groups' blocks of keys are laid end to end, and that line is cut into equal *parts*. A *segment* is
what a part has of one group. Only a part's first and last segments can be less than a whole group.
"""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf

BLOCK_KEYS = 64
# Fetching a group's q and storing its result take about as long as this many blocks of keys.
GROUP_COST = 2
# These are counted in blocks of keys too. Partial results take about this long to store and merge.
_SPLIT_COST = 6
_SHORT_WINDOW = _SPLIT_COST * BLOCK_KEYS
_SMALLEST_SHARE = 4


class Cut(NamedTuple):
    """All that a plan takes from a kernel's tiling."""

    block_q: int  # the most tokens of a group
    num_parts: int
    run_keys: int = BLOCK_KEYS  # A sliding window skips whole runs of this many.


class Group(NamedTuple):
    token: Array  # its first
    sequence: Array
    size: Array  # its tokens
    keys: Array  # how many the last of them sees
    end: Array  # where on the line its blocks end
    skipped: Array | int = 0  # Under a sliding window, `keys` count from this position.

    @property
    def start(self) -> Array:
        return self.end - _count_blocks(self.keys)


class Segment(NamedTuple):
    token: Array  # the group's first
    group: Group
    part: Array
    first_block: Array
    steps: Array  # its blocks of keys
    is_whole: Array

    def position(self, step: Array) -> Array:
        """The first key of that step."""
        return (self.first_block + step) * BLOCK_KEYS

    @property
    def slot(self) -> Array:
        """Which of the part's two partial results it leaves, unless it is whole."""
        return jnp.where(self.first_block > 0, CONTINUES, OPENS)


# A part's first segment may continue a group, and its last may open one that later parts continue.
CONTINUES, OPENS = 0, 1


@record
class Plan(Generic[Leaf]):
    """Its methods are for a kernel."""

    groups: Leaf  # [tokens, fields]: each token's `Group`
    first_tokens: Leaf  # [parts]: the token of each part's first group, or the count of tokens
    share: Leaf  # [1]: the length of a part
    cut: Cut = static()

    def group_at(self, token: Array) -> Group:
        """Past the batch's end, this is the last token's."""
        token = jnp.minimum(token, len(self.groups) - 1)
        return Group(*(self.groups[token, field] for field in range(self.groups.shape[1])))

    def for_each_segment(self, part: Array, run: Callable[[Segment], None]) -> None:
        def advance(token: Array) -> Array:
            run(segment := self.segment(part, token))
            return token + segment.group.size

        lax.while_loop(functools.partial(self.has_segment, part), advance, self.first_tokens[part])

    def has_segment(self, part: Array, token: Array) -> Array:
        exists = token < len(self.groups)
        return exists & (self.group_at(token).start < (part + 1) * self.share[0])

    def segment(self, part: Array, token: Array) -> Segment:
        group, share = self.group_at(token), self.share[0]
        first = jnp.maximum(part * share, group.start)
        stop = jnp.minimum((part + 1) * share, group.end)
        steps = jnp.where(group.keys > 0, stop - first, 0)
        is_whole = (first == group.start) & (stop == group.end)
        return Segment(token, group, part, first - group.start, steps, is_whole)


def may_split(mask: RaggedMask, num_parts: int) -> bool:
    """A short window is never worth it, so its call needs no merge."""
    return num_parts > 1 and (mask.sliding_window is None or mask.sliding_window > _SHORT_WINDOW)


def plan_for(prepared: Plan | None, mask: RaggedMask, tokens: int, cut: Cut) -> Plan:
    """One that was prepared for another tiling is made anew."""
    if prepared is not None and prepared.cut == cut:
        return prepared
    return make_plan(mask, tokens, cut)


def make_plan(mask: RaggedMask, tokens: int, cut: Cut) -> Plan:
    block_q, num_parts, run_keys = cut
    token, sequence = jnp.arange(tokens, dtype=jnp.int32), mask.sequence_of_rows(tokens)
    start, stop = mask.cu_q_lens[sequence], mask.cu_q_lens[sequence + 1]
    is_live = (mask.kv_lens[sequence] > 0) & (token >= start) & (token < stop)
    first = jnp.where(is_live, token - (token - start) % block_q, token)
    opens, size = first == token, jnp.where(is_live, jnp.minimum(block_q, stop - first), 1)
    keys = jnp.where(is_live, mask.visible_keys(sequence, first + size), 0)
    skipped = []
    if mask.sliding_window is not None:
        skipped = [mask.skipped_keys(keys, size, run_keys)]
        keys -= skipped[0]

    if mask.sliding_window is None or mask.sliding_window > _SHORT_WINDOW:
        costs = jnp.where(opens, GROUP_COST + _count_blocks(keys), 0)
        share = jnp.maximum(-(-costs.sum(dtype=jnp.int32) // num_parts), _SMALLEST_SHARE)
        # Where a part for each group would end about as soon, nothing is split.
        is_even = (opens.sum() <= num_parts) & (costs.max() <= share + _SPLIT_COST)
        share = jnp.where(is_even, costs.max(), share)
        ends = jnp.cumsum(jnp.where(is_even & opens, share, costs), dtype=jnp.int32)
    else:
        # Every group has room for the longest. For lone tokens the line is then a constant.
        room = GROUP_COST + -(-(mask.sliding_window + block_q + run_keys) // BLOCK_KEYS)
        lone = np.arange(1, tokens + 1, dtype=np.int32)
        opened = cast(Array, lone) if block_q == 1 else jnp.cumsum(opens, dtype=jnp.int32)
        share, ends = -(-opened[-1] // num_parts) * room, opened * room

    cuts = share * np.arange(num_parts, dtype=np.int32)
    # This is one fusion, where `searchsorted` would be two.
    first_tokens = (ends[None] <= cuts[:, None]).sum(axis=1, dtype=jnp.int32)
    groups = jnp.stack([first, sequence, size, keys, ends, *skipped], axis=1)
    return Plan(groups, jnp.asarray(first_tokens), jnp.asarray(share[None]), cut)


def _count_blocks(keys: Array) -> Array:
    """Padding counts as one, so that it lies in some part, which then writes its zeros."""
    return lax.div(jnp.maximum(keys, 1) + BLOCK_KEYS - 1, jnp.int32(BLOCK_KEYS))
