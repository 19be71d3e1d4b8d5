"""`mla_preprocess` in NumPy, without a cache. Rows come back unrounded, for `write_cache`."""

from typing import NamedTuple

import numpy as np

from mla_jax.models.config import gate_width
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights
from mla_jax.ops.qkv.reference import normalise, rotate_heads
from mla_jax.ops.quant_matmul.reference import f32, linear, matmul, rounded, saturate
from mla_jax.quant.projections import with_float_inputs
from mla_jax.runtime.types import Indices, Tensor
from pallas_kernels.common.operands import Projection


class Preprocessed(NamedTuple):
    q_nope: np.ndarray
    q_rope: np.ndarray
    latent: np.ndarray
    k_rope: np.ndarray
    q_latent: np.ndarray
    gate: np.ndarray | None


def mla_preprocess(
    x: Tensor,
    weights: Weights,
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    positions: Indices | None = None,
    absorbed: bool = True,
) -> Preprocessed:
    assert isinstance(weights, MlaWeights)
    down, up, dtype, tokens = weights.down, weights.up, x.dtype, len(x)
    config, (heads, nope, latent) = weights.config, up.absorb.shape

    def project(values: np.ndarray, projection: Projection) -> np.ndarray:
        return rounded(linear(values, projection, dtype), dtype)

    normed = normalise(f32(x), down.input_norm)
    q_latent = q_input = gate_input = normed
    if down.q_down is not None:
        raw = project(normed, down.q_down)
        q_latent = q_input = normalise(raw, down.q_norm)
        if config.fused_q_gate:
            q_input = gate_input = np.concatenate([q_latent, raw], axis=1)
    kv = project(normed, down.kv_down)
    q_nope = project(q_input, up.q_nope_up).reshape(tokens, heads, nope)
    q_rope = np.zeros((tokens, heads, kv.shape[1] - latent), np.float32)
    if up.q_rope_up is not None:
        q_rope = project(q_input, up.q_rope_up).reshape(q_rope.shape)
    if absorbed:
        q_nope = f32(matmul(q_nope.transpose(1, 0, 2), up.absorb)).transpose(1, 0, 2)
    q = q_nope, rotate_heads(q_rope, cos, sin, weights)
    if positions is not None and (scaling := config.rope_scaling) and scaling.llama_4_scaling_beta:
        contexts = np.maximum(positions, 0) // (scaling.original_max_position_embeddings or 1)
        factors = f32(1 + scaling.llama_4_scaling_beta * np.log(1 + contexts))[:, None, None]
        q = rounded(q[0], dtype) * factors, rounded(q[1], dtype) * factors
    gate, gain = None, (config.hidden_size / latent) ** 0.5 if config.mla_scale_kv_lora else 1
    if weights.gate is not None:
        logits = project(gate_input, with_float_inputs(weights.gate))
        gate = (1 / (1 + np.exp(-logits))).reshape(tokens, heads, gate_width(config)).astype(dtype)
    return Preprocessed(
        q_nope=q[0].astype(dtype),
        q_rope=q[1].astype(dtype),
        latent=normalise(kv[:, :latent], down.kv_norm) * gain,
        k_rope=rotate_heads(kv[:, None, latent:], cos, sin, weights)[:, 0],
        q_latent=q_latent.astype(dtype),
        gate=gate,
    )


def q_codes(q: Tensor, dtype: np.dtype, scale: float | None) -> tuple[np.ndarray, np.ndarray]:
    """A part of q as codes, and their scale. Without one, each head takes its own peak."""
    values, top = f32(q), np.float32(127 if dtype == np.int8 else 448)
    if scale is not None:
        return saturate(values * (1 / np.float32(scale)), dtype), f32(np.array(scale))
    amax = np.maximum(np.abs(values).max(axis=2, keepdims=True), np.float32(1e-12))
    return saturate(values * (top / amax), dtype), amax / top
