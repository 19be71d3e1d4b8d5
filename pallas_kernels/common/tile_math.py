"""Pure functions on tiles, shared by kernel bodies and the XLA path. Arithmetic is float32.

GPU kernels pass a single flat row, whose statistics and static scales are then scalars.
"""

import functools
import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.compat import CPU_MAXIMUM_KEEPS_NAN
from pallas_kernels.common.operands import (
    MX_BLOCK,
    SCALE_BLOCK,
    Activations,
    BlockQuantizer,
    MxQuantizer,
    Norm,
    Projection,
    Quantizer,
    Rope,
)
from pallas_kernels.common.types import Leaf

F32 = jnp.float32
Roll = Callable[[Array, int, int], Array]  # It takes the shift and the axis, as `jnp.roll` does.
# This keeps an all-zero row's scale finite and its codes zero.
_SMALLEST_AMAX = 1e-30


def relu(values: Array) -> Array:
    """It keeps a NaN. On a CPU the plain form is the faster."""
    return jnp.maximum(values, 0) if CPU_MAXIMUM_KEEPS_NAN else jnp.where(values < 0, 0, values)


def rms_norm(values: Array, norm: Norm | None) -> Array:
    values = values.astype(F32)
    if norm is None:
        return values
    values *= lax.rsqrt(jnp.mean(values * values, axis=-1, keepdims=values.ndim > 1) + norm.eps)
    if norm.gamma is not None:
        values *= norm.gamma
    return values if norm.beta is None else values + norm.beta


def code_range(dtype: DTypeLike) -> tuple[float, float]:
    info = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    return float(info.min), float(info.max)


def to_codes(values: Array, dtype: DTypeLike, *, via_fp16: bool) -> Array:
    """Rounds scaled values to 8 bits, saturating: an unclipped cast to fp8 would give NaN."""
    values = jnp.clip(values, *code_range(dtype))
    if via_fp16:
        values = _round_to_fp16_precision(values)
    if jnp.issubdtype(dtype, jnp.integer):
        values = jnp.round(values)
    return values.astype(dtype)


def _round_to_fp16_precision(values: Array) -> Array:
    """Drops 13 mantissa bits, ties to even. Mosaic has no float16 cast."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return lax.bitcast_convert_type((bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF, F32)


def quantize_input(values: Array, quantizer: Quantizer | None, dtype: DTypeLike) -> Activations:
    """A projection's input: codes, or `dtype` values where it takes floats."""
    if quantizer is None:
        return Activations(values.astype(dtype))
    values = values.astype(F32)
    if isinstance(quantizer, MxQuantizer):  # As on Ascend, it takes values that are rounded.
        values = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)
    if isinstance(quantizer, BlockQuantizer):
        return _quantize_blocks(values, quantizer)
    affine = quantizer.affine
    if affine is None:
        return _quantize_rows(values, quantizer)
    scale, offset = affine if values.ndim == 1 else (affine[:, :1], affine[:, 1:])
    scaled = values * (1 / scale) + offset
    return Activations(to_codes(scaled, quantizer.dtype, via_fp16=quantizer.via_fp16))


def row_amax(values: Array, *, keepdims: bool) -> Array:
    """What a dynamic scale takes to the largest code."""
    return jnp.maximum(jnp.max(jnp.abs(values), axis=-1, keepdims=keepdims), _SMALLEST_AMAX)


def _quantize_rows(values: Array, quantizer: Quantizer) -> Activations:
    amax, limit = row_amax(values, keepdims=values.ndim > 1), code_range(quantizer.dtype)[1]
    codes = to_codes(values * (limit / amax), quantizer.dtype, via_fp16=quantizer.via_fp16)
    return Activations(codes, amax / limit)


