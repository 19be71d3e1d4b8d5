"""The narrow form: up to 32 rows, for a decode with few heads.

A wgmma always has 64 rows, but may have as few as 8 columns. So every product is transposed: the
keys, and then the latent's channels, lie along its rows. No work is padding, and one warpgroup has
registers for all of the sums.
"""

import dataclasses

from jax import Array

from pallas_kernels.common import softmax
from pallas_kernels.common.compat import plgpu
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.gpu import mma
from pallas_kernels.gpu.memory import BY_COLUMN, TILE, full
from pallas_kernels.gpu.roles import Role
from pallas_kernels.paged_attention.gpu_keys import wait_for_keys
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS
from pallas_kernels.paged_attention.gpu_task import Task


@dataclasses.dataclass(frozen=True)
class Narrow(Role[SoftmaxState]):
    """A sum over keys would cross the warps. So `row_sum` stays a tile until the end."""

    task: Task

    def begin(self) -> SoftmaxState:
        self.task.fetch_q()
        rows, latent = self.task.tiling.rows, self.task.q[0].shape[2]
        return SoftmaxState(
            row_max=full((rows,), softmax.LOWEST_SCORE, BY_COLUMN),
            row_sum=full((BLOCK_KEYS, rows), 0, TILE),
            acc=full((latent, rows), 0, TILE),
        )

    def step(self, step: Array, state: SoftmaxState, masked: bool) -> SoftmaxState:
        task, staged = self.task, self.task.scratch.weights
        keys = wait_for_keys(task.scratch.ring, task.segment, step, masked)
        scores = task.scores(keys, step, masked)
        row_max, weights, rescale = softmax.weigh(state.row_max, scores, task.spread_rows, 0)
        task.store_tile(staged, weights.astype(staged.dtype))
        plgpu.commit_smem()
        acc = state.acc * task.spread_rows(rescale, state.acc.shape)
        latents, weights_by_key = mma.transposed(keys[0]), mma.transposed(staged)
        acc = mma.multiply_onto(acc, latents, weights_by_key, task.interpret)
        task.scratch.ring.release(step)
        row_sum = state.row_sum * task.spread_rows(rescale, weights.shape) + weights
        return SoftmaxState(row_max, row_sum, acc)

    def end(self, state: SoftmaxState) -> None:
        task, state = self.task, state._replace(row_sum=state.row_sum.sum(axis=0))
        task.store_out(softmax.result(state, task.scales.out, task.spread_rows), 0)
        task.store_lse(softmax.log_sum_exp(state))
