"""Quantisers and projections."""

from typing import Any

import numpy as np

from pallas_kernels.operands import Projection, Quantizer

F32 = np.float32
_FP8_MAX = 448


def f32(values: Any) -> np.ndarray:
    return np.asarray(values).astype(F32)


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(dtype).astype(F32)


def matmul(left: Any, right: Any) -> np.ndarray:
    """In float64, which is exact for int8 codes."""
    return np.asarray(left).astype(np.float64) @ np.asarray(right).astype(np.float64)


def saturate(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == np.int8:
        return np.clip(np.rint(values), -128, 127).astype(dtype)
    return np.clip(values, -_FP8_MAX, _FP8_MAX).astype(dtype)


def unrounded_codes(values: np.ndarray, quantizer: Quantizer) -> tuple[np.ndarray, Any]:
    """Values in units of one code, and each token's scale if it has one."""
    if quantizer.affine is not None:
        scale, offset = f32(quantizer.affine)[0]
        return values * (1 / scale) + offset, None
    top = F32(127 if quantizer.dtype == np.int8 else _FP8_MAX)
    peak = np.abs(values).max(axis=1, keepdims=True)
    peak = np.where(peak == 0, F32(1e-30), peak)
    return values * (top / peak), peak / top


def take_input(
    values: np.ndarray, projection: Projection, dtype: np.dtype
) -> tuple[np.ndarray, Any]:
    """What a projection multiplies, and each token's scale if it has one."""
    quantizer = projection.quantizer
    if quantizer is None:
        return values.astype(dtype), None
    codes, token_scale = unrounded_codes(values, quantizer)
    if quantizer.via_fp16:
        codes = rounded(np.clip(codes, -1e4, 1e4), np.dtype(np.float16))
    return saturate(codes, quantizer.dtype), token_scale


def apply(inputs: np.ndarray, token_scale: Any, projection: Projection) -> np.ndarray:
    weight = np.asarray(projection.weight)
    if projection.block_scale is not None:
        spread = np.repeat(np.asarray(projection.block_scale, np.float64).T, 128, axis=1)
        weight = f32(weight) * spread[:, : weight.shape[1]]
    sums = matmul(inputs, weight.T)
    if projection.code_bias is not None:
        sums += np.asarray(projection.code_bias)
    values = f32(sums)
    for factor in (projection.scale, token_scale):
        if factor is not None:
            values = values * f32(factor)
    return values if projection.bias is None else values + f32(projection.bias)


def linear(values: np.ndarray, projection: Projection, dtype: np.dtype) -> np.ndarray:
    return apply(*take_input(values, projection, dtype), projection)


def quant_matmul(x: Any, projection: Projection) -> np.ndarray:
    flat = linear(f32(x).reshape(-1, x.shape[-1]), projection, x.dtype)
    return flat.reshape(*x.shape[:-1], flat.shape[1]).astype(x.dtype)
