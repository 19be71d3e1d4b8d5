"""Blocks, results and scratch for the fused kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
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
from pallas_kernels.tpu.weight_stream import Cut, WeightStream, stream_scratch
from pallas_kernels.varying import varying_axes


def run_fused(stages: Stages, job: Job, write: Write | None, chip: Chip) -> Results:
    tiling = plan_fused(job, write, chip)
    placement, tokens = tiling.placement, len(job.x)
    cuts, passes = _cuts(job, tiling), (tiling.tiles, tiling.grid[0])
    view = slots = None
    if write is not None and placement is not None:
        view = placement.view(write.planes[0].array)
        slots = blocked_slots(write.slots, tiling.tile, _index(tiling, lambda at: at.down_tile))

    def kernel(layer: Any, inputs: Any, out: Results, scratch: Scratch) -> None:
        at = tiling.locate(pl.program_id(0), pl.program_id(1))
        (job_refs, slots_ref), writer = inputs, None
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
        sources = _streamed(job_refs.weights)
        if job.stacked:
            index = jnp.clip(layer[0], 0, len(job.weights.kv_down.weight) - 1)
            sources = jax.tree.map(lambda ref: ref.at[index], sources)
        down, up = map(WeightStream, cuts, sources, *zip(*scratch.streams, strict=True), passes)
        Body(stages, tiling, at, job_refs, write, writer, down, up, out, scratch).run()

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


def _streamed(weights: Layer) -> tuple[list[Any], list[Any]]:
    """The matrices of the down phase, and those of the up phase."""
    down = [p.weight for p in (weights.kv_down, weights.q_down) if p is not None]
    up = [p.weight for p in (weights.q_up, weights.q_rope_up) if p is not None]
    return down, up + ([] if weights.absorb is None else [weights.absorb])


def _cuts(job: Job, tiling: FusedTiling) -> tuple[list[Cut], list[Cut]]:
    down, up = ([(w.shape[job.stacked :], w.dtype) for w in ws] for ws in _streamed(job.weights))
    return (
        [Cut(shape, dtype, 1, tiling.k_block) for shape, dtype in down],
        [Cut(shape, dtype, 0, shape[0] // job.heads * tiling.head_block) for shape, dtype in up],
    )


def _blocked_weights(weights: Layer, heads: int, tiling: FusedTiling) -> Layer:
    """Matrices stay in HBM, for the streams. Vectors come whole, or by group of heads."""
    group = _index(tiling, lambda at: at.head_group)

    def by_head(vector: Array) -> Any:
        return blocks.along(vector, 1, tiling.head_block * vector.shape[-1] // heads, group)

    def blocked(projection: Projection | None, vectors: Callable[[Array], Any]) -> Any:
        if projection is None:
            return None
        return dataclasses.replace(
            jax.tree.map(vectors, projection.vectors),
            weight=in_hbm(projection.weight),
            quantizer=blocks.whole(projection.quantizer),
        )

    return Layer(
        input_norm=blocks.whole(weights.input_norm),
        q_down=blocked(weights.q_down, blocks.whole),
        q_norm=blocks.whole(weights.q_norm),
        kv_down=blocked(weights.kv_down, blocks.whole),
        kv_norm=blocks.whole(weights.kv_norm),
        q_up=blocked(weights.q_up, by_head),
        q_rope_up=blocked(weights.q_rope_up, by_head),
        absorb=jax.tree.map(in_hbm, weights.absorb),
        q_code_scale=jax.tree.map(by_head, weights.q_code_scale),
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
    slots = tiling.down_slots, min(tiling.head_groups, 2)
    return Scratch(
        q=None if weights.q_down is None else down(weights.q_down, weights.shares_input),
        kv=down(weights.kv_down, shared=False),
        latents=inputs(weights.q_up, tiling.tiles_per_chunk, tile),
        writer=writer,
        streams=list(map(stream_scratch, _cuts(job, tiling), slots)),
    )
