"""The indexer's scores on Hopper.

The batch's keys are shared among the blocks as in attention (`gpu_plan.py`), and nothing needs
merging. 64 keys lie along a product's rows and the heads of a few tokens along its columns, so the
sum over heads stays within a warp.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import INTERPRETS_REGISTER_OPERANDS, pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu import memory, mma
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import BY_COLUMN, BY_ROW, TILE, load, operand, spread, store
from pallas_kernels.gpu.roles import Stages, stages
from pallas_kernels.gpu.widening import widen
from pallas_kernels.index_scores.gpu_tiling import GpuTiling
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.paged_attention.gpu_keys import CopyKeys, KeySource, count_runs, key_views
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS, Plan, Segment, plan_for


class _Scratch(NamedTuple):
    q: Ref
    q_arrived: Ref
    ring: Stages
    widened: Ref | None  # for an interpreter that cannot multiply keys from registers


def index_scores(operands: ScoreOperands, tiling: GpuTiling, device: Device) -> Array:
    keys, tokens = operands.keys, len(operands.q)

    def kernel(
        block: Block,
        q: Ref,
        head_weights: Ref,
        views: list[Ref],
        key_scales: Ref | None,
        page_table: Ref,
        plan: Plan[Ref],
        layer: LayerIndex[Ref] | None,
        scores: Ref,
    ) -> None:
        def run_segment(scratch: _Scratch, segment: Segment) -> None:
            source = KeySource(keys, views, page_table, keys.first_page(layer), segment)
            weights = head_weights.at[:, pl.ds(operands.first_weight, q.shape[1])]
            factor = operands.weight_factor
            task = _Task(tiling, block, q, weights, factor, key_scales, source, scratch, scores)
            pl.when(segment.steps > 0)(task.run)

        def run_part(scratch: _Scratch) -> None:
            plan.for_each_segment(block.at[0], functools.partial(run_segment, scratch))

        pl.run_scoped(run_part, _scratch(operands, tiling, device.interpret))

    scales = None if operands.key_scales is None else operands.key_scales.reshape(-1)
    plan = plan_for(operands.plan, operands.mask, tokens, tiling.cut(operands))
    views = key_views(keys)
    (scores,), _ = launch(
        kernel,
        name=f"mla_index_scores_t{tiling.block_q}",
        interpret=device.interpret,
        grid=(tiling.num_parts,),
        inputs=(
            operands.q,
            operands.head_weights,
            views,
            scales,
            keys.page_table,
            plan,
            keys.layer,
        ),
        outputs=[placeholder((tokens, round_up(keys.capacity, BLOCK_KEYS)), F32)],
        params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        starts_early=True,
    )
    return scores


def _scratch(operands: ScoreOperands, tiling: GpuTiling, interpret: bool) -> _Scratch:
    (_, heads, width), dtype = operands.q.shape, operands.q.dtype
    slot = [operand((BLOCK_KEYS, width), operands.keys.arrays[0].array.dtype)]
    is_staged = interpret and not INTERPRETS_REGISTER_OPERANDS
    return _Scratch(
        q=operand((tiling.block_q * heads, width), dtype),
        q_arrived=memory.barrier(tiling.block_q),
        ring=stages(slot, tiling.stages, copies=count_runs(operands.keys), consumers=1),
        widened=operand((BLOCK_KEYS, width), dtype) if is_staged else None,
    )


@dataclasses.dataclass(frozen=True)
class _Task:
    """One segment. The block's only warpgroup refills each stage itself, so none is released."""

    tiling: GpuTiling
    block: Block
    q: Ref
    head_weights: Ref
    weight_factor: float
    key_scales: Ref | None  # [slots of all layers]
    source: KeySource
    scratch: _Scratch
    scores: Ref

    def run(self) -> None:
        segment, heads = self.source.segment, self.q.shape[1]
        # Columns past the group's end get some token's q, and their scores are dropped.
        last = len(self.q) - 1
        tokens = [jnp.minimum(segment.token + i, last) for i in range(self.tiling.block_q)]
        for i, token in enumerate(tokens):
            target = self.scratch.q.at[pl.ds(i * heads, heads)]
            plgpu.copy_gmem_to_smem(self.q.at[token], target, self.scratch.q_arrived)
        CopyKeys(self.source, self.scratch.ring).begin()
        head_weights = [
            load(self.head_weights.at[token], BY_COLUMN) * self.weight_factor for token in tokens
        ]
        plgpu.barrier_wait(self.scratch.q_arrived)
        pl.loop(0, segment.steps)(lambda step: self._step(step, head_weights))

    def _step(self, step: Array, head_weights: list[Array]) -> None:
        segment, heads, scales = self.source.segment, self.q.shape[1], None
        # The page table and the scales are asked for first, so that the product hides their wait.
        refill = CopyKeys(self.source, self.scratch.ring).prepare_refill(step)
        if self.key_scales is not None:
            by_key = Indexed(BY_ROW, self.block.interpret)
            scales = by_key.take(self.key_scales, [self.source.look_up(step, by_key)()])
        q = mma.transposed(mma.anew_at(step, self.scratch.q))
        (products,) = mma.multiply((self._keys(step), q))
        refill()

        keys = pl.ds(pl.multiple_of(segment.position(step), BLOCK_KEYS), BLOCK_KEYS)
        for i, weights in enumerate(head_weights):
            own = jnp.maximum(products[:, i * heads : (i + 1) * heads], 0)
            sums = (own * spread(weights, own.shape, 1)).sum(axis=1)
            if scales is not None:
                sums *= scales
            target = self.scores.at[segment.token + i, keys]
            run_if(i < segment.group.size, store, target, sums)

    def _keys(self, step: Array) -> Ref | Array:
        (stored,), staged = self.scratch.ring.wait(step), self.scratch.widened
        if stored.dtype == self.scratch.q.dtype:
            return stored
        keys = widen(load(stored, TILE), self.scratch.q.dtype)
        self.block.fence_loads()
        if staged is None:
            return keys
        store(staged, keys)
        plgpu.commit_smem()
        return staged
