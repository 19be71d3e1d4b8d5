"""The kernel body that preprocess and prolog share. Each supplies its own `Stages`.

A chunk of tokens goes through two phases. The down phase takes each tile from x to its kv rows
and its q latent, which stays in VMEM. The up phase streams the heads' weights past those latents.
So weights are read once a chunk, and nothing but results goes back to HBM.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.operands import Activations, Job, Projection, Results, Write
from pallas_kernels.tile_math import (
    dequantize,
    encode,
    join_row,
    multiply,
    quantize_input,
    rms_norm,
)
from pallas_kernels.tpu.pieces import for_each_strip, load, round_to, store
from pallas_kernels.tpu.row_writer import RowWriter, WriterScratch, to_words
from pallas_kernels.tpu.tiling import FusedTiling, Step
from pallas_kernels.tpu.weight_stream import WeightStream


class Stages(NamedTuple):
    """What sets an op apart. The callables get a `Job` of refs."""

    name: str
    q_shapes: tuple[jax.ShapeDtypeStruct, ...]  # of one head of one token, for each part of q
    kv_widths: tuple[int, ...]
    rounds_down_projections: bool
    returns_latent_codes: bool  # the q latent as the up projection takes it
    finish_kv: Callable[[Array, Job], tuple[Array, ...]]
    # From the latents, the job and a group's block of each matrix, to heads for each part of q.
    project_up: Callable[..., tuple[list[Array], ...]]


class Down(NamedTuple):
    """A down projection's scratch. `inputs` is None where it shares the kv projection's."""

    inputs: Any
    sums: Any


class Scratch(NamedTuple):
    q: Down | None
    kv: Down
    latents: Any  # [tiles in a chunk, tile, q rank]
    writer: WriterScratch | None
    streams: Any


@dataclasses.dataclass(frozen=True)
class Body:
    """One grid step. `job`, `out` and `scratch` hold refs."""

    stages: Stages
    tiling: FusedTiling
    at: Step
    job: Job
    write: Write | None
    writer: RowWriter | None
    down_weights: WeightStream
    up_weights: WeightStream
    out: Results
    scratch: Scratch

    def run(self) -> None:
        at, writer, last_tile = self.at, self.writer, self.tiling.tiles_per_chunk - 1

        @pl.when(at.is_live & at.is_down)
        def _() -> None:
            pl.when(at.tile == 0)(self.down_weights.begin)
            for_each_strip(self.tiling.tile, self.normalise)
            if writer is not None:
                pl.when(at.tile > 0)(writer.wait)
                writer.read()
            pl.when(at.tile == last_tile)(self.up_weights.begin)
            pl.loop(0, self.tiling.k_steps)(self.project_down)
            self.write_rows()
            self.keep_q_latent()

        @pl.when(~at.is_down)
        def _() -> None:
            turn = at.chunk * self.tiling.head_groups + at.head_group
            pl.when(at.tile_in_chunk == 0)(lambda: self.up_weights.wait(turn))
            pl.when(at.is_live)(lambda: self.project_up(turn))
            pl.when(at.tile_in_chunk == last_tile)(lambda: self.up_weights.release(turn))

        if writer is not None:
            chunks, steps = self.tiling.grid
            pl.when((at.chunk == chunks - 1) & (pl.program_id(1) == steps - 1))(writer.wait)

    def normalise(self, rows: Any) -> None:
        job = self.job
        normed = rms_norm(job.x[rows], load(job.weights.input_norm))

        def quantized(projection: Projection) -> Activations:
            return quantize_input(normed, load(projection.quantizer), job.x.dtype)

        for projection, down in self._downs():
            if down.inputs is not None:
                store(down.inputs, quantized(projection), rows)
            down.sums[rows] = jnp.zeros((len(normed), down.sums.shape[1]), down.sums.dtype)
        if job.weights.q_down is None:
            store(self.scratch.latents, quantized(job.weights.q_up), (self.at.tile_in_chunk, rows))

    def project_down(self, k_step: Array) -> None:
        block, turn = self.tiling.k_block, self.at.tile * self.tiling.k_steps + k_step
        span = pl.ds(pl.multiple_of(k_step * block, block), block)
        columns = slice(None) if self.tiling.k_steps == 1 else span
        self.down_weights.wait(turn)
        weights = self.down_weights.blocks(turn)
        for (projection, down), weight in zip(self._downs(), weights, strict=True):
            scales = self._block_scales(projection.block_scale, k_step)
            down.sums[...] += multiply(self._inputs(down).values[:, columns], weight[...], scales)
        self.down_weights.release(turn)

    def write_rows(self) -> None:
        parts = self.stages.finish_kv(
            self._result(self.job.weights.kv_down, self.scratch.kv), self.job
        )
        parts = tuple(map(encode, parts, load(self.job.kv_formats)))
        if self.writer is None or self.write is None:
            store(self.out.kv, parts)
        else:
            self.writer.merge_and_write(join_row([to_words(p) for p in parts], self.write.align))

    def keep_q_latent(self) -> None:
        weights, dtype = self.job.weights, self.job.x.dtype
        if weights.q_down is None or self.scratch.q is None:
            return
        latent = rms_norm(self._result(weights.q_down, self.scratch.q), load(weights.q_norm))
        codes = quantize_input(latent, load(weights.q_up.quantizer), dtype)
        store(self.scratch.latents, codes, self.at.tile_in_chunk)
        if self.out.q_latent is not None:
            wanted = (
                codes if self.stages.returns_latent_codes else Activations(latent.astype(dtype))
            )
            store(self.out.q_latent, wanted)

    def project_up(self, turn: Array) -> None:
        latents = load(self.scratch.latents, self.at.tile_in_chunk)
        parts = self.stages.project_up(latents, self.job, *self.up_weights.blocks(turn))
        for part, (ref, heads) in enumerate(zip(self.out.q, parts, strict=True)):
            by_head = jnp.stack(heads)
            store(ref, by_head if self.job.head_major and part == 0 else by_head.swapaxes(0, 1))

    def _downs(self) -> list[tuple[Projection, Down]]:
        weights, scratch = self.job.weights, self.scratch
        pairs = (weights.kv_down, scratch.kv), (weights.q_down, scratch.q)
        return [(p, down) for p, down in pairs if p is not None and down is not None]

    def _block_scales(self, ref: Any, k_step: Array) -> list[Array] | None:
        if ref is None:
            return None
        count = len(ref) // self.tiling.k_steps
        return [ref[pl.ds(k_step * count + i, 1)] for i in range(count)]

    def _inputs(self, down: Down) -> Activations:
        return self.scratch.kv.inputs if down.inputs is None else down.inputs

    def _result(self, projection: Projection, down: Down) -> Array:
        values = dequantize(
            down.sums[...], load(projection.vectors), load(self._inputs(down).scale)
        )
        return round_to(values, self.job.x.dtype) if self.stages.rounds_down_projections else values
