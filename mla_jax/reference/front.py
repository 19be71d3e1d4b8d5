"""Preprocess and prolog, without a cache. Rows come back unrounded, for `write_cache` to store."""

from typing import Any, NamedTuple

import numpy as np

from mla_jax.reference.linear import (
    apply,
    f32,
    linear,
    matmul,
    rounded,
    saturate,
    take_input,
    unrounded_codes,
)
from mla_jax.weights import Weights
from pallas_kernels.operands import Norm

# Norming and scaling a value take several float32 roundings, and a GPU's division is approximate.
_FLOAT32_NOISE = 1e-6


class Preprocessed(NamedTuple):
    q_nope: np.ndarray
    q_rope: np.ndarray
    latent: np.ndarray
    k_rope: np.ndarray
    q_latent: np.ndarray


class Prologued(NamedTuple):
    q: np.ndarray
    kv: np.ndarray
    qr: np.ndarray
    qr_scale: np.ndarray | None
    q_latent: np.ndarray  # float32, before it became qr


def mla_preprocess(x: Any, weights: Weights, cos: Any, sin: Any) -> Preprocessed:
    front, dtype, tokens = weights.front, x.dtype, len(x)
    assert front.absorb is not None and front.q_rope_up is not None
    heads, nope, latent = front.absorb.shape

    def project(values: np.ndarray, projection: Any) -> np.ndarray:
        return rounded(linear(values, projection, dtype), dtype)

    normed = _norm(f32(x), front.input_norm)
    q_latent = normed
    if front.q_down is not None:
        q_latent = _norm(project(normed, front.q_down), front.q_norm)
    kv = project(normed, front.kv_down)
    q_nope = project(q_latent, front.q_up).reshape(tokens, heads, nope)
    q_rope = project(q_latent, front.q_rope_up).reshape(tokens, heads, kv.shape[1] - latent)
    absorbed = f32(matmul(q_nope.transpose(1, 0, 2), front.absorb)).transpose(1, 0, 2)
    return Preprocessed(
        q_nope=absorbed.astype(dtype),
        q_rope=_rotate(q_rope, cos, sin, weights).astype(dtype),
        latent=_norm(kv[:, :latent], front.kv_norm),
        k_rope=_rotate(kv[:, None, latent:], cos, sin, weights)[:, 0],
        q_latent=q_latent.astype(dtype),
    )


def mla_prolog(x: Any, weights: Weights, cos: Any, sin: Any, qr: Any = None) -> Prologued:
    """Given `qr`, q is made from those codes: one that lies on a tie may round either way."""
    front, dtype = weights.front, x.dtype
    assert front.q_down is not None

    def rotate_end(values: np.ndarray) -> np.ndarray:
        if cos is not None:
            end = values[..., -cos.shape[1] :]
            end[...] = _rotate(rounded(end, dtype), cos, sin, weights)
        return values

    normed = _norm(f32(x), front.input_norm)
    kv = _norm(linear(normed, front.kv_down, dtype), front.kv_norm)
    q_latent = _norm(linear(normed, front.q_down, dtype), front.q_norm)
    own_qr, qr_scale = take_input(q_latent, front.q_up, dtype)
    q = apply(own_qr if qr is None else np.asarray(qr), qr_scale, front.q_up)
    q = _norm(q.reshape(len(x), q.shape[1] // kv.shape[1], kv.shape[1]), Norm(front.kv_norm.eps))
    kv = rotate_end(kv[:, None])[:, 0]
    return Prologued(rotate_end(q).astype(dtype), kv, own_qr, qr_scale, q_latent)


def input_ties(x: Any, weights: Weights) -> np.ndarray:
    """For each value of x, whether float32's last bits decide its 8-bit code."""
    if (quantizer := weights.front.kv_down.quantizer) is None:
        return np.zeros(x.shape, bool)
    codes, _ = unrounded_codes(_norm(f32(x), weights.front.input_norm), quantizer)
    low = saturate(codes * (1 - _FLOAT32_NOISE), quantizer.dtype)
    high = saturate(codes * (1 + _FLOAT32_NOISE), quantizer.dtype)
    return low != high


def _norm(values: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return values
    power = np.square(values, dtype=np.float64).mean(axis=-1, keepdims=True)
    values = f32(values / np.sqrt(power + norm.eps))
    gamma, beta = (1 if norm.gamma is None else f32(norm.gamma)), norm.beta
    return values * gamma + (0 if beta is None else f32(beta))


def _rotate(values: np.ndarray, cos: Any, sin: Any, weights: Weights) -> np.ndarray:
    """`values` is `[tokens, heads, rope]`."""
    if cos is None:
        return values
    channels = np.arange(values.shape[-1])
    paired = (
        channels.reshape(-1, 2).T
        if weights.config.rope_order == "pairs"
        else channels.reshape(2, -1)
    )
    a, b = (..., paired[0]), (..., paired[1])
    cos, sin = f32(cos)[:, None], f32(sin)[:, None]
    rotated = np.empty_like(values)
    rotated[a] = values[a] * cos[a] - values[b] * sin[a]
    rotated[b] = values[b] * cos[b] + values[a] * sin[b]
    return rotated
