"""The cache layouts: which arrays each has, and where a token's channels lie in them."""

import math
from typing import NamedTuple

import numpy as np

from pallas_kernels.common.tile_math import round_up


class Layout(NamedTuple):
    token_axes: tuple[int, ...]
    joined: bool  # whether the fields of a row share one array
    align: int = 1  # Each field is padded with zeros to a multiple of this.


LAYOUTS = {
    "packed": Layout((1, 2), joined=True, align=128),
    "rows": Layout((1,), joined=True),
    "transposed": Layout((2,), joined=True, align=128),
    "split": Layout((1,), joined=False),
    "nz": Layout((2,), joined=False),
}


def nz_block(dtype: np.dtype) -> int:
    """Ascend's C0: the channels of a token that lie together."""
    return 32 if dtype == np.int8 else 16


def stored_widths(widths: tuple[int, ...]) -> tuple[int, ...]:
    """A rope key of no channels has no array, and no backend sees it."""
    return tuple(width for width in widths if width)


def array_widths(layout: str, widths: tuple[int, ...]) -> tuple[int, ...]:
    """The channels a token has in each array, padding included."""
    _, joined, align = LAYOUTS[layout]
    return (sum(round_up(width, align) for width in widths),) if joined else stored_widths(widths)


def array_dims(
    layout: str, width: int, dtype: np.dtype, pages: int, page_size: int, packing: int
) -> dict[str, int]:
    """One array's named axes."""
    if layout == "packed":
        if page_size % packing:
            raise ValueError(f"page_size is {page_size}, expected a multiple of packing={packing}")
        return {"pages": pages, "groups": page_size // packing, "packing": packing, "row": width}
    if layout == "transposed":
        return {"pages": pages, "row": width, "page_size": page_size}
    if layout == "nz":
        block = nz_block(dtype)
        if width % block:
            raise ValueError(
                f'layout "nz" needs {dtype} widths that are multiples of {block}, got {width}'
            )
        return {"pages": pages, "blocks": width // block, "page_size": page_size, "block": block}
    return {"pages": pages, "page_size": page_size, "row": width}


def array_rank(layout: str) -> int:
    return 4 if layout in ("packed", "nz") else 3


def page_size_of(layout: str, shape: tuple[int, ...]) -> int:
    """From the shape of any array, with or without a layer axis."""
    one_layer = shape[-array_rank(layout) :]
    return math.prod(one_layer[axis] for axis in LAYOUTS[layout].token_axes)
