"""`mla_prolog` in NumPy, without a cache. Rows come back unrounded, for `write_cache`."""

from typing import NamedTuple

import numpy as np

from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights
from mla_jax.ops.qkv.reference import normalise, rotate_heads
from mla_jax.ops.quant_matmul.reference import apply, f32, linear, rounded, take_input
from mla_jax.runtime.types import Tensor
from pallas_kernels.common.operands import Norm


class Prologued(NamedTuple):
    q: np.ndarray
    kv: np.ndarray
    qr: np.ndarray
    qr_scale: np.ndarray | None
    q_latent: np.ndarray  # float32, before it became qr


def mla_prolog(
    x: Tensor, weights: Weights, cos: Tensor | None, sin: Tensor | None, qr: Tensor | None = None
) -> Prologued:
    """Given `qr`, q is made from those codes: one that lies on a tie may round either way."""
    assert isinstance(weights, V4Weights)
    down, q_up, dtype = weights.down, weights.up.q_up, x.dtype
    assert down.q_down is not None and down.kv_norm is not None

    def rotate_end(values: np.ndarray) -> np.ndarray:
        if cos is not None:
            end = values[..., values.shape[-1] - cos.shape[1] :]
            end[...] = rotate_heads(rounded(end, dtype), cos, sin, weights)
        return values

    normed = normalise(f32(x), down.input_norm)
    kv = normalise(linear(normed, down.kv_down, dtype), down.kv_norm)
    q_latent = normalise(linear(normed, down.q_down, dtype), down.q_norm)
    own_qr, qr_scale = take_input(q_latent, q_up, dtype)
    q = apply(own_qr if qr is None else np.asarray(qr), qr_scale, q_up)
    q = normalise(q.reshape(len(x), q.shape[1] // kv.shape[1], kv.shape[1]), Norm(down.kv_norm.eps))
    kv = rotate_end(kv[:, None])[:, 0]
    return Prologued(rotate_end(q).astype(dtype), kv, own_qr, qr_scale, q_latent)
