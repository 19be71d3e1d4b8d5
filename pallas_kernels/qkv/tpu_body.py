"""The body of the fused TPU kernel.

A chunk of tokens goes through two phases. The down phase takes each tile from x to its kv rows
and its q latent, which stays in VMEM. The up phase streams the heads' weights past those latents.
So weights are read once a chunk, and nothing but results goes back to HBM.
"""

import dataclasses
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common import tile_math
from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl
from pallas_kernels.common.operands import Activations, Projection
from pallas_kernels.common.row_codecs import encode, join_row
from pallas_kernels.common.tile_math import F32, dequantize, multiply, quantize_input, rms_norm
from pallas_kernels.common.types import Ref, Span
from pallas_kernels.qkv.operands import QkvOperands, QkvResults
from pallas_kernels.qkv.tpu_grid import Grid, Step
from pallas_kernels.qkv.tpu_tiling import TpuTiling
from pallas_kernels.tpu.row_writer import RowWriter, WriterScratch
from pallas_kernels.tpu.vmem import aligned_span, for_each_strip, load, round_to, store
from pallas_kernels.tpu.weight_stream import StreamScratch, WeightStream

Refs = TypeVar("Refs", bound=QkvOperands[Ref])


@dataclasses.dataclass(frozen=True)
class Family(Generic[Refs]):
    """The two steps in which preprocess and prolog differ."""

    name: str
    # It takes the kv down projection's result to the fields of a row.
    finish_kv: Callable[[Array, Refs], tuple[Array, ...]]
    # It takes the q latents and a group's block of each of `up.matrices`, and gives the group's
    # heads for each part of q.
    project_up: Callable[[Activations, list[Ref], Refs], tuple[list[Array], ...]]


class DownScratch(NamedTuple):
    inputs: Activations[Ref] | None  # None where it shares the inputs of kv's projection
    acc: Ref


class Scratch(NamedTuple):
    q: DownScratch | None
    kv: DownScratch
    sides: list[DownScratch]
    q_latents: Activations[Ref]  # [tiles in a chunk, block_m, q rank]
    writer: WriterScratch | None
    down_stream: StreamScratch
    up_stream: StreamScratch


