"""Streams weights through VMEM by DMAs of our own.

A grid's pipeline fetches just one step ahead, which leaves HBM idle through any long step. A
stream keeps several blocks queued, and if it has a slot for every block, reads each only once.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


class Cut(NamedTuple):
    """How one layer of a weight is cut into blocks. The last block may be short."""

    shape: tuple[int, ...]
    dtype: Any
    axis: int
    size: int

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.shape[self.axis], self.size)


def stream_scratch(cuts: list[Cut], slots: int) -> tuple[Any, Any]:
    shapes = ((slots, *c.shape[: c.axis], c.size, *c.shape[c.axis + 1 :]) for c in cuts)
    buffers = [pltpu.VMEM(shape, cut.dtype) for shape, cut in zip(shapes, cuts, strict=True)]
    return buffers, pltpu.SemaphoreType.DMA((slots,))


@dataclasses.dataclass(frozen=True)
class WeightStream:
    """Blocks are used in order, `passes` times over. A *turn* counts those uses."""

    cuts: list[Cut]
    sources: list[Any]
    buffers: list[Any]
    semaphores: Any
    passes: int

    def begin(self) -> None:
        pl.loop(0, self._slots)(lambda turn: self._each_copy(turn, "start"))

    def wait(self, turn: Array) -> None:
        pl.when(turn < self._fetches)(lambda: self._each_copy(turn, "wait"))

    def blocks(self, turn: Array) -> list[Any]:
        return [buffer.at[lax.rem(turn, self._slots)] for buffer in self.buffers]

    def release(self, turn: Array) -> None:
        """Refills the turn's slot."""
        if self._fetches > self._slots:
            ahead = turn + self._slots
            pl.when(ahead < self._fetches)(lambda: self._each_copy(ahead, "start"))

    @property
    def _slots(self) -> int:
        return len(self.buffers[0])

    @property
    def _fetches(self) -> int:
        blocks = self.cuts[0].blocks
        return blocks if blocks == self._slots else blocks * self.passes

    def _each_copy(self, turn: Array, action: str) -> None:
        blocks, first = self.cuts[0].blocks, self.cuts[0]
        block, semaphore = lax.rem(turn, blocks), self.semaphores.at[lax.rem(turn, self._slots)]

        def run(is_short: bool) -> None:
            for cut, source, target in zip(self.cuts, self.sources, self.blocks(turn), strict=True):
                size, before = (
                    cut.shape[cut.axis] % cut.size if is_short else cut.size,
                    [slice(None)] * cut.axis,
                )
                if blocks > 1:
                    source = source.at[
                        *before, pl.ds(pl.multiple_of(block * cut.size, cut.size), size)
                    ]
                    target = target.at[*before, pl.ds(0, size)]
                getattr(pltpu.make_async_copy(source, target, semaphore), action)()

        if first.shape[first.axis] % first.size:
            lax.cond(jnp.equal(block, blocks - 1), lambda: run(True), lambda: run(False))
        else:
            run(False)
