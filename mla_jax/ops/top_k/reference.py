"""`top_k` in NumPy: a stable sort of each row."""

import numpy as np

from mla_jax.runtime.types import Indices, Tensor


def top_k(scores: Tensor, k: int, lengths: Indices | None = None) -> np.ndarray:
    positions = np.full((len(scores), k), -1, np.int32)
    for token, row in enumerate(np.asarray(scores).astype(np.float32)):
        seen = row if lengths is None else row[: max(np.asarray(lengths)[token], 0)]
        best = np.argsort(np.where(np.isnan(seen), np.inf, -seen), kind="stable")[:k]
        positions[token, : len(best)] = np.sort(best)
    return positions
