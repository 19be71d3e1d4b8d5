"""Each block takes one token from its floats to its row in the cache."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex, one_layer
from pallas_kernels.common.operands import Norm, Rope
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref
from pallas_kernels.finish_rows.gpu_tiling import GpuTiling
from pallas_kernels.finish_rows.operands import FinishOperands
from pallas_kernels.gpu import row_encoder, row_writer, rows
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import load_vector
from pallas_kernels.gpu.row_writer import Slots


def finish_rows(operands: FinishOperands, tiling: GpuTiling, device: Device) -> tuple[Array, ...]:
    write = operands.write

    def kernel(
        block: Block,
        sources: tuple[Ref, ...],
        norm: Norm[Ref] | None,
        rope: Rope[Ref] | None,
        codecs: tuple[Codec[Ref], ...],
        layer: LayerIndex[Ref] | None,
        slots: Slots[Ref],
        clip: Ref | None,
        *caches: Ref,
    ) -> None:
        token = row_writer.token_at(slots, block.at[0])
        row = load_vector(sources[0].at[token, pl.ds(operands.start, operands.width)]).astype(F32)
        if operands.is_centred:
            row -= row.mean()
        row = rows.normalise(row, one_layer(norm, layer if operands.stacked_norm else None))
        if rope is not None:
            own = jax.tree.map(lambda table: table.at[token], rope)
            start, pairs = operands.rope_start, operands.rope_pairs
            row = rows.rotate_span(row, start, own, pairs, jnp.dtype(F32))
        fields = row, *(load_vector(source.at[token]) for source in sources[1:])
        encoded = tuple(map(rows.encode_row, fields, codecs))
        row_encoder.write_row(encoded, write, caches, slots, clip, layer, block)

    steps = operands.norm, operands.rope, operands.codecs
    slots = row_writer.arrange(write.slots, sort=tiling.sorts_slots)
    _, views = launch(
        kernel,
        name="mla_finish_rows",
        interpret=device.interpret,
        grid=(operands.tokens,),
        inputs=(operands.sources, *steps, operands.layer, slots, write.clip),
        in_place=tuple(map(row_writer.view, write.arrays)),
        starts_early=True,
    )
    return row_writer.restore(views, write)
