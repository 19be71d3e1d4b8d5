"""Warpgroups that take the same steps together, each doing its own part of every step."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.softmax import LOWEST_SCORE, SoftmaxState
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu import launch
from pallas_kernels.gpu.limits import WGMMA_ROWS
from pallas_kernels.gpu.memory import BY_ROW, TILE, barrier, full, repeated

T = TypeVar("T")
State = TypeVar("State")


class Role(abc.ABC, Generic[State]):
    """One part of a task. Roles hand data to each other through shared memory and barriers.

    In `step` and `end`, a role may wait for what the roles listed before it do there, and in
    `begin` for those listed after it. So one warpgroup can take any number of them in turn.

    Within a warpgroup, roles rely on the barrier that Mosaic puts ahead of each store and TMA load:
    it keeps one warp from refilling a buffer that another warp's wgmma still reads.
    """

    @abc.abstractmethod
    def begin(self) -> State:
        """Returns the state that the role keeps in its registers."""

    def step(self, step: Array, state: State, masked: bool) -> State:
        return state

    def end(self, state: State) -> None:
        """Most roles have nothing to store."""


Team = Sequence[Role[Any]]  # the roles of one warpgroup, each with a state of its own type


class Stages(NamedTuple):
    """A ring of buffers that one role fills, and others empty. Every task starts at its first.

    The one that fills it waits for each step's release, so a task leaves no arrival pending.
    """

    buffers: list[Ref]
    filled: Ref
    emptied: Ref

    @property
    def depth(self) -> int:
        return self.buffers[0].shape[0]

    def slot(self, step: Array) -> list[Ref]:
        return [buffer.at[self._stage(step)] for buffer in self.buffers]

    def copy(self, step: Array, sources: Sequence[Ref], targets: Sequence[Ref]) -> None:
        """`targets` are the step's slot, or parts of it."""
        for source, target in zip(sources, targets, strict=True):
            plgpu.copy_gmem_to_smem(source, target, self.filled.at[self._stage(step)])

    def publish(self, step: Array) -> None:
        """In place of one copy, after stores to the slot."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[self._stage(step)])

    def wait(self, step: Array) -> list[Ref]:
        plgpu.barrier_wait(self.filled.at[self._stage(step)])
        return self.slot(step)

    def release(self, step: Array) -> None:
        """Every wgmma on the slot must have been waited for."""
        plgpu.barrier_arrive(self.emptied.at[self._stage(step)])

    def await_release(self, step: Array) -> None:
        plgpu.barrier_wait(self.emptied.at[self._stage(step)])

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, self.depth)


def stages(slot: Sequence[Ref], count: int, *, copies: int, consumers: int) -> Stages:
    """Allocates them. A step's slot is filled by that many `copies`."""
    filled, emptied = (repeated(barrier(arrivals), count) for arrivals in (copies, consumers))
    return Stages([repeated(buffer, count) for buffer in slot], filled, emptied)


def start_softmax(channels: int) -> SoftmaxState:
    """The state of a role that has a wgmma's 64 rows."""
    row_max, row_sum = (full((WGMMA_ROWS,), start, BY_ROW) for start in (LOWEST_SCORE, 0))
    return SoftmaxState(row_max, row_sum, acc=full((WGMMA_ROWS, channels), 0, TILE))


def count_warpgroups(wanted: int, interpret: bool) -> int:
    """The interpreter takes all roles in one thread, unless it is sure to have more."""
    return 1 if interpret and launch.REPLAY_THREADS else wanted


def in_teams(team: Array | int, action: Callable[[int | None, T], None], allocations: T) -> None:
    """Runs `action(team, shared memory)` for the warpgroup's team, 0 or 1.

    The teams part for good here, so that neither keeps in its registers what the other needs. A
    block's only warpgroup, whose `team` is no array, is in both. Its `action` gets None.
    """
    if isinstance(team, int):
        pl.run_scoped(functools.partial(action, None), allocations)
        return

    def run(shared: T) -> None:
        first, second = (functools.partial(action, own, shared) for own in (0, 1))
        lax.cond(team == 0, first, second)

    pl.run_scoped(run, allocations, collective_axes=launch.WARPGROUP_AXIS)


def run_roles(teams: Sequence[Team], team: int | None, unmasked: Array, steps: Array) -> None:
    """Takes the roles of one team, or of all. Steps past the first `unmasked` loop apart."""
    roles = [role for own in teams for role in own] if team is None else teams[team]

    def advance(masked: bool, step: Array, states: list[object]) -> list[object]:
        return [role.step(step, s, masked) for role, s in zip(roles, states, strict=True)]

    states = [role.begin() for role in reversed(roles)][::-1]
    states = lax.fori_loop(0, unmasked, functools.partial(advance, False), states)
    states = lax.fori_loop(unmasked, steps, functools.partial(advance, True), states)
    for role, state in zip(roles, states, strict=True):
        role.end(state)
