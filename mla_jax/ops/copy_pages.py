"""`copy_pages`."""

import dataclasses
from typing import Any

import numpy as np

from mla_jax import checks
from mla_jax.backends import Backend, Xla
from mla_jax.cache import Cache, check_cache, planes
from mla_jax.dispatch import Op
from mla_jax.xla.page_copy import copy_plane_pages
from pallas_kernels.operands import Unsupported


def copy_pages(
    cache: Cache,
    sources: Any,
    targets: Any,
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> Cache:
    """Copies whole pages in place, byte for byte, in every layer. `cache` is donated.

    This is what forks a sequence, or compacts a cache. All sources are read before any target is
    written, so pages may swap. It always runs on XLA.

    Args:
      cache: from `init_cache` or `wrap_cache`.
      sources: int32 `[n]`: the pages to read.
      targets: int32 `[n]`: where each goes. A negative target is skipped, and of equal targets the
        last wins. Any other page that does not exist raises if it is on the host, and is skipped
        otherwise.
      implementation: None or `"xla"`.
      interpret: as for the other ops; there is no kernel to interpret.
    """
    check_cache(cache)
    sources, targets = host_pages(sources, targets, cache.num_pages)
    return _OP(implementation, interpret, cache=cache, sources=sources, targets=targets)


def host_pages(sources: Any, targets: Any, num_pages: int) -> tuple[Any, Any]:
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


def _copy_pages(backend: Backend, cache: Cache, sources: Any, targets: Any) -> Cache:
    if not isinstance(backend, Xla):
        raise Unsupported("copy_pages moves whole pages, and has no kernel")
    sources, targets = checks.indices("sources", sources), checks.indices("targets", targets)
    arrays = (copy_plane_pages(plane, sources, targets, backend.target) for plane in planes(cache))
    return dataclasses.replace(cache, arrays=tuple(arrays))


_OP = Op(_copy_pages, donated=("cache",))
