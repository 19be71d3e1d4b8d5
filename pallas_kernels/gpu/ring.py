"""Rings of shared memory, which TMA fills a few steps ahead of their use."""

# Mosaic GPU annotates refs with private classes, which our `Ref` is not one of.
# mypy: disable-error-code="arg-type"

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.types import Allocation, PyTree, Ref
from pallas_kernels.gpu.memory import prefetch, repeated

T = TypeVar("T")


class Feed(NamedTuple):
    """What each task of a kernel takes from global memory, a step at a time."""

    steps: int
    stages: int  # steps that shared memory holds at once
    slot: PyTree  # the allocations for one step

    def buffers(self) -> PyTree:
        return jax.tree.map(lambda buffer: repeated(buffer, self.stages), self.slot)

    def filled_barriers(self) -> Allocation:
        copies = len(jax.tree.leaves(self.slot))
        return plgpu.Barrier(num_arrivals=copies, num_barriers=self.stages)

    def emptied_barriers(self, consumers: int) -> Allocation:
        return plgpu.Barrier(num_arrivals=consumers, num_barriers=self.stages)


@dataclasses.dataclass(frozen=True)
class Ring:
    """One task's pass through a feed. Each step must be waited for once, and then released.

    With `emptied`, a producer warpgroup fills the ring, and `release` tells it. Without, the block
    is one warpgroup, and `release` itself starts the next copy.
    """

    feed: Feed
    # For a step, it gives a ref to global memory for each buffer of the slot.
    sources: Callable[[Array], PyTree]
    buffers: PyTree
    filled: Ref
    emptied: Ref | None = None
    first: Array | int = 0  # the steps that earlier tasks took through these buffers

    def wait(self, step: Array | int) -> PyTree:
        """Returns the step's slot, once it has arrived."""
        return self._wait(self._stage(step))

    def release(self, step: Array | int) -> None:
        """Every wgmma on the slot must have been waited for, and every load from it fenced."""
        self._release(step, self._stage(step))

    def fold(self, consume: Callable[[PyTree, T], T], carry: T, *, is_late: bool = False) -> T:
        """Waits for each step, calls `consume(slot, carry)`, and releases it.

        If it `is_late`, a slot is released after the next step, and the last by the caller.
        """

        def advance(step: Array, state: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
            previous, stage, carry = state
            carry = consume(self._wait(stage), carry)
            if is_late:
                pl.when(step > 0)(lambda: self._release(step - 1, previous))
            else:
                self._release(step, stage)
            # Counting costs a main loop fewer instructions than a remainder does.
            return stage, jnp.where(stage == self.feed.stages - 1, 0, stage + 1), carry

        first = self._stage(0)
        return lax.fori_loop(0, self.feed.steps, advance, (first, first, carry))[2]

    def fill_first(self) -> None:
        """Starts the steps for which there is room before this task releases any."""
        pl.loop(0, self.feed.stages)(self._fill)

    def fill_rest(self) -> None:
        """For a producer, which waits for each slot to be released."""
        if self.feed.steps > self.feed.stages:
            pl.loop(self.feed.stages, self.feed.steps)(self._fill)

    def prefetch_rest(self) -> None:
        """Brings into L2 the steps for which there is no room yet."""
        if self.feed.steps > self.feed.stages:

            @pl.loop(self.feed.stages, self.feed.steps)
            def _(step: Array) -> None:
                for source in jax.tree.leaves(self.sources(step)):
                    prefetch(source)

    def _wait(self, stage: Array) -> PyTree:
        plgpu.barrier_wait(self.filled.at[stage])
        return self._slot(stage)

    def _release(self, step: Array | int, stage: Array) -> None:
        if self.emptied is not None:
            plgpu.barrier_arrive(self.emptied.at[stage])
        elif self.feed.steps > self.feed.stages:
            refill = step + self.feed.stages
            # Pallas makes all warps meet before a TMA is issued, so all are done with the slot.
            pl.when(refill < self.feed.steps)(lambda: self._copy(refill, stage))

    def _fill(self, step: Array) -> None:
        stage, emptied = self._stage(step), self.emptied
        if emptied is not None:
            was_used = self.first + step >= self.feed.stages
            pl.when(was_used)(lambda: plgpu.barrier_wait(emptied.at[stage]))
        self._copy(step, stage)

    def _copy(self, step: Array | int, stage: Array) -> None:
        def copy(source: Ref, target: Ref) -> None:
            # A source may have fewer rows. Whatever the rest hold must reach only dropped rows.
            rows = target.at[pl.ds(0, source.shape[0])]
            plgpu.copy_gmem_to_smem(source, rows, self.filled.at[stage])

        jax.tree.map(copy, self.sources(step), self._slot(stage))

    def _stage(self, step: Array | int) -> Array:
        return lax.rem(self.first + step, self.feed.stages)

    def _slot(self, stage: Array) -> PyTree:
        return jax.tree.map(lambda buffer: buffer.at[stage], self.buffers)


def await_last_releases(feed: Feed, emptied: Ref, had_tasks: Array) -> None:
    """A producer ends with this, so that no arrival is left pending on its barriers."""
    pl.when(had_tasks)(
        lambda: pl.loop(0, feed.stages)(lambda stage: plgpu.barrier_wait(emptied.at[stage]))
    )
