"""What a caller sees of a prepared batch, in NumPy."""

import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.ops.paged_attention.reference import locate
from mla_jax.runtime.types import Indices


def prepare_batch(
    tokens: int, cache: Cache, page_table: Indices, kv_lens: Indices, cu_q_lens: Indices
) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the slots. In V4, the table is the window's."""
    return locate(tokens, cache.window_rows or cache, page_table, kv_lens, cu_q_lens)
