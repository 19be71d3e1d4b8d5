"""The arrays that a row format has in a layout."""

import math
from typing import NamedTuple

import numpy as np

from mla_jax.cache.layouts import LAYOUTS, array_dims, array_widths
from mla_jax.cache.row_formats import SCALED_ROW_UNITS, OwnScales, RowFormat
from mla_jax.runtime import checks
from mla_jax.runtime.types import F32, MAX_INT32
from pallas_kernels.common.scaled_rows import TILE_CHANNELS, ScaledRow
from pallas_kernels.common.scaled_vectors import SCALE_BYTES, VECTOR_TILE, ScaledVector, ScalePages


class ArrayShape(NamedTuple):
    dims: dict[str, int]  # the named axes of one layer
    dtype: np.dtype


def array_shapes(
    row_format: RowFormat,
    layout: str,
    widths: tuple[int, ...],
    pages: int,
    page_size: int,
    packing: int | None,
    rope: int = 0,
) -> list[ArrayShape]:
    """Without `packing`, a group has as many tokens as share a 32-bit word and divide a page.

    The layout has passed `check_layout`. A row of one field ends with `rope` channels.
    """
    if row_format.own_scales is OwnScales.BY_TILE:
        row = scaled_row(layout, widths, rope)
        if isinstance(row, ScaledVector) and row.pages is not None:
            return [_with_scale_rows(row.pages, pages, page_size)]
        rows = [(row.width, row.unit)]
    else:
        dtypes = (field.dtype for field in row_format.fields)
        rows = list(zip(array_widths(layout, widths), dtypes, strict=False))
    packing = packing or math.gcd(page_size, 4 // rows[0][1].itemsize)
    shapes = [
        ArrayShape(array_dims(layout, width, dtype, pages, page_size, packing), dtype)
        for width, dtype in rows
    ]
    if row_format.own_scales is OwnScales.BY_TOKEN:
        shapes.append(ArrayShape({"pages": pages, "page_size": page_size}, F32))
    return shapes


def check_layout(layout: str, row_format: RowFormat) -> None:
    checks.one_of("layout", layout, LAYOUTS)
    if row_format.own_scales is OwnScales.BY_TILE:
        if layout not in SCALED_ROW_UNITS:
            raise ValueError(
                f"layout is {layout!r}, which cannot keep a row of fp8_ds_mla together, expected "
                "'rows' for FlashMLA's bytes, or 'packed' on a TPU"
            )
    elif LAYOUTS[layout].joined and not row_format.has_one_dtype:
        apart = checks.either([name for name, other in LAYOUTS.items() if not other.joined])
        raise ValueError(
            f"layout is {layout!r}, expected {apart} for {row_format.latent.dtype}, whose rope key "
            f"stays {8 * row_format.rope.dtype.itemsize}-bit"
        )


def scaled_row(layout: str, widths: tuple[int, ...], rope: int) -> ScaledRow | ScaledVector:
    if len(widths) == 1:
        plain = widths[0] - rope
        if plain % VECTOR_TILE or not 0 < plain <= SCALE_BYTES * VECTOR_TILE or rope % 8:
            raise ValueError(
                f"config has rows of {plain} channels and {rope} of rope, but fp8_ds_mla holds 1 "
                f"to {SCALE_BYTES} tiles of {VECTOR_TILE}, and a multiple of 8: use "
                "dtype=jnp.float8_e4m3fn, with scale="
            )
        return ScaledVector(widths[0], rope, SCALED_ROW_UNITS[layout])
    if widths[0] % TILE_CHANNELS:
        raise ValueError(
            f"config has rows of widths {widths}, but fp8_ds_mla holds a latent of a multiple of "
            f"{TILE_CHANNELS} and a rope key: use dtype=jnp.float8_e4m3fn, with scale="
        )
    return ScaledRow(widths[0], widths[1], SCALED_ROW_UNITS[layout])


def _with_scale_rows(format_of_pages: ScalePages, pages: int, page_size: int) -> ArrayShape:
    rows, row_bytes = format_of_pages.rows(page_size), format_of_pages.row_bytes
    # A write counts a layer's bytes in runs of one token's scales.
    if (size := pages * rows * row_bytes) > (most := MAX_INT32 * SCALE_BYTES):
        raise ValueError(
            f"{pages:,} pages of V4's fp8_ds_mla take {size:,} bytes a layer, expected at most "
            f"{most:,}"
        )
    return ArrayShape({"pages": pages, "rows": rows, "row": row_bytes}, SCALED_ROW_UNITS["rows"])
