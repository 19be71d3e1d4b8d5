"""`mla_preprocess` in NumPy, without a cache. Rows come back unrounded, for `write_cache`."""

from typing import NamedTuple

import numpy as np

from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights
from mla_jax.ops.qkv.reference import normalise, rotate_heads
from mla_jax.ops.quant_matmul.reference import f32, linear, matmul, rounded, saturate
from mla_jax.runtime.types import Tensor
from pallas_kernels.common.operands import Projection


class Preprocessed(NamedTuple):
    q_nope: np.ndarray
    q_rope: np.ndarray
    latent: np.ndarray
    k_rope: np.ndarray
    q_latent: np.ndarray


def mla_preprocess(
    x: Tensor, weights: Weights, cos: Tensor | None, sin: Tensor | None, *, absorbed: bool = True
) -> Preprocessed:
    assert isinstance(weights, MlaWeights)
    down, up, dtype, tokens = weights.down, weights.up, x.dtype, len(x)
    heads, nope, latent = up.absorb.shape

    def project(values: np.ndarray, projection: Projection) -> np.ndarray:
        return rounded(linear(values, projection, dtype), dtype)

    normed = normalise(f32(x), down.input_norm)
    q_latent = normed
    if down.q_down is not None:
        q_latent = normalise(project(normed, down.q_down), down.q_norm)
    kv = project(normed, down.kv_down)
    q_nope = project(q_latent, up.q_nope_up).reshape(tokens, heads, nope)
    q_rope = np.zeros((tokens, heads, kv.shape[1] - latent), np.float32)
    if up.q_rope_up is not None:
        q_rope = project(q_latent, up.q_rope_up).reshape(q_rope.shape)
    if absorbed:
        q_nope = f32(matmul(q_nope.transpose(1, 0, 2), up.absorb)).transpose(1, 0, 2)
    return Preprocessed(
        q_nope=q_nope.astype(dtype),
        q_rope=rotate_heads(q_rope, cos, sin, weights).astype(dtype),
        latent=normalise(kv[:, :latent], down.kv_norm),
        k_rope=rotate_heads(kv[:, None, latent:], cos, sin, weights)[:, 0],
        q_latent=q_latent.astype(dtype),
    )


def q_codes(q: Tensor, dtype: np.dtype, scale: float | None) -> tuple[np.ndarray, np.ndarray]:
    """A part of q as codes, and their scale. Without one, each head takes its own peak."""
    values, top = f32(q), np.float32(127 if dtype == np.int8 else 448)
    if scale is not None:
        return saturate(values * (1 / np.float32(scale)), dtype), f32(np.array(scale))
    amax = np.maximum(np.abs(values).max(axis=2, keepdims=True), np.float32(1e-12))
    return saturate(values * (top / amax), dtype), amax / top
