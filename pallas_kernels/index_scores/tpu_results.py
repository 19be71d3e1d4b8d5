"""Takes the indexer's scores from VMEM to HBM, a piece's tokens and a block of keys at a time.

Only blocks that a piece has keys in are written. They leave from two buffers, so that one is
filled while the other drains.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Dma, Ref, Span
from pallas_kernels.tpu.limits import SUBLANES
from pallas_kernels.tpu.vmem import aligned_span, wait_for_all


class ResultScratch(NamedTuple):
    """Each has an entry for each of the two buffers."""

    scores: Ref  # a tile's tokens by a block's keys
    leaving: Ref  # how many of its rows have not been waited for
    semaphores: Ref


def result_scratch(tokens: int, keys: int) -> ResultScratch:
    return ResultScratch(
        pltpu.VMEM((2, tokens, keys), F32),
        pltpu.SMEM((2,), jnp.int32),
        pltpu.SemaphoreType.DMA((2,)),
    )


@dataclasses.dataclass(frozen=True)
class ResultWriter:
    """Rows count from the start of the tile."""

    out: Ref
    scratch: ResultScratch

    def begin(self) -> None:
        self.scratch.leaving[0] = self.scratch.leaving[1] = 0

    def store(self, buffer: Array, row: Array, keys: Span, scores: Array) -> None:
        """`scores` has one row, or is a strip of `SUBLANES` that starts at a multiple of that."""
        strip = aligned_span(lax.div(row, SUBLANES), SUBLANES)
        if len(scores) == 1:
            old = self.scratch.scores[buffer, strip, keys]
            is_own = lax.broadcasted_iota(jnp.int32, old.shape, 0) == lax.rem(row, SUBLANES)
            scores = jnp.where(is_own, scores, old)
        self.scratch.scores[buffer, strip, keys] = scores

    def send(self, buffer: Array, start: Array, stop: Array, block: Array) -> None:
        """A whole tile takes one DMA, and any other piece one for each token."""
        self.scratch.leaving[buffer] = stop - start
        if self._has_whole_tiles:
            is_whole = stop - start == self._tile
            pl.when(is_whole)(lambda: self._copy_tile(buffer, block).start())
            stop = jnp.where(is_whole, start, stop)
        pl.loop(start, stop)(lambda row: self._copy_row(buffer, row, block).start())

    def drain(self, buffer: Array | int) -> None:
        rows, scores = self.scratch.leaving[buffer], self.scratch.scores
        semaphore, is_whole = self.scratch.semaphores.at[buffer], rows == self._tile
        pl.when(is_whole)(lambda: wait_for_all(scores.at[buffer], semaphore))

        @pl.loop(0, jnp.where(is_whole, 0, rows))
        def _for_each_row(row: Array) -> None:
            wait_for_all(scores.at[buffer, pl.ds(row, 1)], semaphore)

    @property
    def _tile(self) -> int:
        return self.scratch.scores.shape[1]

    @property
    def _has_whole_tiles(self) -> bool:
        return self.out.shape[0] >= self._tile

    def _copy_tile(self, buffer: Array, block: Array) -> Dma:
        tokens = aligned_span(pl.program_id(0), self._tile)
        return self._copy(self.scratch.scores.at[buffer], tokens, buffer, block)

    def _copy_row(self, buffer: Array, row: Array, block: Array) -> Dma:
        token = pl.ds(pl.program_id(0) * self._tile + row, 1)
        return self._copy(self.scratch.scores.at[buffer, pl.ds(row, 1)], token, buffer, block)

    def _copy(self, source: Ref, tokens: Span, buffer: Array, block: Array) -> Dma:
        target = self.out.at[tokens, aligned_span(block, source.shape[1])]
        return pltpu.make_async_copy(source, target, self.scratch.semaphores.at[buffer])
