"""What the producer and each consumer do for one chunk's rows in a tile."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import softmax
from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import INTERPRETS_REGISTER_OPERANDS, pl, plgpu
from pallas_kernels.common.masks import hide_keys
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.types import Ref, Span
from pallas_kernels.expanded_attention.gpu_tiling import GpuTiling
from pallas_kernels.expanded_attention.operands import Chunks, ExpandedOperands, Running
from pallas_kernels.gpu import memory, mma
from pallas_kernels.gpu.limits import WGMMA_ROWS
from pallas_kernels.gpu.memory import BY_ROW, TILE, barrier, iota, load, repeated, store
from pallas_kernels.gpu.roles import Role, Stages, stages, start_softmax
from pallas_kernels.gpu.staging import await_stores


class Own(NamedTuple):
    """One consumer's memory."""

    q: list[Ref]
    q_arrived: Ref
    out: Ref  # a strip
    out_arrived: Ref
    weights: Ref | None  # for an interpreter that cannot multiply them from registers


class Scratch(NamedTuple):
    consumers: Own  # with a leading axis
    # Keys are done with half a step sooner than values, and so have a ring of their own.
    keys: Stages
    values: Stages


def scratch(
    operands: ExpandedOperands, tiling: GpuTiling, consumers: int, interpret: bool
) -> Scratch:
    dtype, v = operands.values.dtype, operands.values.shape[2]
    widths = [q.shape[2] for q in operands.q]

    def tile(width: int) -> Ref:
        return memory.operand((consumers, WGMMA_ROWS, width), dtype)

    def ring(*widths: int) -> Stages:
        buffers = [memory.operand((tiling.block_keys, width), dtype) for width in widths]
        return stages(buffers, tiling.stages, copies=len(buffers), consumers=consumers)

    own = Own(
        q=[tile(width) for width in widths],
        q_arrived=repeated(barrier(len(widths)), consumers),
        out=repeated(memory.strip(WGMMA_ROWS, v, dtype), consumers),
        out_arrived=repeated(barrier(), consumers),
        weights=tile(tiling.block_keys) if interpret and not INTERPRETS_REGISTER_OPERANDS else None,
    )
    return Scratch(own, keys=ring(*widths), values=ring(v))


@dataclasses.dataclass(frozen=True)
class Task:
    """One head of a chunk's rows in a tile. The tile's other rows are computed too, and dropped."""

    refs: ExpandedOperands[Ref]
    tiling: GpuTiling
    chunk: Chunks
    head: Array
    tile_start: Array
    tile_rows: int

    @property
    def keys_start(self) -> Array:
        return jnp.maximum(self.chunk.first_key, 0)

    @property
    def keys_end(self) -> Array:
        """For the last row."""
        return self.chunk.keys_end(
            jnp.minimum(self.chunk.stop, self.tile_start + self.tile_rows) - 1
        )

    def count_steps(self) -> Array:
        """It is not positive if the rows see nothing of this piece."""
        keys = jnp.minimum(self.keys_end, len(self.refs.values)) - self.keys_start
        return lax.div(keys + self.tiling.block_keys - 1, self.tiling.block_keys)

    def count_unmasked(self) -> Array:
        """The steps in which every row sees every key."""
        seen_by_all = self.chunk.keys_end(jnp.maximum(self.chunk.start, self.tile_start))
        blocks = lax.div(seen_by_all - self.keys_start, self.tiling.block_keys)
        return lax.clamp(0, blocks, self.count_steps())

    def position(self, step: Array) -> Array:
        size = self.tiling.block_keys
        return pl.multiple_of(self.keys_start + step * size, size)


@dataclasses.dataclass(frozen=True)
class Producer(Role[None]):
    task: Task
    scratch: Scratch

    def begin(self) -> None:
        @pl.loop(0, jnp.minimum(self.task.count_steps(), self.task.tiling.stages))
        def _fill(step: Array) -> None:
            self._copy_keys(step)
            self._copy_values(step)

    def step(self, step: Array, state: None, masked: bool) -> None:
        refill = step + self.task.tiling.stages
        is_wanted = refill < self.task.count_steps()
        self.scratch.keys.await_release(step)
        run_if(is_wanted, self._copy_keys, refill)
        self.scratch.values.await_release(step)
        run_if(is_wanted, self._copy_values, refill)

    def _copy_keys(self, step: Array) -> None:
        (k_nope, *k_rope), span = self.task.refs.keys, self._span(step)
        sources = [k_nope.at[span, self.task.head], *(shared.at[span] for shared in k_rope)]
        self.scratch.keys.copy(step, sources, self.scratch.keys.slot(step))

    def _copy_values(self, step: Array) -> None:
        source = self.task.refs.values.at[self._span(step), self.task.head]
        self.scratch.values.copy(step, [source], self.scratch.values.slot(step))

    def _span(self, step: Array) -> Span:
        return pl.ds(self.task.position(step), self.task.tiling.block_keys)


