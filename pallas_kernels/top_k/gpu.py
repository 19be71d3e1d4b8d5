"""Top-k on Hopper, by radix selection. A block has one row, and reads its real length five times.

Three passes each count the scores into a histogram of their next bits, which narrows the k-th
score down to one value. Each warp has a quarter of the row. The fourth pass counts what each will
keep, so that in the fifth it can write its positions in order without waiting for the others.

Rows that are too few to fill the SMs are split. Each share leaves its own k best as candidates, and
a second launch selects among those.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu.indexed import WARP, Indexed, by_thread
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import full, iota, load, store
from pallas_kernels.top_k.gpu_tiling import GpuTiling
from pallas_kernels.top_k.operands import (
    ABOVE_INFINITY,
    Located,
    LocateOperands,
    TopKOperands,
    ordered_bits,
)

State = TypeVar("State")

_DIGIT_BITS = 11, 11, 10
_BINS = 2 ** max(_DIGIT_BITS)
_MOST_LOCATED = 16  # keys that a thread looks up at a time
_UNSEEN = -(2**31)  # It lies below the ordered bits of every score.


class _Cut(NamedTuple):
    """A row keeps the scores above `bits`, and the first `ties` that equal it."""

    bits: Array
    ties: Array


def top_k(operands: TopKOperands, tiling: GpuTiling, device: Device) -> Array:
    return _select(operands, tiling, device).positions


def locate(operands: LocateOperands, tiling: GpuTiling, device: Device) -> Located:
    """A NaN ranks highest here. So if a row has one, it has one among those that it keeps."""
    return _select(operands, tiling, device)


def _select(operands: TopKOperands, tiling: GpuTiling, device: Device) -> Located:
    """Only `LocateOperands` get more than the positions."""
    candidates = None
    if tiling.splits > 1:
        candidates = _launch(operands, None, tiling.splits, tiling, device).positions
    return _launch(operands, candidates, 1, tiling, device)


def _launch(
    operands: TopKOperands, candidates: Array | None, splits: int, tiling: GpuTiling, device: Device
) -> Located:
    """Selects from each of a row's `splits`, or from the `candidates` that those left."""
    rows, k = len(operands.scores), operands.k
    locates = isinstance(operands, LocateOperands)
    order = functools.partial(ordered_bits, nan=ABOVE_INFINITY) if locates else ordered_bits

    def kernel(
        block: Block, refs: TopKOperands[Ref], listed: Ref | None, results: Located[Ref]
    ) -> None:
        (index, split), out = block.at, results.positions
        length, start = refs.lengths[index], jnp.int32(0)
        # A share has at least k scores, so only the last can leave fewer candidates than that.
        share = jnp.maximum(lax.div(length + tiling.splits - 1, tiling.splits), k)
        if listed is not None:
            length = lax.div(length, share) * k + jnp.minimum(lax.rem(length, share), k)
            listed = listed.at[index]
        elif splits > 1:
            start = jnp.minimum(split * share, length)
            length = jnp.minimum(length - start, share)
        indexed = Indexed(by_thread(tiling.per_thread * THREADS), block.interpret)
        row = _Row(refs.scores.at[index], listed, start, length, tiling.per_thread, indexed, order)
        kept, bins = jnp.minimum(length, k), plgpu.SMEM((_BINS + THREADS,), jnp.int32)

        @pl.when(kept > 0)
        def _select() -> None:
            cut = pl.run_scoped(functools.partial(row.find_cut, kept), bins)
            row.write(cut, out.at[index, split])

        row.pad(kept, out.at[index, split])
        if isinstance(refs, LocateOperands) and splits == 1:
            plgpu.commit_smem()  # After its barrier, each thread sees the others' positions.
            _locate(refs, index, results, block.interpret)

    step = "_split" if splits > 1 else "" if candidates is None else "_join"
    slots, is_faulty = placeholder((rows, k), jnp.int32), placeholder((rows,), jnp.int32)
    shapes = Located(placeholder((rows, splits, k), jnp.int32), slots, is_faulty)
    if not locates or splits > 1:
        shapes = Located._make([shapes.positions, None, None])
    (results,), _ = launch(
        kernel,
        name=f"mla_top_k{step}_n{tiling.per_thread}",
        interpret=device.interpret,
        grid=(rows, splits),
        inputs=(operands, candidates),
        outputs=[shapes],
        starts_early=True,
    )
    return results._replace(positions=results.positions.reshape(rows, splits * k))


def _locate(refs: LocateOperands[Ref], row: Array, out: Located[Ref], interpret: bool) -> None:
    k, table = refs.k, refs.pages.page_table.at[refs.pages.sequences[row]]
    tile = min(pl.cdiv(k, THREADS), _MOST_LOCATED) * THREADS
    indexed = Indexed(by_thread(tile), interpret)

    def locate_tile(step: Array, nans: Array) -> Array:
        columns = step * tile + iota((tile,), 0, indexed.layout)
        positions = indexed.take(out.positions.at[row, 0], [jnp.minimum(columns, k - 1)])
        slots = refs.pages.slots(positions, lambda at: indexed.take(table, [at]))
        scores = indexed.take(refs.scores.at[row], [jnp.maximum(positions, 0)])
        indexed.put(out.slots.at[row], columns, slots, columns < k)
        return jnp.where(ordered_bits(scores, ABOVE_INFINITY) == ABOVE_INFINITY, 1, nans)

    none = full((tile,), 0, indexed.layout, jnp.int32)
    nans = lax.fori_loop(0, pl.cdiv(k, tile), locate_tile, none)
    out.is_faulty[row] = jnp.where(refs.lengths[row] > k, nans.max(), 0)


