"""The wide form: 64 rows, whose sums over the whole latent need the registers of two warpgroups.

The leader makes the scores and the softmax's weights, once for both. It multiplies the weights with
the first half of the latents straight from its registers. The follower gets a copy of them, and
takes the second half from the same block of keys.

They take turns at one buffer. The leader writes it and arrives at `offered`. The follower reads it
and arrives at `taken`, as its warpgroup also does first of all, to say that it has left q's bytes.
"""

import dataclasses

from jax import Array

from pallas_kernels.common import softmax
from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import INTERPRETS_REGISTER_OPERANDS, plgpu
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.gpu import mma
from pallas_kernels.gpu.limits import WGMMA_ROWS
from pallas_kernels.gpu.memory import BY_ROW, TILE, full, load, store
from pallas_kernels.gpu.roles import Role, start_softmax
from pallas_kernels.paged_attention.gpu_keys import wait_for_keys
from pallas_kernels.paged_attention.gpu_task import STRIP, Task


def _leader_channels(task: Task) -> int:
    return round_up(task.q[0].shape[2] // 2, STRIP)


@dataclasses.dataclass(frozen=True)
class Leader(Role[SoftmaxState]):
    task: Task

    def begin(self) -> SoftmaxState:
        plgpu.barrier_wait(self.task.scratch.taken)
        self.task.fetch_q()
        return start_softmax(_leader_channels(self.task))

    def step(self, step: Array, state: SoftmaxState, masked: bool) -> SoftmaxState:
        task, scratch = self.task, self.task.scratch
        keys = wait_for_keys(scratch.ring, task.segment, step, masked)
        block = softmax.weigh(state.row_max, task.scores(keys, step, masked), task.spread_rows)
        weights = block.weights.astype(scratch.weights.dtype)

        run_if(step > 0, plgpu.barrier_wait, scratch.taken)
        store(scratch.factors, block.rescale)
        store(scratch.weights, weights)
        plgpu.commit_smem()
        plgpu.barrier_arrive(scratch.offered)

        def add_values(acc: Array, _: Array) -> Array:
            in_registers = INTERPRETS_REGISTER_OPERANDS or not task.interpret
            left = weights if in_registers else scratch.weights
            return mma.multiply_onto(acc, left, keys[0].at[:, : acc.shape[1]], task.interpret)

        state = softmax.update(state, block, add_values, task.spread_rows)
        scratch.ring.release(step)
        return state

    def end(self, state: SoftmaxState) -> None:
        task, scratch = self.task, self.task.scratch
        factors = softmax.mean_factor(state.row_sum, task.scales.out)
        run_if(task.segment.steps > 0, plgpu.barrier_wait, scratch.taken)
        store(scratch.factors, factors)
        plgpu.commit_smem()
        plgpu.barrier_arrive(scratch.offered)
        task.store_out(state.acc * task.spread_rows(factors, state.acc.shape), 0)
        task.store_lse(softmax.log_sum_exp(state))


@dataclasses.dataclass(frozen=True)
class Follower(Role[Array]):
    """It needs no barrier of the ring: the leader has the keys before it offers their weights."""

    task: Task

    def begin(self) -> Array:
        channels = self.task.q[0].shape[2] - _leader_channels(self.task)
        return full((WGMMA_ROWS, channels), 0, TILE)

    def step(self, step: Array, state: Array, masked: bool) -> Array:
        task, scratch = self.task, self.task.scratch
        values = scratch.ring.slot(step)[0].at[:, _leader_channels(task) :]
        acc = mma.multiply_onto(self._rescaled(state), scratch.weights, values, task.interpret)
        plgpu.barrier_arrive(scratch.taken)
        return acc

    def end(self, state: Array) -> None:
        self.task.store_out(self._rescaled(state), _leader_channels(self.task))

    def _rescaled(self, acc: Array) -> Array:
        plgpu.barrier_wait(self.task.scratch.offered)
        return acc * self.task.spread_rows(load(self.task.scratch.factors, BY_ROW), acc.shape)


@dataclasses.dataclass(frozen=True)
class LeaveQ(Role[None]):
    """Listed last, it begins first. So the leader fetches q while a loader waits for its keys."""

    task: Task

    def begin(self) -> None:
        plgpu.barrier_arrive(self.task.scratch.taken)
