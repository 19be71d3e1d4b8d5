"""Attention on Hopper, in the absorbed form.

A block stays on its SM, and walks the segments of one part of the batch (`gpu_plan.py`). Its first
warpgroup makes the scores, in the wide or the narrow form. Its second fetches the keys, and in the
wide form also sums half of the channels. A second launch merges the groups that were split, and
finishes the rows.
"""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu.launch import FAST_EXPONENTIALS, Block, launch
from pallas_kernels.gpu.roles import Team, count_warpgroups, in_teams, run_roles
from pallas_kernels.gpu.staging import await_stores
from pallas_kernels.paged_attention import gpu_keys, gpu_task
from pallas_kernels.paged_attention.gpu_keys import CopyKeys, KeySource, WidenKeys
from pallas_kernels.paged_attention.gpu_merge import merge_parts
from pallas_kernels.paged_attention.gpu_narrow import Narrow
from pallas_kernels.paged_attention.gpu_plan import Plan, Segment, may_split, plan_for
from pallas_kernels.paged_attention.gpu_rows import CopyRows, WidenRows
from pallas_kernels.paged_attention.gpu_selection import selection_bits
from pallas_kernels.paged_attention.gpu_task import Results, Scratch, Task
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from pallas_kernels.paged_attention.gpu_wide import Follower, Leader, LeaveQ
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands, Scales

# The wide form reduces only within warps, and has no room for the usual scratch.
_WIDE_PARAMS = FAST_EXPONENTIALS.replace(reduction_scratch_bytes=0)


def paged_attention(operands: AttentionOperands, tiling: GpuTiling, device: Device) -> Attended:
    (tokens, heads, _), keys = operands.q_nope.shape, operands.keys
    plan = plan_for(operands.plan, operands.mask, tokens, tiling.cut(operands))
    bits = None if operands.selected is None else selection_bits(operands.selected, keys.capacity)

    def kernel(
        block: Block,
        q: list[Ref],
        q_scale: Ref | None,
        views: list[Ref],
        page_table: Ref,
        plan: Plan[Ref],
        scales: Ref,
        selection: Ref | None,
        layer: LayerIndex[Ref] | None,
        results: Results[Ref],
    ) -> None:
        # Neighbouring blocks read the same keys at the same time, and so share them in L2.
        part, head_block = block.at

        def run_segment(team: int | None, scratch: Scratch, segment: Segment) -> None:
            task = Task(
                tiling=tiling,
                segment=segment,
                head_block=head_block,
                q=q,
                q_scale=q_scale,
                keys=keys,
                mask=operands.mask,
                selection=selection,
                scales=Scales.unpack(scales),
                has_one_scale=operands.has_one_scale,
                scratch=scratch,
                results=results,
                interpret=block.interpret,
            )
            source = KeySource(keys, views, page_table, keys.first_page(layer), segment)
            run_roles(_teams(task, source, block), team, task.count_unmasked(), segment.steps)

        def run_part(team: int | None, scratch: Scratch) -> None:
            plan.for_each_segment(part, functools.partial(run_segment, team, scratch))
            await_stores()

        in_teams(block.warpgroup, run_part, gpu_task.scratch(operands, tiling))

    q, q_scale = list(operands.q), jax.tree.map(jnp.ravel, operands.q_scale)
    views = gpu_keys.key_views(keys)
    (results,), _ = launch(
        kernel,
        name=f"{operands.kernel_name}_h{tiling.block_heads}_t{tiling.block_q}",
        interpret=device.interpret,
        grid=(tiling.num_parts, pl.cdiv(heads, tiling.block_heads)),
        warpgroups=count_warpgroups(2, device.interpret),
        inputs=(q, q_scale, views, keys.page_table, plan, operands.scales, bits, keys.layer),
        outputs=[_result_shapes(operands, tiling)],
        params=_WIDE_PARAMS if tiling.is_wide else FAST_EXPONENTIALS,
        starts_early=True,
    )
    if operands.finish is not None or may_split(operands.mask, tiling.num_parts):
        return merge_parts(operands, plan, results, tiling, device)
    return Attended(results.out, results.lse[:, :heads] if operands.with_lse else None)


def _teams(task: Task, source: KeySource, block: Block) -> list[Team]:
    ring, is_widened = task.scratch.ring, gpu_keys.is_widened(source.keys)
    loader: WidenRows | CopyRows | WidenKeys | CopyKeys
    if gpu_keys.is_read_by_row(source.keys):
        loader = (WidenRows if is_widened else CopyRows)(source, ring, block)
    else:
        loader = (WidenKeys if is_widened else CopyKeys)(source, ring)
    if task.tiling.is_wide:
        return [[Leader(task)], [Follower(task), loader, LeaveQ(task)]]
    return [[Narrow(task)], [loader]]


def _result_shapes(operands: AttentionOperands, tiling: GpuTiling) -> Results:
    tokens, heads, latent = operands.q_nope.shape
    head_blocks = pl.cdiv(heads, tiling.block_heads)
    parts = tiling.num_parts if may_split(operands.mask, tiling.num_parts) else 1
    partial_rows = parts, 2, head_blocks, tiling.rows
    return Results(
        out=placeholder(operands.q_nope.shape, operands.dtype),
        lse=placeholder((tokens, head_blocks * tiling.block_heads), F32),
        partial_out=placeholder((*partial_rows, latent), F32),
        partial_lse=placeholder(partial_rows, F32),
    )
