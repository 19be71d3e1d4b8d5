"""Takes the indexer's scores from VMEM to HBM, a piece's tokens and a block of keys at a time.

Only blocks that a piece has keys in are written. They leave from two buffers, so that one is
filled while the other drains.

A DMA can take a single row only from an array that is one tile wide. So at both ends the scores are
declared tile by tile, as `[strips of tokens, chunks of keys, a strip's tokens, LANES]`, which is
the order in memory of `[tokens, keys]`.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref, Span, placeholder
from pallas_kernels.tpu.limits import LANES, SUBLANES
from pallas_kernels.tpu.scalars import divide
from pallas_kernels.tpu.vmem import wait_for_all


class ResultScratch(NamedTuple):
    """Each has an entry for each of the two buffers."""

    scores: Ref  # a tile's tokens by a block's keys
    leaving: Ref  # how many of its rows have not been waited for
    semaphores: Ref


def result_scratch(tokens: int, keys: int) -> ResultScratch:
    return ResultScratch(
        pltpu.VMEM((2, tokens // SUBLANES, keys // LANES, SUBLANES, LANES), F32),
        pltpu.SMEM((2,), jnp.int32),
        pltpu.SemaphoreType.DMA((2,)),
    )


def result_tiles(tokens: int, keys: int) -> Array:
    """XLA gives an array of few rows shorter tiles."""
    height = min(pl.next_power_of_2(tokens), SUBLANES)
    return placeholder((pl.cdiv(tokens, height), keys // LANES, height, LANES), F32)


def from_tiles(tiles: Array, tokens: int) -> Array:
    """From `result_tiles` to `[tokens, keys]`."""
    return tiles.swapaxes(1, 2).reshape(-1, tiles.shape[1] * LANES)[:tokens]


@dataclasses.dataclass(frozen=True)
class ResultWriter:
    """Rows count from the start of the tile."""

    out: Ref
    scratch: ResultScratch

    def begin(self) -> None:
        self.scratch.leaving[0] = self.scratch.leaving[1] = 0

    def store(self, buffer: Array, row: Array, product: Array, scores: Array) -> None:
        """`scores` has one row, or is a strip of `SUBLANES` that starts at a multiple of that."""
        (strip, sublane), chunks = divide(row, SUBLANES), scores.shape[1] // LANES
        at = buffer, strip, pl.ds(product * chunks, chunks)
        if len(scores) == 1:
            old = jnp.concatenate(list(self.scratch.scores[at]), axis=1)
            is_own = lax.broadcasted_iota(jnp.int32, old.shape, 0) == sublane
            scores = jnp.where(is_own, scores, old)
        self.scratch.scores[at] = jnp.stack(jnp.split(scores, chunks, axis=1))

    def send(self, buffer: Array, start: Array, stop: Array, block: Array) -> None:
        """A whole tile takes one DMA, and any other piece one for each token."""
        self.scratch.leaving[buffer] = stop - start
        if self._has_whole_tiles:
            is_whole = stop - start == self._tile
            run_if(is_whole, self._send_tile, buffer, block)
            stop = jnp.where(is_whole, start, stop)
        pl.loop(start, stop)(functools.partial(self._send_row, buffer, block))

    def drain(self, buffer: Array | int) -> None:
        rows, scores = self.scratch.leaving[buffer], self.scratch.scores
        semaphore, is_whole = self.scratch.semaphores.at[buffer], rows == self._tile

        @pl.when(is_whole)
        def _wait_once() -> None:
            wait_for_all(scores.at[buffer], semaphore)

        @pl.loop(0, jnp.where(is_whole, 0, rows))
        def _for_each_row(_: Array) -> None:
            wait_for_all(scores.at[buffer, 0, :, pl.ds(0, 1)], semaphore)

    @property
    def _strips(self) -> int:
        return self.scratch.scores.shape[1]

    @property
    def _tile(self) -> int:
        return self._strips * SUBLANES

    @property
    def _has_whole_tiles(self) -> bool:
        return self.out.shape[0] * self.out.shape[2] >= self._tile

    def _chunks(self, block: Array) -> Span:
        count = self.scratch.scores.shape[2]
        return pl.ds(block * count, count)

    def _send_tile(self, buffer: Array, block: Array) -> None:
        strips = pl.ds(pl.program_id(0) * self._strips, self._strips)
        pltpu.make_async_copy(
            self.scratch.scores.at[buffer],
            self.out.at[strips, self._chunks(block)],
            self.scratch.semaphores.at[buffer],
        ).start()

    def _send_row(self, buffer: Array, block: Array, row: Array) -> None:
        strip, sublane = divide(row, SUBLANES)
        first_strip, own = pl.program_id(0) * self._strips, pl.ds(sublane, 1)
        pltpu.make_async_copy(
            self.scratch.scores.at[buffer, strip, :, own],
            self.out.at[first_strip + strip, self._chunks(block), own],
            self.scratch.semaphores.at[buffer],
        ).start()
