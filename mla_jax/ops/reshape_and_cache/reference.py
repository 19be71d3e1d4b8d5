"""`reshape_and_cache` in NumPy."""

import numpy as np

from mla_jax.ops.write_cache.reference import write_rows
from mla_jax.runtime.types import Indices, Tensor


def reshape_and_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Indices,
    *,
    layout: str,
) -> tuple[np.ndarray, np.ndarray | None]:
    def written(source: Tensor, cache: Tensor) -> np.ndarray:
        copy, block_size = np.array(cache), cache.shape[2 if layout == "nz" else 1]
        write_rows(copy, layout, block_size, np.asarray(source), slot_mapping)
        return copy

    if value is None or value_cache is None:
        return written(key, key_cache), None
    return written(key, key_cache), written(value, value_cache)
