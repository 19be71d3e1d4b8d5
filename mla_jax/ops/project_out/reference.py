"""`project_out` in NumPy."""

import numpy as np

from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, channel_order
from mla_jax.ops.qkv.reference import rotate_heads
from mla_jax.ops.quant_matmul.reference import f32, linear, matmul, rounded
from mla_jax.quant.projections import take_rows
from mla_jax.runtime.types import Tensor


def project_out(
    latents: Tensor,
    weights: Weights,
    *,
    absorbed: bool = True,
    gate: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> np.ndarray:
    if isinstance(weights, V4Weights):
        return _project_groups(np.array(latents), weights, cos, sin)
    assert isinstance(weights, MlaWeights)
    assert weights.value_up is not None and weights.output is not None
    by_head, dtype = np.asarray(latents).transpose(1, 0, 2), latents.dtype
    if absorbed:
        by_head = matmul(by_head, np.asarray(weights.value_up).transpose(0, 2, 1))
    if gate is not None:
        by_head = rounded(f32(by_head), dtype) * f32(gate).transpose(1, 0, 2)
    values = rounded(f32(np.concatenate(by_head, axis=1)), dtype)
    return linear(values, weights.output, dtype).astype(dtype)


def _project_groups(
    latents: np.ndarray, weights: V4Weights, cos: Tensor | None, sin: Tensor | None
) -> np.ndarray:
    assert weights.group_down is not None and weights.output is not None
    (tokens, heads, width), dtype, groups = latents.shape, latents.dtype, weights.num_groups
    if cos is not None and sin is not None:
        end = latents[..., width - cos.shape[1] :]
        end[...] = rotate_heads(f32(end), cos, -f32(sin), weights)
    stored = np.empty_like(latents)
    stored[..., channel_order(weights.config, width)] = latents
    inputs = np.split(f32(stored).reshape(tokens, heads * width), groups, axis=1)
    rows = np.arange(weights.group_down.fan_out).reshape(groups, -1)
    reduced = [
        linear(own, take_rows(weights.group_down, own_rows), dtype)
        for own, own_rows in zip(inputs, rows, strict=True)
    ]
    return linear(rounded(np.concatenate(reduced, 1), dtype), weights.output, dtype).astype(dtype)
