"""Writes rows into one array of a cache, in place."""

from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.operands import Plane
from pallas_kernels.tile_math import bits_dtype
from pallas_kernels.tpu.launch import Blocked, Chip, in_hbm, launch
from pallas_kernels.tpu.placement import to_positions
from pallas_kernels.tpu.row_writer import RowWriter, blocked_slots, to_words, writer_scratch
from pallas_kernels.tpu.tiling import plan_write


def write_rows(plane: Plane, rows: Array, slots: Array, layer: Array | None, chip: Chip) -> Array:
    """`rows` is `[tokens, plane.width]`, in the plane's dtype. Returns the plane's array."""
    placement, tile = plan_write(plane, len(rows), chip)
    dtype = rows.dtype
    if chip.interpret:  # on CPU, the transposes below would change the payload of a bfloat16 NaN
        plane, rows = jax.tree.map(_to_bits, (plane, rows))
    rows, positions = to_positions(plane, placement, rows, slots)
    view = placement.view(plane.array)

    def kernel(layer_ref: Any, inputs: Any, cache_ref: Any, scratch: Any) -> None:
        rows_ref, positions_ref = inputs
        writer = RowWriter(
            placement,
            cache_ref,
            positions_ref,
            scratch,
            tile_index=pl.program_id(0),
            tokens=len(rows),
            num_layers=plane.num_layers,
            layer=layer_ref[0] if plane.stacked else 0,
        )
        writer.read()
        writer.merge_and_write(to_words(rows_ref[...]))
        writer.wait()

    written = launch(
        kernel,
        name=f"cache_write_{'lanes' if placement.tokens_on_lanes else 'rows'}_t{tile}",
        chip=chip,
        grid=(pl.cdiv(len(rows), tile),),
        layer=layer,
        inputs=(
            Blocked(rows, pl.BlockSpec((tile, placement.width), lambda i, _: (i, 0))),
            blocked_slots(positions, tile, lambda i, _: i),
        ),
        outputs=in_hbm(view),
        in_place=view,
        scratch=writer_scratch(placement, tile, view.dtype),
    )
    return lax.bitcast_convert_type(placement.restore(written, plane.array.shape), dtype)


def _to_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, bits_dtype(values.dtype))
