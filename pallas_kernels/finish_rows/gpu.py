"""Each block takes one token from its floats to its row in one of the caches."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex, one_layer
from pallas_kernels.common.operands import Norm, Rope
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Leaf, Ref
from pallas_kernels.finish_rows.gpu_tiling import GpuTiling
from pallas_kernels.finish_rows.operands import FinishOperands, Rows
from pallas_kernels.gpu import row_encoder, row_writer, rows
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import load_vector
from pallas_kernels.gpu.row_writer import Slots


class _Inputs(NamedTuple, Generic[Leaf]):
    """Those of one `Rows`."""

    sources: tuple[Leaf, ...]
    norm: Norm[Leaf] | None
    rope: Rope[Leaf] | None
    codecs: tuple[Codec[Leaf], ...]
    layer: LayerIndex[Leaf] | None
    slots: Slots[Leaf]
    clip: Leaf | None


def finish_rows(
    operands: FinishOperands, tiling: GpuTiling, device: Device
) -> list[tuple[Array, ...]]:
    views = [[row_writer.view(cache) for cache in own.write.arrays] for own in operands.targets]
    flat_views, by_target = jax.tree.flatten(views)

    def kernel(block: Block, inputs: list[_Inputs[Ref]], *flat_caches: Ref) -> None:
        (index, target), caches = block.at, jax.tree.unflatten(by_target, flat_caches)
        for i, own in enumerate(operands.targets):
            is_own = (target == i) & (index < own.tokens)
            run_if(is_own, _finish_row, own, inputs[i], caches[i], block)

    _, written = launch(
        kernel,
        name="mla_finish_rows",
        interpret=device.interpret,
        grid=(operands.tokens, len(operands.targets)),
        inputs=([_inputs(own, tiling) for own in operands.targets],),
        in_place=tuple(flat_views),
        starts_early=True,
    )
    pairs = zip(jax.tree.unflatten(by_target, written), operands.targets, strict=True)
    return [row_writer.restore(arrays, own.write) for arrays, own in pairs]


def _inputs(own: Rows, tiling: GpuTiling) -> _Inputs:
    slots = row_writer.arrange(own.write.slots, sort=tiling.sorts_slots)
    return _Inputs(own.sources, own.norm, own.rope, own.codecs, own.layer, slots, own.write.clip)


def _finish_row(own: Rows, refs: _Inputs[Ref], caches: Sequence[Ref], block: Block) -> None:
    """`own` gives only shapes and options."""
    token, (source, *others) = row_writer.token_at(refs.slots, block.at[0]), refs.sources
    row = load_vector(source.at[token, pl.ds(own.start, own.width)]).astype(F32)
    if own.is_centred:
        row -= row.mean()
    row = rows.normalise(row, one_layer(refs.norm, refs.layer if own.stacked_norm else None))
    if refs.rope is not None:
        tables = jax.tree.map(lambda table: table.at[token], refs.rope)
        row = rows.rotate_span(row, own.rope_start, tables, own.rope_pairs, jnp.dtype(F32))
    fields = row, *(load_vector(other.at[token]) for other in others)
    encoded = tuple(map(rows.encode_row, fields, refs.codecs))
    row_encoder.write_row(encoded, own.write, caches, refs.slots, refs.clip, refs.layer, block)