@dataclasses.dataclass(frozen=True)
class Body(Generic[Refs]):
    """One grid step. `refs`, `out` and `scratch` hold refs to this step's blocks."""

    family: Family[Refs]
    tiling: TpuTiling
    grid: Grid
    at: Step
    refs: Refs  # Its `x` is one tile, and its `num_heads` counts one group.
    out: QkvResults[Ref]
    scratch: Scratch
    down_weights: WeightStream
    up_weights: WeightStream
    writer: RowWriter | None
    align: int  # The writer's rows have each field padded to a multiple of this.

    def run(self) -> None:
        at, grid, writer = self.at, self.grid, self.writer
        last_tile = grid.tiles_per_chunk - 1

        @pl.when(at.is_live & at.is_down)
        def _down_phase() -> None:
            pl.when(at.tile == 0)(self.down_weights.begin)
            for_each_strip(self.tiling.block_m, self.normalise)
            if writer is not None:
                pl.when(at.tile > 0)(writer.wait)
                writer.read()
            # The up stream starts once, at the end of the first chunk's down phase.
            pl.when(at.tile == last_tile)(self.up_weights.begin)
            pl.loop(0, grid.k_steps)(self.project_down)
            self.finish_kv_rows()
            self.keep_q_latent()
            for i, side in enumerate(self.refs.down.sides):
                values = self._down_result(side.projection, self.scratch.sides[i])
                store(self.out.sides[i], values.astype(side.dtype))

        @pl.when(~at.is_down)
        def _up_phase() -> None:
            turn = at.chunk * grid.head_groups + at.head_group
            run_if(at.tile_in_chunk == 0, self.up_weights.wait, turn)
            run_if(at.is_live, self.project_up, turn)
            run_if(at.tile_in_chunk == last_tile, self.up_weights.release, turn)

        if writer is not None:
            is_last_chunk = at.chunk == grid.chunks - 1
            pl.when(is_last_chunk & (pl.program_id(1) == grid.steps_per_chunk - 1))(writer.wait)

    def normalise(self, rows: Span) -> None:
        """Makes some rows of x the inputs of the down projections, and zeroes their sums."""
        refs = self.refs
        normed = rms_norm(refs.x[rows], load(refs.down.input_norm))

        def quantized(projection: Projection[Ref]) -> Activations:
            if refs.x_scale is not None:
                return Activations(refs.x[rows], refs.x_scale[rows])
            return quantize_input(normed, load(projection.quantizer), refs.dtype)

        for projection, down in self._downs():
            if down.inputs is not None:
                store(down.inputs, quantized(projection), rows)
            down.acc[rows] = jnp.zeros((len(normed), down.acc.shape[1]), down.acc.dtype)
        if refs.down.q_down is None:
            store(self.scratch.q_latents, quantized(refs.q_up), (self.at.tile_in_chunk, rows))

    def project_down(self, k_step: Array) -> None:
        block_k, turn = self.tiling.block_k, self.at.tile * self.grid.k_steps + k_step
        span = aligned_span(k_step, block_k)
        columns = slice(None) if self.grid.k_steps == 1 else span
        self.down_weights.wait(turn)
        weights = self.down_weights.blocks(turn)
        for (projection, down), weight in zip(self._downs(), weights, strict=True):
            scales = self._block_scales(projection.block_scale, k_step)
            down.acc[...] += multiply(self._inputs(down).values[:, columns], weight[...], scales)
        self.down_weights.release(turn)

    def finish_kv_rows(self) -> None:
        kv = self._down_result(self.refs.down.kv_down, self.scratch.kv)
        fields = self.family.finish_kv(kv, self.refs)
        fields = tuple(map(encode, fields, [load(codec) for codec in self.refs.kv_codecs]))
        if self.writer is None:
            store(self.out.kv, fields)
        else:
            words = [tile_math.to_words(field) for field in fields]
            self.writer.merge_and_write(join_row(words, self.align))

    def keep_q_latent(self) -> None:
        refs, dtype = self.refs, self.refs.dtype
        if refs.down.q_down is None or self.scratch.q is None:
            return
        latent = self._down_result(refs.down.q_down, self.scratch.q)
        latent = rms_norm(latent, load(refs.down.q_norm))
        codes = quantize_input(latent, load(refs.q_up.quantizer), dtype)
        store(self.scratch.q_latents, codes, self.at.tile_in_chunk)
        if self.out.q_latent is not None:
            store(self.out.q_latent, codes if refs.returns_latent_codes else latent.astype(dtype))

    def project_up(self, turn: Array) -> None:
        q_latents = load(self.scratch.q_latents, self.at.tile_in_chunk)
        parts = self.family.project_up(q_latents, self.up_weights.blocks(turn), self.refs)
        for part, (ref, heads) in enumerate(zip(self.out.q, parts, strict=True)):
            by_head = jnp.stack(heads)
            store(ref, by_head if self.refs.head_major and part == 0 else by_head.swapaxes(0, 1))

    def _downs(self) -> list[tuple[Projection[Ref], DownScratch]]:
        scratch = self.scratch
        scratches = [down for down in (scratch.kv, scratch.q, *scratch.sides) if down is not None]
        return list(zip(self.refs.down.projections, scratches, strict=True))

    def _block_scales(self, ref: Ref | None, k_step: Array) -> list[Array] | None:
        if ref is None:
            return None
        count = len(ref) // self.grid.k_steps
        return [ref[pl.ds(k_step * count + i, 1)] for i in range(count)]

    def _inputs(self, down: DownScratch) -> Activations[Ref]:
        inputs = self.scratch.kv.inputs if down.inputs is None else down.inputs
        assert inputs is not None
        return inputs

    def _down_result(self, projection: Projection[Ref], down: DownScratch) -> Array:
        values = dequantize(down.acc[...], load(projection.vectors), load(self._inputs(down).scale))
        return values if self.refs.down_dtype == F32 else round_to(values, self.refs.down_dtype)
