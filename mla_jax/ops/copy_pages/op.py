"""`copy_pages`."""

from typing import Annotated

import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache, check_cache
from mla_jax.ops.copy_pages import xla
from mla_jax.ops.copy_pages.xla import CopyOperands
from mla_jax.ops.pages.steps import map_pages
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import MAX_INT32, Indices, Tensor
from pallas_kernels.common.cache_array import CacheArray

COPY_PAGES: Stage[CopyOperands, Array] = Stage(
    name="copy_pages", count_tokens=lambda operands: len(operands.sources), xla=xla.copy_pages
)


def copy_pages(
    cache: Cache,
    sources: Annotated[Indices, "pairs"],
    targets: Annotated[Indices, "pairs"],
    *,
    in_window: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
) -> Cache:
    """Copies whole pages in place, byte for byte, in every layer. `cache` is donated.

    This is what forks a sequence, or compacts a cache. Indexer keys go with their pages. All
    sources are read before any target is written, so pages may swap. It always runs on XLA.

    Args:
      cache: from `init_cache` or `wrap_cache`.
      sources: int32 `[n]`: the pages to read.
      targets: int32 `[n]`: where each goes. A negative target is skipped, and of equal targets the
        last wins. Another page that does not exist raises if it is on the host, and is skipped
        otherwise.
      in_window: whether they are pages of a V4 layer's window, with their tails, or of its entries.
        A layer with only a window has no entries, so there is then nothing to copy.
      implementation: None or `"xla"`.
      interpret: as for the other ops; there is no kernel to interpret.

    Returns:
      The cache with the copies, in the shapes that it had.

    Raises:
      ValueError: a shape is wrong; a page on the host does not exist; the cache cannot be donated,
        or with `in_window` has no window; or a kernel is named.
      TypeError: an argument has the wrong type or dtype.
    """
    check_cache(cache)
    sources, targets = host_pages(sources, targets, cache, in_window)
    request = Request(implementation, bool(interpret))
    return _OP(request, cache=cache, sources=sources, targets=targets, in_window=bool(in_window))


def host_pages(
    sources: Indices, targets: Indices, cache: Cache, in_window: bool
) -> tuple[Tensor, Tensor]:
    num_pages = cache.num_pages or MAX_INT32
    if in_window:
        if cache.window_rows is None:
            raise ValueError("in_window is True, but cache has none: it is made with window_pages=")
        num_pages = cache.window_rows.num_pages
    sources = checks.host_indices("sources", sources, num_pages, "the cache's number of pages")
    targets = checks.host_indices("targets", targets, num_pages, "the cache's number of pages")
    checks.array("sources", sources, pages=None)
    checks.array("targets", targets, pages=sources.shape[0])
    if isinstance(sources, np.ndarray) and isinstance(targets, np.ndarray):
        lacks_source = (sources < 0) & (targets >= 0)
        if lacks_source.any():
            at = lacks_source.argmax()
            raise ValueError(
                f"sources[{at}] is {sources[at]}, expected 0 to {num_pages - 1}, since "
                f"targets[{at}] is {targets[at]}. Only a negative target skips a pair"
            )
    return sources, targets


def _copy_pages(
    dispatcher: Dispatcher, cache: Cache, sources: Array, targets: Array, in_window: bool
) -> Cache:
    sources, targets = checks.indices("sources", sources), checks.indices("targets", targets)

    def copy(array: CacheArray) -> Array:
        return dispatcher.run(COPY_PAGES, CopyOperands(array, sources, targets))

    return map_pages(copy, cache, in_window=in_window)


_OP = Op(_copy_pages, donated=("cache",), static=("in_window",))
