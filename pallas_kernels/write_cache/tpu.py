"""Hands the rows to a `RowWriter`, a tile at a time."""

import jax
from jax import Array, lax

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.tile_math import to_bits, to_words
from pallas_kernels.common.types import Ref
from pallas_kernels.tpu import blocks, row_writer
from pallas_kernels.tpu.launch import in_hbm, launch
from pallas_kernels.tpu.placement import place, to_positions
from pallas_kernels.tpu.row_writer import RowWriter, WriterScratch
from pallas_kernels.write_cache.operands import WriteOperands
from pallas_kernels.write_cache.tpu_tiling import TpuTiling


def write_rows(operands: WriteOperands, tiling: TpuTiling, device: Device) -> Array:
    cache, rows, block_m = operands.cache, operands.rows, tiling.block_m
    placement = place(cache, tiling.unit_rows)
    if device.interpret:
        # On CPU, the transposes below would change the payload of a bfloat16 NaN.
        cache, rows = jax.tree.map(to_bits, (cache, rows))
    slots = row_writer.slots_to_write(cache, operands.slots, operands.layer)
    rows, positions = to_positions(cache, placement, rows, slots)
    view = placement.view(cache.array)

    def kernel(
        layer: LayerIndex[Ref] | None, rows_ref: Ref, slots_ref: Ref, out: Ref, own: WriterScratch
    ) -> None:
        tile, number = pl.program_id(0), row_writer.layer_to_write(cache, layer)
        writer = RowWriter(placement, cache, out, slots_ref, own, tile, len(rows), number)
        writer.read()
        writer.merge_and_write(to_words(rows_ref[...]))
        writer.wait()

    (written,) = launch(
        kernel,
        name=f"cache_write_{'lanes' if placement.tokens_on_lanes else 'rows'}_t{block_m}",
        device=device,
        grid=(pl.cdiv(len(rows), block_m),),
        layer=operands.layer,
        inputs=(
            blocks.by_tile(rows, block_m),
            row_writer.blocked_slots(positions, block_m, lambda i, _: i),
        ),
        outputs=[in_hbm(view)],
        in_place=view,
        scratch=[row_writer.writer_scratch(placement, block_m, view.dtype)],
    )
    restored = placement.restore(written, cache.array.shape)
    return lax.bitcast_convert_type(restored, operands.rows.dtype)
