"""`merge_attention` in NumPy."""

import numpy as np

from mla_jax.ops.quant_matmul.reference import f32
from mla_jax.runtime.types import Tensor


def merge_attention(out: Tensor, lse: Tensor) -> tuple[np.ndarray, np.ndarray]:
    outs, lses = f32(out), np.asarray(lse, np.float64)
    merged, total = np.zeros(outs.shape[1:], np.float32), np.full(lses.shape[1:], -np.inf)
    for token, head in np.ndindex(total.shape):
        if (has_keys := lses[:, token, head] != -np.inf).any():
            own = lses[has_keys, token, head]
            odds = np.exp(own - own.max())
            merged[token, head] = odds @ outs[has_keys, token, head] / odds.sum()
            total[token, head] = own.max() + np.log(odds.sum())
    return merged.astype(out.dtype), f32(total)
