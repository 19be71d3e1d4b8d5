"""`import_pages` in NumPy, for one layer without a window: it decodes rows, and encodes them."""

import dataclasses

import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.ops.read_cache.reference import read_cache
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.runtime.types import Indices


def import_pages(cache: Cache, part: Cache, pages: Indices) -> Cache:
    rows = np.arange(part.num_pages * part.page_size)
    own_pages = np.asarray(pages)[rows // cache.page_size]
    slots = np.where(own_pages < 0, -1, own_pages * cache.page_size + rows % cache.page_size)
    written = write_cache(cache, *read_cache(part, rows), slots)
    if cache.indexer is None or part.indexer is None:
        return written
    keys = import_pages(cache.indexer, part.indexer, pages)
    tails = cache.tails and part.tails and import_pages(cache.tails, part.tails, pages)
    return dataclasses.replace(written, indexer=keys, tails=tails)
