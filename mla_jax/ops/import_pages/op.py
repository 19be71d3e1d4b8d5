"""`import_pages`."""

from typing import Annotated

import jax
from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.ops.import_pages.fit import check_part
from mla_jax.ops.import_pages.steps import import_rows, import_window
from mla_jax.ops.pages.lists import host_lists
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import Indices


def import_pages(
    cache: Cache,
    part: Cache,
    pages: Annotated[Indices, "pages"] | None,
    *,
    window_pages: Annotated[Indices, "window_pages"] | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Cache:
    """Writes a part's rows into pages of every layer, in place. `cache` is donated. It runs on XLA.

    Codes move as they are, with their scales, indexer keys and tails.

    Args:
      cache: from `init_cache` or `wrap_cache`.
      part: from `export_pages`, on any device or on the host. It may have another layout and page
        size. Its row format, scale, widths, layers and RoPE order must be the cache's.
      pages: int32 `[n]`: the pages that the part's rows fill, in order. Rows past its end are left
        alone. A negative page is skipped, and of equal pages the last wins. Another that does not
        exist raises if it is on the host, and is skipped otherwise. In V4 these hold entries, and
        a layer with only a window ignores them.
      window_pages: for a V4 layer's whole state, the same for the pages of its window. A page that
        the part does not fill from its first position counts as never written.
      implementation: None or `"xla"`.
      interpret: as for the other ops; there is no kernel to interpret.

    Returns:
      The cache with those rows, in the shapes that it had.

    Raises:
      ValueError: the part does not suit the cache; a list is too short for it, or has a page on
        the host that does not exist; `window_pages` is missing for a cache with a window, or given
        for another; the cache cannot be donated; or a kernel is named.
      TypeError: an argument has the wrong type or dtype.
    """
    lists = host_lists(cache, pages, window_pages)
    check_part(cache, part, lists)
    part = jax.tree.map(lambda array: _beside(array, cache.arrays[0]), part)
    return _OP(Request(implementation, bool(interpret)), cache=cache, part=part, **lists._asdict())


def _beside(array: Array, target: Array) -> Array:
    """`jit` moves only the arrays that are committed to no device."""
    if not (checks.is_on_device(array) and checks.is_on_device(target) and array.committed):
        return array
    if isinstance(sharding := target.sharding, jax.NamedSharding):
        return jax.device_put(array, jax.NamedSharding(sharding.mesh, jax.P()))
    return jax.device_put(array, sharding)


def _import_pages(
    dispatcher: Dispatcher, cache: Cache, part: Cache, pages: Array, window_pages: Array | None
) -> Cache:
    def run(cache: Cache, part: Cache, pages: Array, window_pages: Array | None) -> Cache:
        cache = import_rows(dispatcher, cache, part, checks.indices("pages", pages))
        if window_pages is None:
            return cache
        return import_window(dispatcher, cache, part, checks.indices("window_pages", window_pages))

    return partitioned_by_xla(run, specs_of(cache), cache, part, pages, window_pages)


_OP = Op(_import_pages, donated=("cache",))
