"""Streams weights through VMEM by DMAs of our own.

A grid's pipeline fetches just one step ahead, which leaves HBM idle through any long step. A
stream keeps several blocks queued, and if it has a stage for every block, reads each only once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.types import Dma, Ref


class Cut(NamedTuple):
    """How one layer of a weight is cut into blocks. The last block may be short."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int
    size: int

    @property
    def num_blocks(self) -> int:
        return pl.cdiv(self.shape[self.axis], self.size)

    @property
    def block_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], self.size, *self.shape[self.axis + 1 :])

    @property
    def remainder(self) -> int:
        return self.shape[self.axis] % self.size


class StreamScratch(NamedTuple):
    buffers: list[Ref]  # a ring of blocks for each weight
    semaphores: Ref  # one for each stage of the rings


def stream_scratch(cuts: list[Cut], stages: int) -> StreamScratch:
    buffers = [pltpu.VMEM((stages, *cut.block_shape), cut.dtype) for cut in cuts]
    return StreamScratch(buffers, pltpu.SemaphoreType.DMA((stages,)))


@dataclasses.dataclass(frozen=True)
class WeightStream:
    """Blocks are used in order, `passes` times over. A *turn* counts those uses."""

    cuts: list[Cut]
    sources: list[Ref]
    scratch: StreamScratch
    passes: int

    def begin(self) -> None:
        pl.loop(0, self._stages)(self._start)

    def wait(self, turn: Array) -> None:
        run_if(turn < self._fetches, self._await, turn)

    def blocks(self, turn: Array) -> list[Ref]:
        return [buffer.at[lax.rem(turn, self._stages)] for buffer in self.scratch.buffers]

    def release(self, turn: Array) -> None:
        """Refills the turn's stage."""
        if self._fetches > self._stages:
            ahead = turn + self._stages
            run_if(ahead < self._fetches, self._start, ahead)

    @property
    def _stages(self) -> int:
        return len(self.scratch.buffers[0])

    @property
    def _fetches(self) -> int:
        blocks = self.cuts[0].num_blocks
        return blocks if blocks == self._stages else blocks * self.passes

    def _start(self, turn: Array) -> None:
        self._for_each_copy(turn, lambda dma: dma.start())

    def _await(self, turn: Array) -> None:
        self._for_each_copy(turn, lambda dma: dma.wait())

    def _for_each_copy(self, turn: Array, action: Callable[[Dma], None]) -> None:
        blocks = self.cuts[0].num_blocks
        block = lax.rem(turn, blocks)
        semaphore = self.scratch.semaphores.at[lax.rem(turn, self._stages)]

        def copy_block(is_short: bool) -> None:
            for cut, source, target in zip(self.cuts, self.sources, self.blocks(turn), strict=True):
                if blocks > 1:
                    size = cut.remainder if is_short else cut.size
                    before = [slice(None)] * cut.axis
                    start = pl.multiple_of(block * cut.size, cut.size)
                    source = source.at[*before, pl.ds(start, size)]
                    target = target.at[*before, pl.ds(0, size)]
                action(pltpu.make_async_copy(source, target, semaphore))

        if self.cuts[0].remainder:
            short, whole = (functools.partial(copy_block, is_short) for is_short in (True, False))
            lax.cond(jnp.equal(block, blocks - 1), short, whole)
        else:
            copy_block(is_short=False)
