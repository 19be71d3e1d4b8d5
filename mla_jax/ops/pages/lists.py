"""The lists of pages that `export_pages` and `import_pages` take."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import P

from mla_jax.cache.cache import Cache, check_cache
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Split, count_shards
from mla_jax.runtime.types import Indices, Tensor


class PageLists(NamedTuple):
    pages: Tensor
    window_pages: Tensor | None


def host_lists(cache: Cache, pages: Indices | None, window_pages: Indices | None) -> PageLists:
    check_cache(cache)
    checks.alive("cache", cache)
    if cache.window_rows is None:
        if window_pages is not None:
            raise ValueError("window_pages was given, but only a V4 layer's state has a window")
        return PageLists(_host_list("pages", pages, cache), None)
    if window_pages is None:
        raise ValueError(
            "window_pages is missing: a V4 sequence cannot go on without its window, so pass its "
            "pages of cache.window_rows, or [] to move entries alone"
        )
    own = _host_list("pages", pages, cache) if cache.compress_ratio else np.zeros(0, np.int32)
    return PageLists(own, _host_list("window_pages", window_pages, cache.window_rows))


def split_lists(axes: MeshAxes, cache: Cache, lists: PageLists) -> list[Split]:
    """The lists count over all shares. Each gets them in its own numbers, with -1 for others'."""
    splits = [_by_share(axes, "pages", lists.pages, cache)]
    if lists.window_pages is not None and cache.window_rows is not None:
        splits.append(_by_share(axes, "window_pages", lists.window_pages, cache.window_rows))
    return splits


def _host_list(name: str, pages: Indices | None, cache: Cache) -> Tensor:
    if pages is None:
        raise TypeError(f"{name} is None, expected a list of pages")
    found = checks.host_indices(name, pages, cache.num_pages, "the cache's number of such pages")
    checks.array(name, found, pages=None)
    return found


def _by_share(axes: MeshAxes, name: str, pages: Tensor, cache: Cache) -> Split:
    shares = count_shards(axes, axes.data)
    size, xp = cache.num_pages // shares, np if isinstance(pages, np.ndarray) else jnp
    if xp is jnp:
        pages = checks.indices(name, pages)
    own = pages[None] - size * np.arange(shares, dtype=np.int32)[:, None]
    return Split(name, xp.where((own >= 0) & (own < size), own, -1).ravel(), P(axes.data))
