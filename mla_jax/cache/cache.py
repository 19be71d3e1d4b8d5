"""The paged cache: raw arrays, and what it takes to read them."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, TypeVar

import numpy as np
from jax import Array

from mla_jax.cache.layouts import LAYOUTS, array_rank, page_size_of, stored_widths
from mla_jax.cache.row_formats import SCALED_ROW_UNITS, OwnScales, RowFormat, stored_format
from mla_jax.models.config import Config, row_widths
from mla_jax.runtime import checks
from mla_jax.runtime.stacking import one_layer
from mla_jax.runtime.types import Indices, Tensor
from pallas_kernels.common.cache_array import CacheArray, FieldPlace
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import megabytes, record, static, summary
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.scaled_rows import ScaledRow
from pallas_kernels.common.scaled_vectors import ScaledVector, ScalePages
from pallas_kernels.common.tile_math import round_up

Counts = TypeVar("Counts", Array, np.ndarray)


@record
class Cache:
    """A pytree from `init_cache` or `wrap_cache`. Ops donate it, and return its successor.

    Below, there are P pages of S tokens. In a stack, every array has one more axis in front.

    Attributes:
      arrays: in `"rows"` `[P, S, row]`, in `"packed"` `[P, S / packing, packing, row]`, and in
        `"transposed"` `[P, row, S]`; the last two pad the latent and the rope key to multiples of
        128. Each of those has an array of its own in `"split"`, `[P, S, width]`, and in `"nz"`,
        `[P, width / C0, S, C0]`. docs/cache.md has the bytes of `"fp8_ds_mla"`.
      scale: float32 `[]`: what 8-bit rows were divided by, or None.
      layout: one of those five names.
      widths: the latent's and the rope key's. V4's rows and an indexer's keys have one.
      rope_order: the config's.
      index_topk: the config's. Past it, a call must select.
      position_limit: how many positions the rows may have, under LongRoPE's short list.
      indexer: a sparse model's keys at the same slots, as a cache of `[P, S, index_head_dim]`, or
        packed beside packed rows. fp8 keys have a second array, of float32 scales `[P, S]`. With
        `index_kpool`, a page has a key for each pool.
      window_rows: the latest tokens' rows, in this layout, with a P and S of their own. With them,
        this is a V4 layer's whole state, and its own rows are the entries.
      tails: what the compressors keep of the last tokens in each of the window's pages, as a cache
        of float32 `[P, tokens kept, values and gates]`. With `index_kpool`, every token's indexer
        key and gates, at the same slots as its row.
      ends: int32 `[P]`: how far each page has been written. The tails have it, or else the window.
      compress_ratio: the tokens that a row pools if it is an entry, and otherwise 0.
      unscaled_channels: V4's rope channels, in `"fp8_ds_mla"`.
      learnable_sink: the config's. `paged_attention` then needs `sinks`.
    """

    arrays: tuple[Array, ...]
    scale: Annotated[Array, "*layers"] | None
    layout: str = static()
    widths: tuple[int, ...] = static()
    rope_order: str | None = static()
    index_topk: int | None = static(default=None)
    position_limit: int | None = static(default=None)
    indexer: "Cache | None" = None
    window_rows: "Cache | None" = None
    tails: "Cache | None" = None
    ends: Annotated[Array, "*layers pages"] | None = None
    compress_ratio: int = static(default=0)
    unscaled_channels: int = static(default=0)
    learnable_sink: bool = static(default=False)

    @property
    def dtype(self) -> np.dtype:
        """That of the array which holds the latent."""
        return self.arrays[0].dtype

    @property
    def num_layers(self) -> int | None:
        """None unless the cache is stacked."""
        shape = self.arrays[0].shape
        return shape[0] if len(shape) > array_rank(self.layout) else None

    @property
    def num_pages(self) -> int:
        """In each layer."""
        return self.arrays[0].shape[-array_rank(self.layout)]

    @property
    def page_size(self) -> int:
        """The slots of a page: tokens or, in a V4 layer's whole state, entries."""
        rows, pages = page_size_of(self.layout, self.arrays[0].shape), scale_pages_of(self)
        return rows if pages is None else pages.page_size(rows)

    def __repr__(self) -> str:
        arrays = ", ".join(map(summary, self.arrays))
        parts = "".join(f", {name}={part}" for name, part in parts_of(self).items())
        return f"Cache({self.layout!r}, {arrays}, {megabytes(self.arrays)}{parts})"


