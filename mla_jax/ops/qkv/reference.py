"""The norm and RoPE in NumPy, for the references of preprocess and prolog."""

import dataclasses

import numpy as np

from mla_jax.models.config import Config, RopeOrder
from mla_jax.models.rope import rope_tables
from mla_jax.models.weights import Weights
from mla_jax.ops.quant_matmul.reference import f32, saturate, take_input, unrounded_codes
from mla_jax.runtime.types import Indices, Tensor
from pallas_kernels.common.operands import MxQuantizer, Norm

# Norming and scaling a value take several float32 roundings, and a GPU's division is approximate.
_FLOAT32_NOISE = 1e-6


def input_ties(x: Tensor, weights: Weights) -> np.ndarray:
    """For each value of x, whether float32's last bits decide its 8-bit code."""
    if (quantizer := weights.down.kv_down.quantizer) is None:
        return np.zeros(x.shape, bool)
    normed = normalise(f32(x), weights.down.input_norm)
    nudges = 1 - _FLOAT32_NOISE, 1 + _FLOAT32_NOISE
    if isinstance(quantizer, MxQuantizer):  # Its scaling is exact, and its input is rounded first.
        low, high = (take_input(normed * by, weights.down.kv_down, x.dtype)[0] for by in nudges)
    else:
        codes, _ = unrounded_codes(normed, quantizer)
        low, high = (saturate(codes * by, quantizer.dtype) for by in nudges)
    return low != high


def normalise(values: np.ndarray, norm: Norm | None) -> np.ndarray:
    if norm is None:
        return values
    power = np.square(values, dtype=np.float64).mean(axis=-1, keepdims=True)
    values = f32(values / np.sqrt(power + norm.eps))
    gamma, beta = (1 if norm.gamma is None else f32(norm.gamma)), norm.beta
    return values * gamma + (0 if beta is None else f32(beta))


def rotate_heads(
    values: np.ndarray, cos: Tensor | None, sin: Tensor | None, weights: Weights
) -> np.ndarray:
    """`values` is `[tokens, heads, rope]`."""
    if cos is None or sin is None:
        return values
    return rotate_channels(values, cos, sin, weights.config.rope_order)


def rotate_end(values: np.ndarray, config: Config, positions: Indices, pairs: bool) -> np.ndarray:
    """Turns the last channels of `[tokens, heads, width]`."""
    order: RopeOrder = "pairs" if pairs else "halves"
    start = values.shape[2] - config.qk_rope_head_dim
    cos, sin = rope_tables(dataclasses.replace(config, rope_order=order), positions)
    turned = rotate_channels(f32(values[..., start:]), cos, sin, order)
    return np.concatenate([f32(values[..., :start]), turned], axis=2)


def rotate_channels(values: np.ndarray, cos: Tensor, sin: Tensor, order: str | None) -> np.ndarray:
    channels = np.arange(values.shape[-1])
    paired = channels.reshape(-1, 2).T if order == "pairs" else channels.reshape(2, -1)
    a, b = (..., paired[0]), (..., paired[1])
    cos, sin = f32(cos)[:, None], f32(sin)[:, None]
    rotated = np.empty_like(values)
    rotated[a] = values[a] * cos[a] - values[b] * sin[a]
    rotated[b] = values[b] * cos[b] + values[a] * sin[b]
    return rotated
