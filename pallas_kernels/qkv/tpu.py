"""Launches the fused TPU kernel: its blocks, results and scratch. `tpu_body` has its steps."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex, layer_axis, one_layer
from pallas_kernels.common.operands import Activations, Projection, Quantizer
from pallas_kernels.common.tile_math import acc_dtype, input_dtype
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.common.varying import varying_axes
from pallas_kernels.qkv.operands import QkvOperands, QkvResults, QPart
from pallas_kernels.qkv.tpu_body import Body, DownScratch, Family, Refs, Scratch
from pallas_kernels.qkv.tpu_grid import Grid, Step
from pallas_kernels.qkv.tpu_tiling import TpuTiling, write_placement
from pallas_kernels.tpu import blocks, row_writer
from pallas_kernels.tpu.launch import Blocked, in_hbm, launch
from pallas_kernels.tpu.row_writer import RowWriter, WriterScratch
from pallas_kernels.tpu.vmem import input_scratch, input_shapes
from pallas_kernels.tpu.weight_stream import Cut, WeightStream, stream_scratch

T = TypeVar("T")


def launch_fused(
    family: Family[Refs], operands: QkvOperands, tiling: TpuTiling, device: Device
) -> QkvResults:
    grid = Grid.of(operands, tiling)
    memory = _Memory(operands, tiling, grid)
    write = operands.write
    placement = write_placement(operands) if tiling.fuses_write else None
    view = slots = scratch_of_writer = None
    if write is not None and placement is not None:
        view = placement.view(write.arrays[0].array)
        kept = row_writer.slots_to_write(write.arrays[0], write.slots, operands.layer)
        tile = memory.index(lambda at: at.down_tile)
        slots = row_writer.blocked_slots(kept, tiling.block_m, tile)
        scratch_of_writer = row_writer.writer_scratch(placement, tiling.block_m, view.dtype)

    def kernel(
        layer: LayerIndex[Ref] | None,
        refs: Refs,
        slots_ref: Ref | None,
        out: QkvResults[Ref],
        scratch: Scratch,
    ) -> None:
        at, writer = grid.locate(pl.program_id(0), pl.program_id(1)), None
        if write is not None and placement is not None:
            assert out.cache is not None and slots_ref is not None and scratch.writer is not None
            writer = RowWriter(
                placement,
                write.arrays[0],
                out.cache[0],
                slots_ref,
                scratch.writer,
                tile_index=at.down_tile,
                tokens=len(operands.x),
                layer=row_writer.layer_to_write(write.arrays[0], layer),
            )
        matrices = [projection.weight for projection in refs.down.projections], refs.up.matrices
        down, up = one_layer(matrices, layer if operands.stacked_weights else None)
        Body(
            family=family,
            tiling=tiling,
            grid=grid,
            at=at,
            refs=refs,
            out=out,
            scratch=scratch,
            down_weights=WeightStream(memory.down_cuts(), down, scratch.down_stream, grid.tiles),
            up_weights=WeightStream(memory.up_cuts(), up, scratch.up_stream, grid.chunks),
            writer=writer,
            align=1 if write is None else write.align,
        ).run()

    sizes = f"t{tiling.block_m}x{tiling.tiles_per_chunk}_k{tiling.block_k}_h{grid.block_heads}"
    outputs = memory.results(view)
    arrays = launch(
        kernel,
        name=f"{family.name}_{sizes}",
        device=device,
        grid=(grid.chunks, grid.steps_per_chunk),
        layer=operands.layer,
        inputs=(memory.inputs(), slots),
        outputs=[outputs],
        in_place=view,
        scratch=[memory.scratch(scratch_of_writer)],
    )
    results: QkvResults = jax.tree.unflatten(jax.tree.structure(outputs), arrays)
    if write is None or placement is None or results.cache is None:
        return results
    written = placement.restore(results.cache[0], write.arrays[0].array.shape)
    return results._replace(cache=(written,))


@dataclasses.dataclass(frozen=True)
class _Memory:
    """Where each array lies while the kernel runs, and which block of it a step sees."""

    operands: QkvOperands
    tiling: TpuTiling
    grid: Grid

    def index(
        self, pick: Callable[[Step], T]
    ) -> Callable[[Array, Array, LayerIndex[Ref] | None], T]:
        return lambda chunk, step, layer: pick(self.grid.locate(chunk, step))

    def inputs(self) -> QkvOperands:
        """With each array a `Blocked`, so a step sees a tile of tokens and a group of heads."""
        operands = self.operands
        down_matrices = [projection.weight for projection in operands.down.projections]
        return dataclasses.replace(
            operands,
            x=self._by_token(operands.x, lambda at: at.down_tile),
            x_scale=self._by_token(operands.x_scale, lambda at: at.down_tile),
            down=self._weights(operands.down, down_matrices, self._whole),
            up=self._weights(operands.up, operands.up.matrices, self._by_head),
            rope=self._by_token(operands.rope, lambda at: at.tile),
            kv_codecs=blocks.whole(operands.kv_codecs),
            write=None,
            layer=None,
            num_heads=self.grid.block_heads,
        )

    def down_cuts(self) -> list[Cut]:
        """The down weights stream past in blocks of their inputs."""
        return [
            Cut((p.fan_out, p.fan_in), p.weight.dtype, axis=1, size=self.tiling.block_k)
            for p in self.operands.down.projections
        ]

    def up_cuts(self) -> list[Cut]:
        """The up weights stream past in groups of heads."""
        cuts, layer_axes = [], len(layer_axis(self.operands.weight_layer))
        for matrix in self.operands.up.matrices:
            shape = matrix.shape[layer_axes:]
            size = shape[0] // self.operands.num_heads * self.grid.block_heads
            cuts.append(Cut(shape, matrix.dtype, axis=0, size=size))
        return cuts

    def results(self, cache_view: Array | None) -> QkvResults:
        """With a `Blocked` for each array."""
        operands, tokens = self.operands, len(self.operands.x)
        kv = operands.kv_shapes() if cache_view is None else None
        q_latent = None
        if operands.return_q_latent:
            quantizer = operands.q_up.quantizer if operands.returns_latent_codes else None
            q_latent = input_shapes(quantizer, (tokens, operands.q_up.fan_in), operands.dtype)
        sides = tuple(
            placeholder((tokens, side.projection.fan_out), side.dtype)
            for side in operands.down.sides
        )
        kv, q_latent, sides = self._by_token((kv, q_latent, sides), lambda at: at.down_tile)
        cache = None if cache_view is None else (in_hbm(cache_view),)

        # Only q differs between devices that split the heads.
        write = None if cache_view is None else operands.write
        by_token = operands.x, operands.x_scale, operands.rope
        axes = varying_axes(by_token, operands.down, operands.kv_codecs, operands.layer, write)
        shared = jax.tree.map(
            lambda blocked: dataclasses.replace(blocked, varying=axes), (kv, q_latent, cache, sides)
        )
        q = tuple(
            self._q_result(part, head_major=operands.head_major and i == 0)
            for i, part in enumerate(operands.q_parts)
        )
        return QkvResults._make((q, *shared, None, None))

    def scratch(self, writer: WriterScratch | None) -> Scratch:
        operands, block_m = self.operands, self.tiling.block_m

        def inputs(projection: Projection, *rows: int) -> Activations[Ref]:
            return input_scratch(projection.quantizer, (*rows, projection.fan_in), operands.dtype)

        def down(projection: Projection, *, is_shared: bool) -> DownScratch:
            dtype = acc_dtype(input_dtype(projection.quantizer, operands.dtype))
            acc = pltpu.VMEM((block_m, projection.fan_out), dtype)
            return DownScratch(None if is_shared else inputs(projection, block_m), acc)

        q_down, is_shared = operands.down.q_down, operands.side_shares_input
        return Scratch(
            q=None if q_down is None else down(q_down, is_shared=operands.shares_input),
            kv=down(operands.down.kv_down, is_shared=False),
            sides=[down(side.projection, is_shared=is_shared) for side in operands.down.sides],
            q_latents=inputs(operands.q_up, self.tiling.tiles_per_chunk, block_m),
            writer=writer,
            down_stream=stream_scratch(self.down_cuts(), self.tiling.down_stages),
            up_stream=stream_scratch(self.up_cuts(), min(self.grid.head_groups, 2)),
        )

    def _weights(
        self, weights: T, matrices: list[Array], block_vector: Callable[[Array], object]
    ) -> T:
        """Matrices stay in HBM, for the streams. Quantisers come whole."""

        def block(node: Array | Quantizer) -> object:
            if isinstance(node, Quantizer):
                return self._whole(node)
            is_matrix = any(node is matrix for matrix in matrices)
            return in_hbm(node) if is_matrix else block_vector(node)

        return jax.tree.map(block, weights, is_leaf=lambda node: isinstance(node, Quantizer))

    def _whole(self, vectors: T) -> T:
        return blocks.whole(vectors, stacked=self.operands.stacked_weights)

    def _by_head(self, vector: Array) -> Blocked:
        size = self.grid.block_heads * vector.shape[-1] // self.operands.num_heads
        group = self.index(lambda at: at.head_group)
        return blocks.along(vector, 1, size, group, stacked=self.operands.stacked_weights)

    def _by_token(self, arrays: T, pick: Callable[[Step], Array]) -> T:
        block_m, index = self.tiling.block_m, self.index(pick)
        return jax.tree.map(lambda array: blocks.along(array, 0, block_m, index), arrays)

    def _q_result(self, part: QPart, *, head_major: bool) -> Blocked:
        def ordered(token: T, head: T, channel: T) -> tuple[T, T, T]:
            return (head, token, channel) if head_major else (token, head, channel)

        shape = ordered(len(self.operands.x), self.operands.num_heads, part.width)
        block = ordered(self.tiling.block_m, self.grid.block_heads, part.width)
        index = self.index(lambda at: ordered(at.up_tile, at.head_group, 0))
        return Blocked(placeholder(shape, part.dtype), pl.BlockSpec(block, index))
