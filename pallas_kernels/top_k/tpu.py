"""Top-k on a TPU.

A grid step has 8 whole rows in VMEM, one on each sublane. Passes that count over them find each
row's *cut* by bisection: a threshold, and a position from which scores that equal it are dropped.
A pass ends with the longest of the rows. `tpu_positions.py` then lists what the cut keeps.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.top_k.operands import TopKOperands, ordered_bits
from pallas_kernels.top_k.tpu_positions import GROUP, FlagIndex, pack_group
from pallas_kernels.top_k.tpu_tiling import TpuTiling
from pallas_kernels.tpu.launch import Blocked, launch
from pallas_kernels.tpu.limits import LANES, SUBLANES
from pallas_kernels.tpu.vmem import aligned_span

# Columns past a row's length get this, which is below every score's bits and every threshold.
_HIDDEN = -(2**31)


class _Scratch(NamedTuple):
    bits: Ref  # [SUBLANES, columns], from `ordered_bits`
    folded: Ref | None  # the same in fewer columns, with sublane s holding part of row s % rows
    packed: Ref  # [groups * SUBLANES, LANES]: each group's flags, for one row after another


class _Cut(NamedTuple):
    """Both are `[SUBLANES, 1]`."""

    threshold: Array
    ties_end: Array

    def keeps(self, bits: Array, columns: Array) -> Array:
        return bits >= jnp.where(columns < self.ties_end, self.threshold, self.threshold + 1)


def top_k(operands: TopKOperands, tiling: TpuTiling, device: Device) -> Array:
    rows, k, columns = len(operands.scores), operands.k, tiling.padded_columns(operands)

    def by_tile(array: Array, width: int) -> Blocked:
        return Blocked(array, pl.BlockSpec((SUBLANES, width), lambda tile, *_: (tile, 0)))

    def kernel(_: None, scores: Ref, lengths_ref: Ref, out: Ref, scratch: _Scratch) -> None:
        lengths = lengths_ref[...]
        steps = pl.cdiv(lengths.astype(F32).max().astype(jnp.int32), tiling.block_columns)
        tile = _Tile(tiling, k, lengths, steps, scratch)
        tile.order(scores)
        tile.flag(tile.find_cut())
        own_rows = jnp.minimum(rows - pl.program_id(0) * SUBLANES, SUBLANES)
        pl.loop(0, own_rows)(lambda row: tile.write_positions(row, out))

    ranks, folds = round_up(k, tiling.block_ranks), tiling.folds(operands)
    lengths = jnp.pad(operands.lengths, (0, -rows % SUBLANES))[:, None]
    scratch = _Scratch(
        bits=pltpu.VMEM((SUBLANES, columns), jnp.int32),
        folded=pltpu.VMEM((SUBLANES, columns // folds), jnp.int32) if folds > 1 else None,
        packed=pltpu.VMEM((tiling.padded_groups(operands) * SUBLANES, LANES), F32),
    )
    (positions,) = launch(
        kernel,
        name=f"mla_top_k_{k}",
        device=device,
        grid=(pl.cdiv(rows, SUBLANES),),
        inputs=(by_tile(operands.scores, columns), by_tile(lengths, 1)),
        outputs=[by_tile(placeholder((rows, ranks), jnp.int32), ranks)],
        scratch=[scratch],
        parallel_axes=1,
    )
    return positions[:, :k]


@dataclasses.dataclass(frozen=True)
class _Tile:
    tiling: TpuTiling
    k: int
    lengths: Array  # [SUBLANES, 1]
    steps: Array  # of a pass
    scratch: _Scratch

    def order(self, scores: Ref) -> None:
        size = self.tiling.block_columns

        @pl.loop(0, self.steps)
        def _for_each_step(step: Array) -> None:
            span, is_seen = aligned_span(step, size), _columns(step * size, size) < self.lengths
            bits = jnp.where(is_seen, ordered_bits(scores[:, span]), _HIDDEN)
            self.scratch.bits[:, span] = bits
            if (folded := self.scratch.folded) is not None:
                folds = self._folds_of(folded)
                folded[:, aligned_span(step, size // folds)] = _fold(bits, folds)

    def find_cut(self) -> _Cut:
        threshold, has_ties = self._find_threshold()
        columns = self.scratch.bits.shape[1]

        def try_bit(index: Array, ties_end: Array) -> Array:
            trial = ties_end + (1 << (columns.bit_length() - 1 - index))
            count = self._count(self.scratch.bits, _Cut(threshold, trial).keeps)
            return jnp.where(count <= self.k, trial, ties_end)

        # Ties at the threshold are rare among float32 scores, and only they need these passes.
        start = jnp.full((SUBLANES, 1), jnp.where(has_ties, 0, columns))
        passes = jnp.where(has_ties, columns.bit_length(), 0)
        return _Cut(threshold, lax.fori_loop(0, passes, try_bit, start))

    def flag(self, cut: _Cut) -> None:
        groups = self.tiling.block_columns // GROUP

        @pl.loop(0, self.steps)
        def _for_each_step(step: Array) -> None:
            packed = [
                pack_group(cut.keeps(*group)) for group in self._groups(self.scratch.bits, step)
            ]
            self.scratch.packed[aligned_span(step, groups * SUBLANES)] = jnp.concatenate(packed)

    def write_positions(self, row: Array, out: Ref) -> None:
        groups, size = len(self.scratch.packed) // SUBLANES, self.tiling.block_ranks
        packed = self.scratch.packed[pl.ds(row, groups, stride=SUBLANES), :]
        group = lax.broadcasted_iota(jnp.int32, packed.shape, 0)
        is_flagged = group < self.steps * (self.tiling.block_columns // GROUP)
        index = FlagIndex.of(jnp.where(is_flagged, packed, 0))

        @pl.loop(0, out.shape[1] // size)
        def _for_each_block(block: Array) -> None:
            ranks = block * size + lax.broadcasted_iota(jnp.int32, (1, size), 1)
            is_own = lax.broadcasted_iota(jnp.int32, (SUBLANES, size), 0) == row
            span = aligned_span(block, size)
            out[:, span] = jnp.where(is_own, index.positions(ranks), out[:, span])

    def _find_threshold(self) -> tuple[Array, Array]:
        """Raises it a bit at a time while it keeps k scores, until no row keeps more than k.

        The second result says whether the bits ran out first.
        """
        # Positions do not matter yet, so a few rows can fill all sublanes.
        source = self.scratch.bits if self.scratch.folded is None else self.scratch.folded

        def has_excess(kept: Array) -> Array:
            return kept.max() > self.k

        def try_bit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            bit, threshold, kept = state
            trial = threshold + (1 << bit)  # Bit 31 wraps, from the negative half to the other.
            count = self._count(source, lambda bits, _: bits >= trial)
            holds = count >= self.k
            return bit - 1, jnp.where(holds, trial, threshold), jnp.where(holds, count, kept)

        lowest = jnp.full((SUBLANES, 1), _HIDDEN + 1, jnp.int32)
        _, threshold, kept = lax.while_loop(
            lambda state: (state[0] >= 0) & has_excess(state[2]),
            try_bit,
            (jnp.int32(31), lowest, self.lengths.astype(F32)),
        )
        return threshold, has_excess(kept)

    def _count(self, source: Ref, keeps: Callable[[Array, Array], Array]) -> Array:
        """One pass. `keeps` takes a group's bits and columns."""

        def add_step(step: Array, counts: Array) -> Array:
            for group in self._groups(source, step):
                counts += jnp.where(keeps(*group), 1.0, 0.0)
            return counts

        counts = lax.fori_loop(0, self.steps, add_step, jnp.zeros((SUBLANES, GROUP), F32))
        counts = sum(jnp.split(counts, GROUP // LANES, axis=1), jnp.zeros((SUBLANES, LANES), F32))
        for level in range(1, self._folds_of(source).bit_length()):
            counts += pltpu.roll(counts, SUBLANES >> level, 0)
        return counts.sum(axis=1, keepdims=True)

    def _groups(self, source: Ref, step: Array) -> list[tuple[Array, Array]]:
        """The bits and the columns of each group of a step."""
        size = self.tiling.block_columns // self._folds_of(source)
        bits = source[:, aligned_span(step, size)]
        return [
            (bits[:, at : at + GROUP], _columns(step * size + at, GROUP))
            for at in range(0, size, GROUP)
        ]

    def _folds_of(self, source: Ref) -> int:
        return self.scratch.bits.shape[1] // source.shape[1]


def _fold(bits: Array, folds: int) -> Array:
    """Cuts the first `SUBLANES // folds` rows into `folds` parts, and stacks those."""
    folded, *parts = jnp.split(bits, folds, axis=1)
    sublane, rows = lax.broadcasted_iota(jnp.int32, folded.shape, 0), SUBLANES // folds
    for first, part in zip(range(rows, SUBLANES, rows), parts, strict=True):
        folded = jnp.where(sublane >= first, pltpu.roll(part, first, 0), folded)
    return folded


def _columns(first: Array, count: int) -> Array:
    return first + lax.broadcasted_iota(jnp.int32, (SUBLANES, count), 1)