@dataclasses.dataclass(frozen=True)
class _Row:
    """`length` scores: those from `start` on, or those at the positions that are `listed`."""

    scores: Ref
    listed: Ref | None
    start: Array
    length: Array
    per_thread: int
    indexed: Indexed
    order: Callable[[Array], Array]  # from scores to their ordered bits

    def find_cut(self, kept: Array, bins: Ref) -> _Cut:
        cut, shift = _Cut(jnp.int32(_UNSEEN), kept), 32
        for width in _DIGIT_BITS:
            shift -= width
            cut = self._narrow(cut, shift, width, bins)
        return cut

    def write(self, cut: _Cut, out: Ref) -> None:
        def rank(bits: Array, counts: list[Array]) -> list[tuple[Array, Array]]:
            flags = bits > cut.bits, bits == cut.bits
            return list(map(self.indexed.rank_in_warp, flags, counts))

        def count(_: Array, bits: Array, counts: list[Array]) -> list[Array]:
            return [total for _, total in rank(bits, counts)]

        def place(positions: Array, bits: Array, counts: list[Array]) -> list[Array]:
            (above, all_above), (ties, all_ties) = rank(bits, counts)
            is_kept = (bits > cut.bits) | ((bits == cut.bits) & (ties < cut.ties))
            self.indexed.put(out, above + jnp.minimum(ties, cut.ties), positions, is_kept)
            return [all_above, all_ties]

        totals = self._fold(count, [full((THREADS,), 0, by_thread(THREADS), jnp.int32)] * 2)
        self._fold(place, list(map(_sum_of_warps_ahead, totals)))

    def pad(self, kept: Array, out: Ref) -> None:
        layout, tile = self.indexed.layout, self.per_thread * THREADS

        @pl.loop(lax.div(kept, tile), pl.cdiv(out.shape[0], tile))
        def _for_each_tile(step: Array) -> None:
            columns = step * tile + iota((tile,), 0, layout)
            none = full((tile,), -1, layout, jnp.int32)
            self.indexed.put(out, columns, none, (columns >= kept) & (columns < out.shape[0]))

    def _narrow(self, cut: _Cut, shift: int, width: int, bins: Ref) -> _Cut:
        """Settles the next `width` bits. Until the last, `ties` are all that share those so far."""

        def count(_: Array, bits: Array, state: None) -> None:
            digits = (bits >> shift) - (cut.bits >> shift)
            # The other scores go to a spare bin, since a condition would cost each a branch.
            is_counted = (digits >> width == 0) & (bits > _UNSEEN)
            self.indexed.count(bins, jnp.where(is_counted, digits, _BINS))

        store(bins, full(bins.shape, 0, by_thread(bins.shape[0]), jnp.int32))
        plgpu.commit_smem()
        self._fold(count, None)
        plgpu.commit_smem()
        counts = load(bins.at[pl.ds(0, _BINS)], by_thread(_BINS))
        plgpu.commit_smem()

        def count_from(digit: Array) -> Array:
            return jnp.where(iota(counts.shape, 0, by_thread(_BINS)) >= digit, counts, 0).sum()

        def try_bit(index: Array, digit: Array) -> Array:
            higher = digit + (2 ** (width - 1) >> index)
            return jnp.where(count_from(higher) >= cut.ties, higher, digit)

        digit = lax.fori_loop(0, width, try_bit, jnp.int32(0))
        return _Cut(cut.bits + (digit << shift), cut.ties - count_from(digit + 1))

    def _fold(self, action: Callable[[Array, Array, State], State], state: State) -> State:
        """`action` takes each tile's positions and ordered bits, while the next one is loaded."""
        tile, run = self.per_thread * THREADS, self.per_thread * WARP
        steps = lax.div(self.length + tile - 1, tile)

        def places(step: Array | int) -> Array:
            element = iota((tile,), 0, self.indexed.layout)
            register, warp = lax.div(element, THREADS), lax.div(lax.rem(element, THREADS), WARP)
            return (warp * steps + step) * run + lax.rem(element, WARP) + register * WARP

        def positions(step: Array | int) -> Array:
            """Places past the end repeat the last."""
            own = jnp.minimum(places(step), self.length - 1)
            if self.listed is None:
                return self.start + own
            return self.indexed.take(self.listed, [own])

        def fetch(step: Array | int) -> Array:
            return self.indexed.take(self.scores, [positions(step)])

        def advance(step: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
            following = fetch(step + 1)
            bits = jnp.where(places(step) < self.length, self.order(carry[0]), _UNSEEN)
            return following, action(positions(step), bits, carry[1])

        return lax.fori_loop(0, steps, advance, (fetch(0), state))[1]


def _sum_of_warps_ahead(totals: Array) -> Array:
    """Each thread holds its warp's total."""
    thread = iota(totals.shape, 0, by_thread(THREADS))
    ahead = full(totals.shape, 0, by_thread(THREADS), jnp.int32)
    for first in range(WARP, THREADS, WARP):
        total = jnp.where(thread == first - 1, totals, 0).sum()
        ahead += jnp.where(thread >= first, total, 0)
    return ahead