def parts_of(cache: Cache) -> dict[str, Cache]:
    """The caches inside it, by their fields."""
    parts = {"indexer": cache.indexer, "window_rows": cache.window_rows, "tails": cache.tails}
    return {name: part for name, part in parts.items() if part is not None}


def map_parts(function: Callable[[Cache], Cache], cache: Cache) -> Cache:
    """The cache, with `function` of each cache inside it."""
    parts = {name: function(part) for name, part in parts_of(cache).items()}
    return dataclasses.replace(
        cache,
        indexer=parts.get("indexer"),
        window_rows=parts.get("window_rows"),
        tails=parts.get("tails"),
    )


def own_layer(cache: Cache, layer: LayerIndex | None) -> LayerIndex | None:
    """A call's `layer` may index only its weights."""
    return None if cache.num_layers is None else layer


def count_rows(tokens: Counts, cache: Cache) -> Counts:
    """How many of the cache's rows a sequence of that many tokens has."""
    return tokens // cache.compress_ratio if cache.compress_ratio else tokens


def check_cache(cache: object) -> None:
    checks.instance("cache", cache, Cache, "init_cache or wrap_cache")


def check_two_arrays(**caches: Tensor | None) -> None:
    """For an op that takes two raw caches. Unlike donation's check, it sees NumPy and traces."""
    first, second = caches.values()
    if second is not None and first is second:
        raise ValueError(f"{' and '.join(caches)} are one array, expected two: both are donated")


def check_rows_fit(cache: Cache, config: Config) -> None:
    if cache.widths != row_widths(config):
        raise ValueError(
            f"cache holds rows of widths {cache.widths}, but weights give {row_widths(config)}: "
            "make the cache from weights.config"
        )
    if cache.rope_order != config.rope_order:
        raise ValueError(
            f"cache has rope_order={cache.rope_order!r}, but weights have {config.rope_order!r}: "
            "make the cache from weights.config"
        )
    if cache.position_limit != config.position_limit:
        raise ValueError(
            f"cache is for another list of LongRoPE's factors than weights, which have "
            f"use_long_factor={config.use_long_factor}: make it from weights.config, and prefill "
            "again"
        )


def host_slots(slots: Indices, cache: Cache) -> Tensor:
    check_cache(cache)
    size = f"the cache's {cache.num_pages} pages of {cache.page_size}"
    return checks.host_indices("slots", slots, cache.num_pages * cache.page_size, size)


def row_format_of(cache: Cache) -> RowFormat:
    return stored_format([array.dtype for array in cache.arrays])


def cache_arrays(cache: Cache) -> tuple[CacheArray, ...]:
    """Each array, with what the stages need to know of its layout."""
    token_axes, stacked = LAYOUTS[cache.layout].token_axes, cache.num_layers is not None
    if row_format_of(cache).own_scales is OwnScales.BY_TOKEN:
        codes, scales = cache.arrays
        return CacheArray(codes, token_axes, stacked), CacheArray(scales, (1,), stacked)
    return tuple(CacheArray(array, token_axes, stacked) for array in cache.arrays)


def scaled_row_of(cache: Cache) -> ScaledRow | ScaledVector | None:
    if cache.dtype not in SCALED_ROW_UNITS.values():
        return None
    if len(cache.widths) == 1:
        return ScaledVector(cache.widths[0], cache.unscaled_channels, cache.dtype)
    latent, rope = cache.widths
    return ScaledRow(latent, rope, cache.dtype)


def scale_pages_of(cache: Cache) -> ScalePages | None:
    row = scaled_row_of(cache)
    return row.pages if isinstance(row, ScaledVector) else None


def field_places(cache: Cache) -> tuple[FieldPlace, ...]:
    """Of a row with its own scales, these tell only the widths."""
    layout = LAYOUTS[cache.layout]
    places, start = [], 0
    for field, width in enumerate(stored_widths(cache.widths)):
        places.append(FieldPlace(0, start, width) if layout.joined else FieldPlace(field, 0, width))
        start += round_up(width, layout.align)
    return tuple(places)


def field_codecs(cache: Cache, layer: LayerIndex | None) -> tuple[Codec, ...]:
    scale = cache.scale
    if scale is not None and scale.ndim:
        scale = one_layer(scale, layer)
    return row_format_of(cache).codecs(len(stored_widths(cache.widths)), scale)
