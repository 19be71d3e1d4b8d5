"""Between one layer's whole pages, in any layout, and each token's stored fields.

A *raw field* is `[tokens, channels]` of integers, with the bits of a latent, a rope key or their
scales. Nothing is decoded, so caches of one row format have the same raw fields in every layout.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.cache.cache import (
    Cache,
    cache_arrays,
    field_places,
    row_format_of,
    scale_pages_of,
    scaled_row_of,
)
from mla_jax.cache.layouts import LAYOUTS
from mla_jax.cache.row_formats import OwnScales
from mla_jax.runtime.types import BF16, F32, FP8
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.row_codecs import join_row
from pallas_kernels.common.tile_math import to_bits

# A value with every bit set is NaN in each float that a cache holds.
NAN_BITS = -1


def to_raw_fields(like: Cache, pages: Sequence[Array]) -> list[Array]:
    """`pages` has some pages of each array of `like`."""
    if (scale_pages := scale_pages_of(like)) is not None:
        rows = [lax.collapse(scale_pages.join(pages[0]), 0, 2)]
    else:
        pairs = zip(pages, cache_arrays(like), strict=True)
        rows = [_to_rows(to_bits(own), array) for own, array in pairs]
    if (row := scaled_row_of(like)) is not None:
        codes, scales, rope = row.split(rows[0].view(like.dtype))
        plain = like.widths[0] - like.unscaled_channels
        return list(map(to_bits, (codes[:, :plain], scales[:, : row.tiles], rope.astype(BF16))))
    fields = [rows[place.array][:, place.channels] for place in field_places(like)]
    return [*fields, rows[1]] if row_format_of(like).own_scales is OwnScales.BY_TOKEN else fields


def to_pages(like: Cache, fields: Sequence[Array]) -> list[Array]:
    """The reverse, for tokens that fill whole pages."""
    layout = LAYOUTS[like.layout]
    if (row := scaled_row_of(like)) is not None:
        rows = [row.join(*map(lax.bitcast_convert_type, fields, (FP8, F32, BF16)))]
    elif row_format_of(like).own_scales is OwnScales.BY_TOKEN:
        rows = [join_row(fields[:1], layout.align), fields[1]]
    else:
        rows = [join_row(fields, layout.align)] if layout.joined else list(fields)
    if (scale_pages := scale_pages_of(like)) is not None:
        return [scale_pages.split(rows[0].reshape(-1, like.page_size, rows[0].shape[1]))]
    return [
        lax.bitcast_convert_type(_from_rows(own, array), array.array.dtype)
        for own, array in zip(rows, cache_arrays(like), strict=True)
    ]


def _to_rows(pages: Array, like: CacheArray) -> Array:
    return jnp.transpose(pages, (*like.slot_axes, *like.channel_axes)).reshape(-1, like.width)


def _from_rows(rows: Array, like: CacheArray) -> Array:
    by_axis = rows.reshape(-1, *like.sizes(like.token_axes), *like.sizes(like.channel_axes))
    return by_axis.transpose(np.argsort([*like.slot_axes, *like.channel_axes]))
