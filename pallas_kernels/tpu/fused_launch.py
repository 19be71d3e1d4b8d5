"""Blocks, results and scratch for the fused kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.operands import Job, Layer, Projection, Results, Write
from pallas_kernels.tile_math import input_dtype, sum_dtype
from pallas_kernels.tpu import blocks
from pallas_kernels.tpu.fused import Body, Down, Scratch, Stages
from pallas_kernels.tpu.launch import Blocked, Chip, in_hbm, launch
from pallas_kernels.tpu.pieces import in_vmem, input_shapes
from pallas_kernels.tpu.row_writer import RowWriter, blocked_slots, writer_scratch
from pallas_kernels.tpu.tiling import FusedTiling, Step, plan_fused
from pallas_kernels.varying import varying_axes


def run_fused(stages: Stages, job: Job, write: Write | None, chip: Chip) -> Results:
    tiling = plan_fused(job, write, chip)
    placement, tokens = tiling.placement, len(job.x)
    view = slots = None
    if write is not None and placement is not None:
        view = placement.view(write.planes[0].array)
        slots = blocked_slots(write.slots, tiling.tile, _index(tiling, lambda at: at.down_tile))

    def kernel(layer: Any, inputs: Any, out: Results, scratch: Scratch) -> None:
        chunk, step = pl.program_id(0), pl.program_id(1)
        at, (job_refs, slots_ref), writer = tiling.locate(chunk, step), inputs, None
        if write is not None and placement is not None and scratch.writer is not None:
            plane = write.planes[0]
            writer = RowWriter(
                placement,
                out.cache,
                slots_ref,
                scratch.writer,
                tile_index=at.down_tile,
                tokens=tokens,
                num_layers=plane.num_layers,
                layer=layer[0] if plane.stacked else 0,
            )
        is_last_step = (chunk == tiling.grid[0] - 1) & (step == tiling.grid[1] - 1)
        Body(stages, tiling, at, job_refs, write, writer, out, scratch).run(is_last_step)

    results = launch(
        kernel,
        name=f"{stages.name}_{tiling.label}",
        chip=chip,
        grid=tiling.grid,
        layer=job.layer,
        inputs=(_blocked_job(job, tiling), slots),
        outputs=_blocked_results(stages, job, write, tiling, view),
        in_place=view,
        scratch=_scratch(job, tiling, view),
    )
    if write is None or placement is None:
        return results
    array = placement.restore(results.cache, write.planes[0].array.shape)
    return results._replace(cache=(array,))


def _index(tiling: FusedTiling, pick: Callable[[Step], Any]) -> Callable[..., Any]:
    return lambda chunk, step, _: pick(tiling.locate(chunk, step))


def _by_token(arrays: Any, tiling: FusedTiling, pick: Callable[[Step], Array]) -> Any:
    return jax.tree.map(lambda a: blocks.along(a, 0, tiling.tile, _index(tiling, pick)), arrays)


def _blocked_job(job: Job, tiling: FusedTiling) -> Job:
    return dataclasses.replace(
        job,
        x=_by_token(job.x, tiling, lambda at: at.down_tile),
        weights=_blocked_weights(job.weights, job.heads, tiling),
        rope=_by_token(job.rope, tiling, lambda at: at.tile),
        kv_formats=blocks.whole(job.kv_formats),
        layer=None,
        heads=tiling.head_block,
    )


def _blocked_weights(weights: Layer, heads: int, tiling: FusedTiling) -> Layer:
    k_step = None if tiling.keeps_down_weights else _index(tiling, lambda at: at.k_step)
    group = _index(tiling, lambda at: at.head_group)

    def up(projection: Projection | None) -> Any:
        width = 0 if projection is None else projection.weight.shape[-2] // heads
        return blocks.by_output_channel(projection, tiling.head_block * width, group)

    def by_head(array: Array | None, axis: int, rank: int) -> Any:
        if array is None:
            return None
        size = tiling.head_block * array.shape[axis - rank] // heads
        return blocks.along(array, axis, size, group, rank=rank)

    return Layer(
        input_norm=blocks.whole(weights.input_norm),
        q_down=blocks.by_input_channel(weights.q_down, tiling.k_block, k_step),
        q_norm=blocks.whole(weights.q_norm),
        kv_down=blocks.by_input_channel(weights.kv_down, tiling.k_block, k_step),
        kv_norm=blocks.whole(weights.kv_norm),
        q_up=up(weights.q_up),
        q_rope_up=up(weights.q_rope_up),
        absorb=by_head(weights.absorb, 0, rank=3),
        q_code_scale=by_head(weights.q_code_scale, 1, rank=2),
    )


def _blocked_results(
    stages: Stages, job: Job, write: Write | None, tiling: FusedTiling, view: Array | None
) -> Results:
    tokens, q_up = len(job.x), job.weights.q_up

    def q_part(head: ShapeDtypeStruct, head_major: bool) -> Any:
        def ordered(token: Any, heads: Any, channel: Any) -> tuple[Any, ...]:
            return (heads, token, channel) if head_major else (token, heads, channel)

        return Blocked(
            ShapeDtypeStruct(ordered(tokens, job.heads, head.size), head.dtype),
            pl.BlockSpec(
                ordered(tiling.tile, tiling.head_block, head.size),
                _index(tiling, lambda at: ordered(at.up_tile, at.head_group, 0)),
            ),
        )

    kv = q_latent = None
    if view is None:
        kv = tuple(
            ShapeDtypeStruct((tokens, width), part.dtype)
            for width, part in zip(stages.kv_widths, job.kv_formats, strict=True)
        )
    if job.return_q_latent:
        quantizer = q_up.quantizer if stages.returns_latent_codes else None
        q_latent = input_shapes(quantizer, (tokens, q_up.weight.shape[-1]), job.x.dtype)
    rows = _by_token((kv, q_latent), tiling, lambda at: at.down_tile)
    # Only q differs between devices that split the heads.
    axes = varying_axes(job.x, job.rope, job.weights.kv_down, job.kv_formats, job.layer, write)
    return Results(
        tuple(q_part(head, job.head_major and i == 0) for i, head in enumerate(stages.q_shapes)),
        *jax.tree.map(
            lambda out: out._replace(varying=axes),
            (*rows, None if view is None else in_hbm(view)),
            is_leaf=lambda node: isinstance(node, Blocked),
        ),
    )


def _scratch(job: Job, tiling: FusedTiling, view: Array | None) -> Scratch:
    weights, tile = job.weights, tiling.tile

    def inputs(projection: Projection, *rows: int) -> Any:
        shape = (*rows, projection.weight.shape[-1])
        return in_vmem(input_shapes(projection.quantizer, shape, job.x.dtype))

    def down(projection: Projection, shared: bool) -> Down:
        dtype = sum_dtype(input_dtype(projection.quantizer, job.x.dtype))
        sums = pltpu.VMEM((tile, projection.weight.shape[-2]), dtype)
        return Down(None if shared else inputs(projection, tile), sums)

    writer = None
    if view is not None and tiling.placement is not None:
        writer = writer_scratch(tiling.placement, tile, view.dtype)
    return Scratch(
        q=None if weights.q_down is None else down(weights.q_down, weights.shares_input),
        kv=down(weights.kv_down, shared=False),
        latents=inputs(weights.q_up, tiling.tiles_per_chunk, tile),
        writer=writer,
    )
