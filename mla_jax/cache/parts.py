"""Which caches a layer's cache is made of. `init_cache` and `wrap_cache` bring their arrays."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.cache.row_formats import (
    ROW_FORMATS,
    OwnScales,
    RowFormat,
    check_scale_given,
    stored_format,
)
from mla_jax.cache.shapes import ArrayShape, array_shapes
from mla_jax.models.compressor import Pooling
from mla_jax.models.config import V4, Config, indexer_shape, row_widths
from mla_jax.runtime import checks
from mla_jax.runtime.types import BF16, F32, FLOATS, MAX_INT32, Scale

# A group of ratio 4 looks 7 tokens back, so this many leave room to reject 9 drafted ones.
_SHORT_TAIL = 16


@dataclasses.dataclass(frozen=True)
class Parts:
    config: Config
    row_format: RowFormat
    layout: str
    num_layers: int | None
    scale: Array | None
    # It takes the name of a part, and the shapes that its arrays must have.
    find_arrays: Callable[[str, list[ArrayShape]], tuple[Array, ...]]

    def rows(self, name: str, pages: int, page_size: int, packing: int | None) -> Cache:
        """The layer's own rows, its entries, or its window."""
        config, widths = self.config, row_widths(self.config)
        is_mixed = len(widths) == 1 and self.row_format.own_scales is OwnScales.BY_TILE
        rope = config.qk_rope_head_dim if is_mixed else 0
        shapes = array_shapes(self.row_format, self.layout, widths, pages, page_size, packing, rope)
        return Cache(
            self.find_arrays(name, shapes),
            # This is a copy, so that donating this cache never deletes another's scale.
            None if self.scale is None else jnp.array(self.scale, F32, copy=True),
            self.layout,
            widths,
            config.rope_order,
            index_topk=None if config.model_type == V4 else config.index_topk,
            position_limit=config.position_limit,
            unscaled_channels=rope,
            learnable_sink=config.learnable_sink,
        )

    def keys(self, key_format: RowFormat, rows: Cache) -> Cache:
        assert self.config.index_head_dim is not None
        widths = (self.config.index_head_dim,)
        layout = "packed" if self.layout == "packed" else "rows"
        pool = self.config.index_kpool or 0
        size, rest = divmod(rows.page_size, pool or 1)
        if rest:
            raise ValueError(
                f"page_size is {rows.page_size}, expected a multiple of index_kpool={pool}, so "
                "that no pool spans two pages"
            )
        shapes = array_shapes(key_format, layout, widths, rows.num_pages, size, None)
        arrays = self.find_arrays("indexer", shapes)
        return Cache(arrays, None, layout, widths, None, compress_ratio=pool)

    def join(self, rows: Cache, indexer: Cache | None, window_rows: Cache | None) -> Cache:
        if window_rows is None:
            tails = self._unpooled(rows, indexer) if indexer and indexer.compress_ratio else None
            return dataclasses.replace(rows, indexer=indexer, tails=tails)
        ratio = self.config.compress_ratio or 0
        if indexer is not None:
            indexer = dataclasses.replace(indexer, compress_ratio=ratio)
        return dataclasses.replace(
            rows,
            index_topk=self.config.index_topk,
            indexer=indexer,
            window_rows=window_rows if ratio else self._with_ends(window_rows),
            tails=self._with_ends(self._tails(window_rows)) if ratio else None,
            compress_ratio=ratio,
        )

    def _unpooled(self, rows: Cache, keys: Cache) -> Cache:
        """Every token's key and gates, so that a sequence can go on from any position."""
        floats = stored_format([keys.dtype if keys.dtype in FLOATS else BF16])
        widths = (*keys.widths, *keys.widths)
        shapes = array_shapes(floats, "rows", widths, rows.num_pages, rows.page_size, None)
        return Cache(self.find_arrays("tails", shapes), None, "rows", widths, None)

    def _with_ends(self, part: Cache) -> Cache:
        shape = ArrayShape({"pages": part.num_pages}, np.dtype(np.int32))
        (ends,) = self.find_arrays("ends", [shape])
        return dataclasses.replace(part, ends=ends)

    def _tails(self, window_rows: Cache) -> Cache:
        """A short group's tail keeps only the last tokens of each page, as a ring."""
        pooling, size = Pooling.of(self.config), window_rows.page_size
        if pooling.span <= _SHORT_TAIL // 2:
            size = min(size, _SHORT_TAIL)
        widths, floats = (pooling.row_width,), ROW_FORMATS["float32"]
        shapes = array_shapes(floats, "rows", widths, window_rows.num_pages, size, None)
        return Cache(self.find_arrays("tails", shapes), None, "rows", widths, None)


def check_has_window(name: str, config: Config) -> None:
    if config.model_type != V4:
        raise ValueError(f"{name} was given, but only V4 has a window, not {config.model_type}")


def check_has_keys(name: str, config: Config, window_rows: Cache | None) -> None:
    if indexer_shape(config) is None:
        raise ValueError(f"{name} was given, but config has no indexer of its own: drop it")
    if config.model_type == V4 and window_rows is None:
        raise ValueError(f"{name} was given, but only a V4 cache with a window has indexer keys")


def own_scale(scale: Scale | None, row_format: RowFormat, num_layers: int | None) -> Array | None:
    check_scale_given("scale", scale, row_format)
    if scale is None:
        return None
    values = jnp.asarray(checks.scale("scale", scale, (1, num_layers or 1)))
    return values.reshape(()) if num_layers is None else jnp.broadcast_to(values, (num_layers,))


def check_slot_count(name: str, slots: int, num_layers: int | None) -> None:
    if (total := slots * (num_layers or 1)) > MAX_INT32:
        over = "" if num_layers is None else f" over {num_layers} layers"
        raise ValueError(f"{name} is {total}{over}, expected at most {MAX_INT32}")
