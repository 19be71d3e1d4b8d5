"""`export_pages` in NumPy."""

import dataclasses

import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.runtime.types import Indices, Tensor


def export_pages(cache: Cache, pages: Indices, window_pages: Indices = ()) -> Cache:
    def take(array: Tensor) -> np.ndarray:
        by_page = np.asarray(array) if cache.num_layers is None else np.swapaxes(array, 0, 1)
        found = np.zeros((len(pages) if len(by_page) else 0, *by_page.shape[1:]), array.dtype)
        for index, page in enumerate(np.asarray(pages).tolist()):
            if 0 <= page < len(by_page):
                found[index] = by_page[page]
        return found if cache.num_layers is None else found.swapaxes(0, 1)

    parts = {"indexer": pages, "window_rows": window_pages, "tails": window_pages}
    changes = {
        name: export_pages(part, own)
        for name, own in parts.items()
        if (part := getattr(cache, name)) is not None
    }
    ends = None if cache.ends is None else take(cache.ends)
    arrays = tuple(map(take, cache.arrays))
    return dataclasses.replace(cache, arrays=arrays, ends=ends, **changes)  # type: ignore[arg-type]
