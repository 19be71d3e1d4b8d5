"""Quantisers and projections in NumPy, which the other references build on."""

import numpy as np

from mla_jax.runtime.types import E8M0, Tensor
from pallas_kernels.common.operands import BlockQuantizer, MxQuantizer, Projection, Quantizer

F32 = np.float32
_FP8_MAX = 448


def f32(values: Tensor) -> np.ndarray:
    return np.asarray(values).astype(F32)


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(dtype).astype(F32)


def matmul(left: Tensor, right: Tensor) -> np.ndarray:
    """In float64, which is exact for int8 codes."""
    return np.asarray(left).astype(np.float64) @ np.asarray(right).astype(np.float64)


def saturate(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == np.int8:
        return np.clip(np.rint(values), -128, 127).astype(dtype)
    return np.clip(values, -_FP8_MAX, _FP8_MAX).astype(dtype)


def unrounded_codes(
    values: np.ndarray, quantizer: Quantizer
) -> tuple[np.ndarray, np.ndarray | None]:
    """Values in units of one code, and the scales of each token if it has any."""
    if quantizer.affine is not None:
        scale, offset = f32(quantizer.affine)[0]
        return values * (1 / scale) + offset, None
    top = F32(127 if quantizer.dtype == np.int8 else _FP8_MAX)
    width = values.shape[1]
    span = quantizer.block if isinstance(quantizer, BlockQuantizer) else width
    amax = np.maximum.reduceat(np.abs(values), np.arange(0, width, span), axis=1)
    amax = np.where(amax == 0, F32(1e-30), amax)
    if isinstance(quantizer, MxQuantizer):
        amax = amax.astype(np.float64)
        powers = np.floor(np.log2(amax)) - 8 if quantizer.clips else np.ceil(np.log2(amax / top))
        scales = f32(2**powers)
        return values / np.repeat(scales, span, axis=1)[:, :width], scales.astype(E8M0)
    return values * np.repeat(top / amax, span, axis=1)[:, :width], amax / top


def take_input(
    values: np.ndarray, projection: Projection, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray | None]:
    """What a projection multiplies, and the scales of each token if it has any."""
    quantizer = projection.quantizer
    if quantizer is None:
        return values.astype(dtype), None
    if isinstance(quantizer, MxQuantizer):
        values = rounded(values, dtype)
    codes, token_scale = unrounded_codes(values, quantizer)
    if quantizer.via_fp16:
        codes = rounded(np.clip(codes, -1e4, 1e4), np.dtype(np.float16))
    return saturate(codes, quantizer.dtype), token_scale


def apply(inputs: np.ndarray, token_scale: np.ndarray | None, projection: Projection) -> np.ndarray:
    weight, block = np.asarray(projection.weight), projection.scale_block
    if projection.block_scale is not None:
        scales = np.asarray(projection.block_scale).T
        scales = scales.view(E8M0) if projection.has_microscales else scales
        weight = _scale_blocks(weight, scales, block)
    if projection.has_block_inputs and token_scale is not None:
        inputs, token_scale = _scale_blocks(inputs, token_scale, block), None
    sums = matmul(inputs, weight.T)
    if projection.code_bias is not None:
        sums += np.asarray(projection.code_bias)
    values = f32(sums)
    for factor in (projection.scale, token_scale):
        if factor is not None:
            values = values * f32(factor)
    return values if projection.bias is None else values + f32(projection.bias)


def _scale_blocks(codes: np.ndarray, scales: np.ndarray, block: int) -> np.ndarray:
    return f32(codes) * np.repeat(scales.astype(np.float64), block, axis=1)[:, : codes.shape[1]]


def linear(values: np.ndarray, projection: Projection, dtype: np.dtype) -> np.ndarray:
    return apply(*take_input(values, projection, dtype), projection)


def quant_matmul(x: Tensor, projection: Projection) -> np.ndarray:
    flat = linear(f32(x).reshape(-1, x.shape[-1]), projection, x.dtype)
    return flat.reshape(*x.shape[:-1], flat.shape[1]).astype(x.dtype)
