"""`copy_pages` in NumPy."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.ops.write_cache.reference import with_arrays
from mla_jax.runtime.types import Indices


def copy_pages(cache: Cache, sources: Indices, targets: Indices, in_window: bool = False) -> Cache:
    def copy_part(part: Cache | None) -> Cache | None:
        return None if part is None else copy_pages(part, sources, targets)

    if in_window:
        window_rows, tails = copy_part(cache.window_rows), copy_part(cache.tails)
        return dataclasses.replace(cache, window_rows=window_rows, tails=tails)
    originals = [np.asarray(array) for array in (*cache.arrays, cache.ends) if array is not None]
    arrays = [array.copy() for array in originals]
    layers = () if cache.num_layers is None else (slice(None),)
    for array, before in zip(arrays, originals, strict=True):
        for source, target in zip(np.asarray(sources), np.asarray(targets), strict=True):
            if 0 <= source < cache.num_pages and 0 <= target < cache.num_pages:
                array[*layers, target] = before[*layers, source]
    indexer = copy_part(cache.indexer)
    if cache.window_rows is None:
        cache = dataclasses.replace(cache, tails=copy_part(cache.tails))
    ends = None if cache.ends is None else jnp.asarray(arrays.pop())
    return dataclasses.replace(with_arrays(cache, arrays), indexer=indexer, ends=ends)
