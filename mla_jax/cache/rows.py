"""Between a token's fields, such as its latent, and its row in each of a cache's arrays."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.cache import Cache, cache_arrays, field_places, row_format_of, scaled_row_of
from mla_jax.cache.layouts import LAYOUTS
from mla_jax.cache.row_formats import OwnScales
from mla_jax.runtime.types import F32
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.clipped_rows import ClippedRow
from pallas_kernels.common.row_codecs import join_row
from pallas_kernels.common.scaled_rows import ScaledKey
from pallas_kernels.common.scaled_vectors import SCALE_BYTES, ScalePages


class Place(NamedTuple):
    """An array, and the slots in it at which some tokens have a part of their rows."""

    array: CacheArray
    slots: Array


def places_of(arrays: Sequence[CacheArray], pages: ScalePages | None, slots: Array) -> list[Place]:
    """Where scales follow a page's rows, its one array is seen as rows, and again as scales."""
    if pages is None:
        return [Place(array, slots) for array in arrays]
    (whole,) = arrays
    size, rows = pages.page_size(whole.page_size), whole.page_size
    page, offset = jnp.divmod(slots, size)
    exists = (slots >= 0) & (page < whole.num_pages)
    shape = *whole.array.shape[:-2], rows * pages.scales_a_row, SCALE_BYTES
    scales = dataclasses.replace(whole, array=whole.array.reshape(shape))
    return [
        Place(whole, jnp.where(exists, page * rows + offset, -1)),
        Place(scales, jnp.where(exists, (page * rows + size) * pages.scales_a_row + offset, -1)),
    ]


def write_to(cache: Cache, slots: Array) -> CacheWrite:
    has_scaled_keys = row_format_of(cache).own_scales is OwnScales.BY_TOKEN
    own_scales = ScaledKey() if has_scaled_keys else scaled_row_of(cache)
    return CacheWrite(cache_arrays(cache), slots, LAYOUTS[cache.layout].align, own_scales)


def to_rows(write: CacheWrite, fields: Sequence[Array]) -> tuple[Array, ...]:
    """The rows for each `Place`. The fields have been through `field_codecs`.

    Rows with their own scales get them here.
    """
    row = write.own_scales
    if row is None:
        return (join_row(fields, write.align),) if len(write.arrays) == 1 else tuple(fields)
    if isinstance(row, ScaledKey):
        codes, scales = row.pack(fields)
        return join_row([codes], write.align), scales
    if isinstance(row, ClippedRow):
        return (row.pack(fields, write.clip),)
    packed = row.pack(fields)
    if write.scale_pages is None:
        return (packed,)
    return packed[:, : row.width], packed[:, row.width :]


def to_fields(cache: Cache, rows: Sequence[Array]) -> list[Array]:
    """The reverse, which leaves the fields for `field_codecs` to decode."""
    places = field_places(cache)
    if (row := scaled_row_of(cache)) is not None:
        return [field.astype(F32) for field in row.unpack(jnp.concatenate(rows, 1))[: len(places)]]
    fields = [rows[place.array][:, place.channels] for place in places]
    if row_format_of(cache).own_scales is OwnScales.BY_TOKEN:
        return [fields[0].astype(F32) * rows[1]]
    return fields