def _quantize_blocks(values: Array, quantizer: BlockQuantizer) -> Activations:
    (tokens, width), block = values.shape, quantizer.block
    padded = jnp.pad(values, [(0, 0), (0, -width % block)])
    blocks = padded.reshape(tokens, padded.shape[1] // block, block)
    multiplier, scale = block_scaling(row_amax(blocks, keepdims=False), quantizer)
    codes = to_codes(blocks * multiplier[..., None], quantizer.dtype, via_fp16=False)
    return Activations(codes.reshape(padded.shape)[:, :width], scale)


def block_scaling(amax: Array, quantizer: BlockQuantizer[Leaf]) -> tuple[Array, Array]:
    """What takes a block's values to its codes, and the block's scale."""
    limit = code_range(quantizer.dtype)[1]
    if not isinstance(quantizer, MxQuantizer):
        return limit / amax, amax / limit
    exponents = scale_exponents(to_bits(amax) & 0x7FFFFFFF, limit, clips=quantizer.clips)
    return power_of_two(254 - exponents), exponents.astype(jnp.uint8)


def scale_exponents(amax_bits: Array, limit: float, *, clips: bool = False) -> Array:
    """Of the least power of two that brings a magnitude within `limit`, unless it `clips`."""
    # A fraction above the limit's carries into the exponent. A NaN counts as infinity.
    carry = 0 if clips else 0x7FFFFF - (int(np.float32(limit).view(np.int32)) & 0x7FFFFF)
    return ((jnp.minimum(amax_bits, 0x7F800000) + carry) >> 23) - int(math.log2(limit))


def is_scale(value: Array | np.ndarray) -> Array | np.ndarray:
    """Whether it is positive and finite. Devices take a subnormal number for zero."""
    limits = np.finfo(np.float32)
    return (value >= float(limits.tiny)) & (value <= float(limits.max))


def power_of_two(exponents: Array) -> Array:
    """e8m0 bytes, given as int32, are the exponent field of a float32."""
    return lax.bitcast_convert_type(exponents << 23, F32)


def scale_values(scales: Array) -> Array:
    """Block scales or microscales, as float32."""
    return power_of_two(scales.astype(jnp.int32)) if scales.dtype == jnp.uint8 else scales


def scale_blocks(values: Array, scales: Array, block: int) -> Array:
    """`[rows, in]` times `[rows, blocks of inputs]`, as float32."""
    rows, blocks = scales.shape
    padded = jnp.pad(values.astype(F32), [(0, 0), (0, blocks * block - values.shape[1])])
    scaled = padded.reshape(rows, blocks, block) * scale_values(scales)[:, :, None]
    return scaled.reshape(padded.shape)[:, : values.shape[1]]


def widen_microscaled(inputs: Activations) -> Array:
    """bfloat16 holds a code times its microscale exactly."""
    assert inputs.scale is not None
    return scale_blocks(inputs.values, inputs.scale, MX_BLOCK).astype(jnp.bfloat16)


def absorbed_codes(q_nope: Array, multiplier: Array) -> Array:
    """The int8 queries that go with Ascend's int8 cache."""
    return to_codes(q_nope.astype(F32) * multiplier, jnp.int8, via_fp16=True)


def input_dtype(quantizer: Quantizer[Leaf] | None, dtype: DTypeLike) -> np.dtype:
    """The dtype of what `quantize_input` gives."""
    return jnp.dtype(dtype if quantizer is None else quantizer.dtype)


def acc_dtype(operands: DTypeLike) -> DTypeLike:
    return jnp.int32 if operands == jnp.int8 else F32


def common_dtype(*dtypes: np.dtype) -> np.dtype:
    """What a product's operands are cast to. Every float that we take holds 8-bit codes exactly."""
    floats = [dtype for dtype in dtypes if dtype.itemsize > 1]
    return functools.reduce(jnp.promote_types, floats) if floats else dtypes[0]


def dot(left: Array, right: Array, *, contract: int = 1) -> Array:
    """`left @ right.T`, or `left @ right` with `contract=0`, summed in 32 bits."""
    common = common_dtype(left.dtype, right.dtype)
    return lax.dot_general(
        left.astype(common),
        right.astype(common),
        (((1,), (contract,)), ((), ())),
        precision=precision(common),
        preferred_element_type=acc_dtype(common),
    )


def precision(dtype: DTypeLike) -> lax.Precision:
    """Accelerators would multiply float32 operands in fewer bits by default."""
    return lax.Precision.HIGHEST if dtype == F32 else lax.Precision.DEFAULT


def dequantize(acc: Array, projection: Projection, token_scale: Array | None) -> Array:
    """From a product's 32-bit sums to the projection's float32 result."""
    if projection.code_bias is not None:
        acc += projection.code_bias
    values = acc.astype(F32)
    if projection.scale is not None:
        values *= projection.scale
    if token_scale is not None:
        values *= token_scale
    return values if projection.bias is None else values + projection.bias


def multiply(values: Array, weight: Array, block_scales: Iterable[Array] | None) -> Array:
    """`values @ weight.T`. Block scales apply to each block's sum, so no weight is rounded."""
    if block_scales is None:
        return dot(values, weight)
    spans = (slice(at, at + SCALE_BLOCK) for at in range(0, values.shape[1], SCALE_BLOCK))
    blocks = zip(spans, block_scales, strict=True)
    return functools.reduce(jnp.add, (dot(values[:, at], weight[:, at]) * s for at, s in blocks))


def project(inputs: Activations, projection: Projection) -> Array:
    scales = projection.block_scale
    rows = None if scales is None else (scales[i : i + 1] for i in range(len(scales)))
    return dequantize(multiply(inputs.values, projection.weight, rows), projection, inputs.scale)


def rotate(values: Array, rope: Rope | None, pairs: bool, roll: Roll = jnp.roll) -> Array:
    """RoPE along the last axis, which may hold several heads side by side."""
    if rope is None:
        return values
    width, axis = values.shape[-1], values.ndim - 1
    heads = width // rope.cos.shape[-1]
    distance = 1 if pairs else rope.cos.shape[-1] // 2
    cos, sin = (jnp.concatenate([table.astype(F32)] * heads, axis) for table in rope)
    channel = lax.broadcasted_iota(jnp.int32, (1,) * axis + (width,), axis)
    partner = jnp.where(
        lax.rem(channel, jnp.int32(2 * distance)) < distance,
        -roll(values, width - distance, axis),
        roll(values, distance, axis),
    )
    return values * cos + partner * sin


def rotate_tail(
    values: Array,
    rope: Rope | None,
    pairs: bool,
    dtype: DTypeLike,
    round_to: Callable[[Array, DTypeLike], Array],
    roll: Roll = jnp.roll,
) -> Array:
    """RoPE on the last channels only, which are rounded to `dtype` first."""
    if rope is None:
        return values
    start = values.shape[-1] - rope.cos.shape[-1]
    rotated = rotate(round_to(values[..., start:], dtype), rope, pairs, roll)
    return jnp.concatenate([values[..., :start], rotated], -1) if start else rotated


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def bits_dtype(dtype: DTypeLike) -> DTypeLike:
    """The integer type in which `dtype` values move without changing a bit."""
    return jnp.dtype(f"int{8 * jnp.dtype(dtype).itemsize}")


def to_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, bits_dtype(values.dtype))


def to_words(values: Array) -> Array:
    """Each value's bits in an int32, for a TPU to select among and to shift."""
    return to_bits(values).astype(jnp.int32)


def from_words(words: Array, dtype: DTypeLike) -> Array:
    return lax.bitcast_convert_type(words.astype(bits_dtype(dtype)), dtype)