@dataclasses.dataclass(frozen=True)
class Consumer(Role[tuple[SoftmaxState, Array]]):
    task: Task
    scratch: Scratch
    running: Running[Ref]
    number: Array | int
    interpret: bool

    def begin(self) -> tuple[SoftmaxState, Array]:
        """The state also has the scale, which would otherwise be loaded in every step."""
        task, own, running = self.task, self._own, self.running
        for q, buffer in zip(task.refs.q, own.q, strict=True):
            plgpu.copy_gmem_to_smem(q.at[self._rows, task.head], buffer, own.q_arrived)

        def resume() -> SoftmaxState:
            mean = load(running.mean.at[self._rows, task.head], TILE)
            return softmax.resume(mean, load(running.log2_sum.at[task.head, self._rows], BY_ROW))

        start = functools.partial(start_softmax, running.out.shape[2])
        state = lax.cond(task.chunk.first_key < 0, resume, start)
        plgpu.barrier_wait(own.q_arrived)
        return state, task.refs.scale[0]

    def step(
        self, step: Array, state: tuple[SoftmaxState, Array], masked: bool
    ) -> tuple[SoftmaxState, Array]:
        (sums, scale), own, task = state, self._own, self.task
        pairs = zip(own.q, self.scratch.keys.wait(step), strict=True)
        scores = mma.multiply_and_add(
            *((mma.anew_at(step, q), mma.transposed(k)) for q, k in pairs)
        )
        self.scratch.keys.release(step)
        scores *= scale
        if masked:
            visible = task.chunk.keys_end(self._first_row + iota(scores.shape, 0))
            scores = hide_keys(scores, iota(scores.shape, 1), visible - task.position(step))

        def add_values(acc: Array, weights: Array) -> Array:
            weights = weights.astype(own.q[0].dtype)
            if own.weights is not None:
                store(own.weights, weights)
                plgpu.commit_smem()
            (values,) = self.scratch.values.wait(step)
            left = weights if own.weights is None else own.weights
            return mma.multiply_onto(acc, left, values, self.interpret)

        block = softmax.weigh(sums.row_max, scores, _spread_rows)
        sums = softmax.update(sums, block, add_values, _spread_rows)
        self.scratch.values.release(step)
        return sums, scale

    def end(self, state: tuple[SoftmaxState, Array]) -> None:
        task, running, (sums, _) = self.task, self.running, state
        mean = softmax.result(sums, 1.0, _spread_rows)

        def suspend() -> None:
            store(running.mean.at[self._rows, task.head], mean)
            store(running.log2_sum.at[task.head, self._rows], softmax.log2_sum(sums))

        finish = functools.partial(self._finish, mean)
        lax.cond(task.keys_end > len(task.refs.values), suspend, finish)

    def _finish(self, mean: Array) -> None:
        width, out = self._own.out.shape[1], mean.astype(self._own.out.dtype)
        for at in range(0, out.shape[1], width):
            target = self.running.out.at[self._rows, self.task.head, pl.ds(at, width)]
            self._store_strip(target, out[:, at : at + width])
            await_stores(only_reads=True)
        await_stores()  # The next chunk may read these rows back.

    def _store_strip(self, target: Ref, values: Array) -> None:
        """Rows of other sequences go back as they came."""
        own, chunk, first = self._own, self.task.chunk, self._first_row

        def with_other_rows() -> Array:
            plgpu.commit_smem()
            plgpu.copy_gmem_to_smem(target, own.out, own.out_arrived)
            plgpu.barrier_wait(own.out_arrived)
            row = first + iota(values.shape, 0)
            return jnp.where((row >= chunk.start) & (row < chunk.stop), values, load(own.out, TILE))

        has_all_rows = (first >= chunk.start) & (first + WGMMA_ROWS <= chunk.stop)
        store(own.out, lax.cond(has_all_rows, lambda: values, with_other_rows))
        memory.send(own.out, target)

    @property
    def _own(self) -> Own:
        return jax.tree.map(lambda ref: ref.at[self.number], self.scratch.consumers)

    @property
    def _first_row(self) -> Array:
        return self.task.tile_start + self.number * WGMMA_ROWS

    @property
    def _rows(self) -> Span:
        return pl.ds(pl.multiple_of(self._first_row, WGMMA_ROWS), WGMMA_ROWS)


def _spread_rows(vector: Array, shape: tuple[int, ...]) -> Array:
    return memory.spread(vector, shape, 0)
