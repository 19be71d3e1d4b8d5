"""`export_pages`."""

from typing import Annotated

from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.ops.pages.lists import host_lists
from mla_jax.ops.pages.steps import READ_PAGES, map_pages
from mla_jax.ops.pages.xla import PageOperands
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import Indices
from pallas_kernels.common.cache_array import CacheArray


def export_pages(
    cache: Cache,
    pages: Annotated[Indices, "pages"] | None,
    *,
    window_pages: Annotated[Indices, "window_pages"] | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Cache:
    """A copy of some pages of every layer, byte for byte, for `import_pages`. It runs on XLA.

    Args:
      cache: it is not donated.
      pages: int32 `[n]`, such as a sequence's row of the page table. A negative page gives zeros.
        Another that does not exist raises if it is on the host, and gives zeros otherwise. In V4
        these hold entries, and a layer with only a window ignores them.
      window_pages: for a V4 layer's whole state, the same for the pages of its window.
      implementation: None or `"xla"`.
      interpret: as for the other ops; there is no kernel to interpret.

    Returns:
      A `Cache` of those pages in that order, with their scales, indexer keys and tails.
      `jax.device_get` brings it to the host.

    Raises:
      ValueError: a shape is wrong; a page on the host does not exist; `window_pages` is missing for
        a cache with a window, or given for another; the cache was donated; or a kernel is named.
      TypeError: an argument has the wrong type or dtype.
    """
    lists = host_lists(cache, pages, window_pages)
    return _OP(Request(implementation, bool(interpret)), cache=cache, **lists._asdict())


def _export_pages(
    dispatcher: Dispatcher, cache: Cache, pages: Array, window_pages: Array | None
) -> Cache:
    def take(cache: Cache, pages: Array, in_window: bool) -> Cache:
        def read(array: CacheArray) -> Array:
            return dispatcher.run(READ_PAGES, PageOperands(array, pages))

        return map_pages(read, cache, in_window=in_window)

    if cache.num_pages:
        cache = take(cache, checks.indices("pages", pages), in_window=False)
    if window_pages is not None:
        cache = take(cache, checks.indices("window_pages", window_pages), in_window=True)
    return cache


_OP = Op(_export_pages)
