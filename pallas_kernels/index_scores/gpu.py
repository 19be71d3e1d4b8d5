"""The indexer's scores on Hopper.

The batch's keys are shared among the blocks as in attention (`gpu_plan.py`), and nothing needs
merging. 64 keys lie along a product's rows and the heads of a few tokens along its columns, so the
sum over heads stays within a warp.
"""

# Mosaic GPU annotates refs with private classes, which our `Ref` is not one of.
# mypy: disable-error-code="arg-type"

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import INTERPRETS_REGISTER_OPERANDS, pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import PyTree, Ref, placeholder
from pallas_kernels.gpu import mma
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import BY_COLUMN, BY_ROW, TILE, load, operand, spread, store
from pallas_kernels.gpu.roles import Stages, stages
from pallas_kernels.gpu.widening import widen
from pallas_kernels.index_scores.gpu_tiling import GpuTiling
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.paged_attention.gpu_keys import KeySource, count_runs, key_views
from pallas_kernels.paged_attention.gpu_plan import Plan, make_plan
from pallas_kernels.paged_attention.gpu_tiling import BLOCK_KEYS


class _Inputs(NamedTuple):
    q: Ref
    head_weights: Ref
    views: list[Ref]
    key_scales: Ref | None  # [slots of all layers]
    page_table: Ref
    plan: Plan
    layer: LayerIndex | None


class _Scratch(NamedTuple):
    q: Ref
    q_arrived: Ref
    ring: Stages
    widened: Ref | None  # for an interpreter that cannot multiply keys from registers


def index_scores(operands: ScoreOperands, tiling: GpuTiling, device: Device) -> Array:
    keys, tokens = operands.keys, len(operands.q)

    def kernel(block: Block, refs: _Inputs, scores: Ref) -> None:
        (part,), plan = block.at, refs.plan

        def run_segment(token: Array, scratch: _Scratch) -> Array:
            segment, first_page = plan.segment(part, token), keys.first_page(refs.layer)
            source = KeySource(keys, refs.views, refs.page_table, first_page, segment)
            pl.when(segment.steps > 0)(_Task(tiling, block, refs, source, scratch, scores).run)
            return token + segment.group.size

        def run_part(scratch: _Scratch) -> None:
            lax.while_loop(
                lambda token: plan.has_segment(part, token),
                lambda token: run_segment(token, scratch),
                plan.first_tokens[part],
            )

        pl.run_scoped(run_part, _scratch(operands, tiling, device.interpret))

    scales = None if operands.key_scales is None else operands.key_scales.reshape(-1)
    plan = make_plan(operands.mask, tokens, tiling.block_q, tiling.num_parts)
    views = key_views(keys)
    return launch(
        kernel,
        name=f"mla_index_scores_t{tiling.block_q}",
        interpret=device.interpret,
        grid=(tiling.num_parts,),
        inputs=_Inputs(
            operands.q, operands.head_weights, [*views], scales, keys.page_table, plan, keys.layer
        ),
        outputs=placeholder((tokens, round_up(keys.capacity, BLOCK_KEYS)), F32),
        params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        starts_early=True,
    )[0]


def _scratch(operands: ScoreOperands, tiling: GpuTiling, interpret: bool) -> PyTree:
    (_, heads, width), dtype = operands.q.shape, operands.q.dtype
    slot = [operand((BLOCK_KEYS, width), operands.keys.arrays[0].array.dtype)]
    is_staged = interpret and not INTERPRETS_REGISTER_OPERANDS
    return _Scratch(
        q=operand((tiling.block_q * heads, width), dtype),
        q_arrived=plgpu.Barrier(num_arrivals=tiling.block_q),
        ring=stages(slot, tiling.stages, copies=count_runs(operands.keys), consumers=1),
        widened=operand((BLOCK_KEYS, width), dtype) if is_staged else None,
    )


@dataclasses.dataclass(frozen=True)
class _Task:
    """One segment. The block's only warpgroup refills each stage itself, so none is released."""

    tiling: GpuTiling
    block: Block
    refs: _Inputs
    source: KeySource
    scratch: _Scratch
    scores: Ref

    def run(self) -> None:
        segment, heads = self.source.segment, self.refs.q.shape[1]
        # Columns past the group's end get some token's q, and their scores are dropped.
        last = len(self.refs.q) - 1
        tokens = [jnp.minimum(segment.token + i, last) for i in range(self.tiling.block_q)]
        for i, token in enumerate(tokens):
            target = self.scratch.q.at[pl.ds(i * heads, heads)]
            plgpu.copy_gmem_to_smem(self.refs.q.at[token], target, self.scratch.q_arrived)
        first_steps = jnp.minimum(segment.steps, self.tiling.stages)
        pl.loop(0, first_steps)(lambda step: self._copy(self.source.runs(step), step))
        head_weights = [load(self.refs.head_weights.at[token], BY_COLUMN) for token in tokens]
        plgpu.barrier_wait(self.scratch.q_arrived)
        pl.loop(0, segment.steps)(lambda step: self._step(step, head_weights))

    def _step(self, step: Array, head_weights: list[Array]) -> None:
        segment, heads, scales = self.source.segment, self.refs.q.shape[1], None
        # The page table and the scales are asked for first, so that the product hides their wait.
        refill = step + self.tiling.stages
        runs = self.source.runs(refill)
        if self.refs.key_scales is not None:
            by_key = Indexed(BY_ROW, self.block.interpret)
            scales = by_key.take(self.refs.key_scales, [self.source.look_up(step, by_key)()])
        q = mma.transposed(mma.anew_at(step, self.scratch.q))
        (products,) = mma.multiply((self._keys(step), q), were_stored=False)
        pl.when(refill < segment.steps)(lambda: self._copy(runs, refill))

        keys = pl.ds(pl.multiple_of(segment.position(step), BLOCK_KEYS), BLOCK_KEYS)
        for i, weights in enumerate(head_weights):
            own = jnp.maximum(products[:, i * heads : (i + 1) * heads], 0)
            sums = (own * spread(weights, own.shape, 1)).sum(axis=1)
            self._store(i, keys, sums if scales is None else sums * scales)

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

    def _copy(self, runs: list[Ref], step: Array) -> None:
        ring = self.scratch.ring
        ring.copy(step, runs, self.source.targets(ring.slot(step)))

    def _store(self, index: int, keys: pl.Slice, values: Array) -> None:
        segment = self.source.segment
        target = self.scores.at[segment.token + index, keys]
        pl.when(index < segment.group.size)(lambda: store(target, values))
