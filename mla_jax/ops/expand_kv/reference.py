"""`expand_kv` in NumPy."""

import numpy as np

from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights
from mla_jax.ops.quant_matmul.reference import f32, matmul
from mla_jax.runtime.types import Tensor


def expand_kv(latent: Tensor, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    assert isinstance(weights, MlaWeights) and weights.value_up is not None

    def expand(up: Tensor) -> np.ndarray:
        by_head = matmul(latent, np.asarray(up).transpose(0, 2, 1))
        return f32(by_head.transpose(1, 0, 2)).astype(latent.dtype)

    return expand(weights.up.absorb), expand(weights.value_up)
