"""Gives a part the form of a cache, and writes it, for arguments that have been checked."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.cache import Cache, cache_arrays, scaled_row_of
from mla_jax.cache.raw_fields import NAN_BITS, to_pages, to_raw_fields
from mla_jax.ops.import_pages.fit import count_targets
from mla_jax.ops.import_pages.window import Window, recut_window
from mla_jax.ops.pages.steps import READ_PAGES, WRITE_PAGES, paged_arrays, with_paged_arrays
from mla_jax.ops.pages.xla import PageOperands
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import INT8
from pallas_kernels.common.tile_math import to_bits

Layer = TypeVar("Layer")
Result = TypeVar("Result")


def import_rows(dispatcher: Dispatcher, cache: Cache, part: Cache, pages: Array) -> Cache:
    """The cache's own arrays and ends, and those of its indexer, with what that pools."""
    if part.num_pages == 0:
        return cache
    pages = pages[: count_targets(part, cache)]
    arrays = list(part.arrays)
    if _form(part) != _form(cache):
        arrays = _recut(dispatcher, cache, part, pages)
    cache = _write(dispatcher, cache, part, pages, arrays, part.ends)
    if cache.indexer is None or part.indexer is None:
        return cache
    keys = import_rows(dispatcher, cache.indexer, part.indexer, pages)
    if cache.window_rows is None and cache.tails is not None and part.tails is not None:
        tails = import_rows(dispatcher, cache.tails, part.tails, pages)
        cache = dataclasses.replace(cache, tails=tails)
    return dataclasses.replace(cache, indexer=keys)


def import_window(dispatcher: Dispatcher, cache: Cache, part: Cache, pages: Array) -> Cache:
    """V4's window, with its tails."""
    assert cache.window_rows is not None and part.window_rows is not None
    rows, tails = cache.window_rows, cache.tails
    if part.window_rows.page_size == rows.page_size or part.window_rows.num_pages == 0:
        rows = import_rows(dispatcher, rows, part.window_rows, pages)
        if tails is not None and part.tails is not None:
            tails = import_rows(dispatcher, tails, part.tails, pages)
        return dataclasses.replace(cache, window_rows=rows, tails=tails)

    pages, ends = (
        pages[: count_targets(part.window_rows, rows)],
        (part.tails or part.window_rows).ends,
    )
    assert ends is not None
    old = Window(list(part.window_rows.arrays), list(part.tails.arrays) if part.tails else [], ends)
    new = _in_each_layer(lambda own: recut_window(own, part, cache), old, cache, dispatcher.target)
    rows = _write(dispatcher, rows, part.window_rows, pages, new.rows, new.ends)
    if tails is not None and part.tails is not None:
        tails = _write(dispatcher, tails, part.tails, pages, new.tails, new.ends)
    return dataclasses.replace(cache, window_rows=rows, tails=tails)


def _form(cache: Cache) -> tuple[object, ...]:
    return cache.layout, [array.shape[1:] for array in cache_arrays(cache)]


def _in_each_layer(
    function: Callable[[Layer], Result], layers: Layer, cache: Cache, target: Target
) -> Result:
    if cache.num_layers is None:
        return function(layers)
    if target.platform == "cpu" and scaled_row_of(cache) is not None:
        return lax.map(function, layers)  # A CPU takes these apart in five times their memory.
    return jax.vmap(function)(layers)


def _recut(dispatcher: Dispatcher, cache: Cache, part: Cache, pages: Array) -> list[Array]:
    """Where the part ends within a page, the rest of that page keeps its rows."""
    filled, last_page = part.num_pages * part.page_size % cache.page_size, []
    if filled:
        reads = (PageOperands(array, pages[-1:]) for array in cache_arrays(cache))
        last_page = [dispatcher.run(READ_PAGES, read) for read in reads]

    def recut(layer: tuple[Sequence[Array], Sequence[Array]]) -> list[Array]:
        arrays, last_page = layer
        fields = to_raw_fields(part, arrays)
        if filled:
            pairs = zip(fields, to_raw_fields(cache, last_page), strict=True)
            fields = [jnp.concatenate([new, old[filled:]]) for new, old in pairs]
        return to_pages(cache, fields)

    return _in_each_layer(recut, (part.arrays, last_page), cache, dispatcher.target)


def _write(
    dispatcher: Dispatcher,
    cache: Cache,
    part: Cache,
    pages: Array,
    arrays: list[Array],
    ends: Array | None,
) -> Cache:
    """`arrays` and `ends` have the part's pages, in the cache's form."""
    if cache.scale is not None:
        is_alike = jnp.all(part.scale == cache.scale)
        arrays = [_nan_unless(is_alike, array) for array in arrays]
        if all(array.dtype == INT8 for array in arrays):  # No code of theirs is NaN.
            cache = dataclasses.replace(cache, scale=_nan_unless(is_alike, cache.scale))
    if cache.ends is not None and ends is not None:
        arrays = [*arrays, ends[..., None]]
    writes = zip(paged_arrays(cache), arrays, strict=True)
    written = [dispatcher.run(WRITE_PAGES, PageOperands(own, pages, new)) for own, new in writes]
    return with_paged_arrays(cache, written)


def _nan_unless(condition: Array, values: Array) -> Array:
    return lax.bitcast_convert_type(jnp.where(condition, to_bits(values), NAN_BITS), values.dtype)
