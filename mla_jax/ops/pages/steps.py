"""The stages that move whole pages, and the arrays of a cache that go by its pages."""

import dataclasses
from collections.abc import Callable

from jax import Array

from mla_jax.cache.cache import Cache, cache_arrays
from mla_jax.ops.pages import xla
from mla_jax.ops.pages.xla import PageOperands
from mla_jax.runtime.stages import Stage
from pallas_kernels.common.cache_array import CacheArray

READ_PAGES: Stage[PageOperands, Array] = Stage(
    name="read_pages", count_tokens=lambda operands: len(operands.pages), xla=xla.read_pages
)
WRITE_PAGES: Stage[PageOperands, Array] = Stage(
    name="write_pages", count_tokens=READ_PAGES.count_tokens, xla=xla.write_pages
)


def paged_arrays(cache: Cache) -> list[CacheArray]:
    """Its own arrays, and then any `ends`, as pages of one token."""
    arrays = list(cache_arrays(cache))
    if cache.ends is not None:
        arrays.append(CacheArray(cache.ends[..., None], (1,), cache.num_layers is not None))
    return arrays


def with_paged_arrays(cache: Cache, arrays: list[Array]) -> Cache:
    """The reverse."""
    ends = None if cache.ends is None else arrays[-1][..., 0]
    return dataclasses.replace(cache, arrays=tuple(arrays[: len(cache.arrays)]), ends=ends)


def map_pages(function: Callable[[CacheArray], Array], cache: Cache, *, in_window: bool) -> Cache:
    """Replaces each array that goes by the window's pages, or else by the cache's own."""

    def replace(own: Cache) -> Cache:
        return with_paged_arrays(own, list(map(function, paged_arrays(own))))

    def replace_part(part: Cache | None) -> Cache | None:
        return None if part is None else replace(part)

    if in_window == (cache.window_rows is not None):  # Tails go by a window, if there is one.
        cache = dataclasses.replace(cache, tails=replace_part(cache.tails))
    if in_window:
        return dataclasses.replace(cache, window_rows=replace_part(cache.window_rows))
    return dataclasses.replace(replace(cache), indexer=replace_part(cache.indexer))
