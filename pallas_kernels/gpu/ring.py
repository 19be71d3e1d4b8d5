"""Rings of shared memory, which TMA fills a few steps ahead of their use."""

import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.memory import barrier, prefetch, repeated

T = TypeVar("T")
Slot = TypeVar("Slot", covariant=True)  # a record of refs: one step's buffers, or what fills them


class Operands(NamedTuple):
    """The slot of a projection's main loop."""

    values: Ref
    weights: Ref
    weight_scales: Ref | None  # [blocks of inputs, channels]
    input_scales: Ref | None  # [blocks of inputs, tokens]


class Feed(NamedTuple, Generic[Slot]):
    """What each task of a kernel takes from global memory, a step at a time."""

    steps: int
    stages: int  # steps that shared memory holds at once
    slot: Slot  # the allocations for one step

    def buffers(self) -> Slot:
        return jax.tree.map(lambda buffer: repeated(buffer, self.stages), self.slot)

    def filled_barriers(self) -> Ref:
        return repeated(barrier(len(jax.tree.leaves(self.slot))), self.stages)

    def emptied_barriers(self, consumers: int) -> Ref:
        return repeated(barrier(consumers), self.stages)


@dataclasses.dataclass(frozen=True)
class Ring(Generic[Slot]):
    """One task's pass through a feed. Each step must be waited for once, and then released.

    With `emptied`, a producer warpgroup fills the ring, and `release` tells it. Without, the block
    is one warpgroup, and `release` itself starts the next copy.
    """

    feed: Feed[Slot]
    # For a step, it gives a ref to global memory for each buffer of the slot.
    sources: Callable[[Array | int], Slot]
    buffers: Slot
    filled: Ref
    emptied: Ref | None = None
    first: Array | int = 0  # the steps that earlier tasks took through these buffers

    def wait(self, step: Array | int) -> Slot:
        """Returns the step's slot, once it has arrived."""
        return self._wait(self._stage(step))

    def release(self, step: Array | int) -> None:
        """Every wgmma on the slot must have been waited for, and every load from it fenced."""
        self._release(step, self._stage(step))

    def fold(self, consume: Callable[[Slot, T], T], carry: T, *, is_late: bool = False) -> T:
        """Waits for each step, calls `consume(slot, carry)`, and releases it.

        If it `is_late`, a slot is released after the next step, and the last by the caller.
        """

        def advance(step: Array, state: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
            previous, stage, carry = state
            carry = consume(self._wait(stage), carry)
            if is_late:

                @pl.when(step > 0)
                def _release_previous() -> None:
                    self._release(step - 1, previous)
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
            def _for_each_step(step: Array) -> None:
                for source in jax.tree.leaves(self.sources(step)):
                    prefetch(source)

    def _wait(self, stage: Array) -> Slot:
        plgpu.barrier_wait(self.filled.at[stage])
        return self._slot(stage)

    def _release(self, step: Array | int, stage: Array) -> None:
        if self.emptied is not None:
            plgpu.barrier_arrive(self.emptied.at[stage])
        elif self.feed.steps > self.feed.stages:
            refill = step + self.feed.stages
            # Pallas makes all warps meet before a TMA is issued, so all are done with the slot.
            run_if(refill < self.feed.steps, self._copy, refill, stage)

    def _fill(self, step: Array) -> None:
        stage = self._stage(step)
        if self.emptied is not None:
            was_used = self.first + step >= self.feed.stages
            run_if(was_used, plgpu.barrier_wait, self.emptied.at[stage])
        self._copy(step, stage)

    def _copy(self, step: Array | int, stage: Array) -> None:
        def copy(source: Ref, target: Ref) -> None:
            # A source may have fewer rows. Whatever the rest hold must reach only dropped rows.
            rows = target.at[pl.ds(0, source.shape[0])]
            plgpu.copy_gmem_to_smem(source, rows, self.filled.at[stage])

        jax.tree.map(copy, self.sources(step), self._slot(stage))

    def _stage(self, step: Array | int) -> Array:
        return lax.rem(self.first + step, self.feed.stages)

    def _slot(self, stage: Array) -> Slot:
        return jax.tree.map(lambda buffer: buffer.at[stage], self.buffers)


def await_last_releases(feed: Feed[object], emptied: Ref, had_tasks: Array) -> None:
    """A producer ends with this, so that no arrival is left pending on its barriers."""

    @pl.when(had_tasks)
    def _await_each_stage() -> None:
        pl.loop(0, feed.stages)(lambda stage: plgpu.barrier_wait(emptied.at[stage]))
