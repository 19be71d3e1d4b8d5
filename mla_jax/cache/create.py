"""`init_cache`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.cache.cache import Cache
from mla_jax.cache.parts import Parts, check_has_keys, check_has_window, check_slot_count, own_scale
from mla_jax.cache.row_formats import FP8_KEYS, RowFormat, requested_format, stored_format
from mla_jax.cache.shapes import ArrayShape, check_layout
from mla_jax.models.config import V4, Config, check_config, indexer_shape
from mla_jax.runtime import checks
from mla_jax.runtime.target import find_target
from mla_jax.runtime.types import F32, FLOATS, FP8, Scale
from pallas_kernels.common.records import nbytes
from pallas_kernels.common.types import placeholder


def init_cache(
    config: Config,
    num_pages: int,
    page_size: int = 128,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    layout: str | None = None,
    packing: int | None = None,
    scale: Scale | None = None,
    num_layers: int | None = None,
    indexer_dtype: DTypeLike | None = None,
    window_pages: int | None = None,
    window_page_size: int = 128,
) -> Cache:
    """A zeroed cache of `num_pages * page_size` slots.

    Args:
      config: the layer whose rows it holds. If it has an indexer, `cache.indexer` has its keys.
      num_pages: how many pages.
      page_size: tokens a page, which must be a multiple of any `config.index_kpool`.
      dtype: bfloat16, float16, float32, float8_e4m3fn, int8 with the rope key in bfloat16, or
        `"fp8_ds_mla"`, whose rows carry their own scales.
      layout: `"packed"` (the default on TPU), `"rows"` (elsewhere), `"transposed"`, `"split"`
        (the default for int8) or `"nz"`.
      packing: tokens a group in `"packed"`. By default, as many as share a 32-bit word and
        divide a page.
      scale: required for float8_e4m3fn and int8, which store `value / scale`. One value, or one a
        layer.
      num_layers: adds a leading axis, which ops index with `layer=`.
      indexer_dtype: of the indexer's keys: a float, or float8_e4m3fn with a scale for each key. By
        default that of `dtype`, and float8_e4m3fn beside any 8-bit rows.
      window_pages: makes a V4 layer's whole state, with that many pages in `cache.window_rows`.
        Then `num_pages` and `page_size` count its entries. A layer with only a window ignores both.
      window_page_size: tokens a page of the window.

    Returns:
      A `Cache` on the default device. Its class lists the shapes of each layout.

    Raises:
      ValueError: a count, `layout` or `scale` is wrong or missing; an option does not suit the
        layout, the dtype or the config; or the cache would pass 2**31 - 1 slots, or the device's
        memory.
      TypeError: `config` or `scale` has the wrong type, or a dtype is not among those listed.
    """
    check_config(config)
    row_format = requested_format("dtype", dtype)
    has_no_rows = window_pages is not None and config.compress_ratio == 0
    num_pages = checks.count("num_pages", num_pages, may_be_zero=has_no_rows)
    page_size = checks.count("page_size", page_size)
    if num_layers is not None:
        num_layers = checks.count("num_layers", num_layers)
    if layout is None:
        layout = _default_layout(row_format, has_packing=packing is not None)
    check_layout(layout, row_format)
    if packing is not None:
        if layout != "packed":
            raise ValueError(f'packing was given with {layout=}, but only "packed" has one')
        packing = checks.count("packing", packing)

    def placeholders(name: str, shapes: list[ArrayShape]) -> tuple[Array, ...]:
        layers = () if num_layers is None else (num_layers,)
        return tuple(placeholder((*layers, *dims.values()), kind) for dims, kind in shapes)

    scales = own_scale(scale, row_format, num_layers)
    parts = Parts(config, row_format, layout, num_layers, scales, placeholders)
    asked, window_rows, indexer = f"num_pages is {num_pages}", None, None
    if window_pages is not None:
        check_has_window("window_pages", config)
        window_pages = checks.count("window_pages", window_pages)
        window_page_size = checks.count("window_page_size", window_page_size)
        asked += f" and window_pages {window_pages}"
        check_slot_count(
            "window_pages * window_page_size", window_pages * window_page_size, num_layers
        )
        window_rows = parts.rows("window_rows", window_pages, window_page_size, packing)
    if has_no_rows:
        num_pages, page_size = 0, window_page_size
    check_slot_count("num_pages * page_size", num_pages * page_size, num_layers)
    rows = parts.rows("arrays", num_pages, page_size, packing)
    is_whole_state = config.model_type != V4 or window_rows is not None
    if indexer_dtype is not None or (indexer_shape(config) is not None and is_whole_state):
        check_has_keys("indexer_dtype", config, window_rows)
        indexer = parts.keys(_key_format(indexer_dtype, row_format), rows)
    shapes = parts.join(rows, indexer, window_rows)
    _check_memory(asked, nbytes(shapes))
    return jax.tree.map(_zeros_unless_given, shapes)


def _zeros_unless_given(leaf: Array) -> Array:
    """Only the scales have values yet."""
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _default_layout(row_format: RowFormat, *, has_packing: bool) -> str:
    if not row_format.has_one_dtype and row_format.own_scales is None:
        return "split"
    return "packed" if has_packing or find_target(()).platform == "tpu" else "rows"


def _key_format(dtype: DTypeLike | None, row_format: RowFormat) -> RowFormat:
    chosen = row_format.latent.dtype
    if dtype is not None:
        chosen = checks.dtype("indexer_dtype", dtype, (*FLOATS, FP8))
    return stored_format([chosen]) if chosen in FLOATS else FP8_KEYS


def _check_memory(asked: str, needed: int) -> None:
    """A host would otherwise swap, or kill the process, while it fills the cache with zeros."""
    probe = jnp.negative(np.ones(1, F32))
    if checks.is_traced(probe) or len(probe.devices()) > 1:
        return
    (device,) = probe.devices()
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if limit and needed > limit:
        raise ValueError(
            f"{asked}, which takes {needed / 1e9:,.1f} GB, expected at most the "
            f"device's {limit / 1e9:,.1f} GB. Parallel.init_cache spreads pages over a mesh"
        )
