"""Products on the CPU, written around what XLA does there.

Most of its matmuls are many times slower for a single token. Every operation on fp8, even a slice,
first converts the whole array to float16, and slowly.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.runtime.stacking import slice_as_bits
from mla_jax.runtime.types import F32, FP8, INT8
from pallas_kernels.common.compat import CPU_MULTIPLIES_ONE_ROW
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.tile_math import code_range, dot, scale_blocks, to_bits

_FEWEST_TOKENS = 2
# Up to here an int8 product is faster with the weights on the left. A float one can be far slower.
_MOST_TOKENS_ON_THE_RIGHT = 32
# A strip of this many widened weights is still in the processor's cache when it is multiplied.
# Smaller ones are slower: threads hand each strip over twice, which is dear between dies.
_STRIP_ELEMENTS = 2**21
# One token gains too little from that to be worth the memory, and with few heads it loses.
_ONE_TOKEN_STRIP_ELEMENTS = 3 * 2**18
# Each strip reads all of the inputs again, so it has a channel for each token, up to this many.
_MOST_CHANNELS_FOR_TOKENS = 512
# Moving an e4m3 code's bits into a float16 divides it by 2 ** (15 - 7), the gap between the biases.
_FP8_STEP = 256


def pad_tokens(values: Array) -> Array:
    is_sharded = any(jax.typeof(values).sharding.spec[:1])
    if is_sharded or len(values) >= _FEWEST_TOKENS:
        return values
    return jnp.pad(values, [(0, _FEWEST_TOKENS - len(values))] + [(0, 0)] * (values.ndim - 1))


def multiply(values: Array, weight: Array) -> Array:
    """`values @ weight.T`, summed in 32 bits."""
    if len(values) == 1 and CPU_MULTIPLIES_ONE_ROW:
        return dot(values, weight)
    padded = pad_tokens(values)
    if values.dtype == INT8 and len(values) <= _MOST_TOKENS_ON_THE_RIGHT:
        # Without the barrier, XLA would undo the transpose by swapping the operands back.
        return lax.optimization_barrier(dot(weight, padded)).T[: len(values)]
    return dot(padded, weight)[: len(values)]


def multiply_widened(values: Array, projection: Projection, groups: int = 1) -> Array:
    """The same in float32, for 8-bit weights that are widened a strip of channels at a time.

    Each of `groups` runs of channels takes its own run of the inputs.
    """
    codes, block_scale = projection.weight, projection.block_scale
    (fan_out, fan_in), padded = codes.shape, pad_tokens(values.astype(F32))
    fewest = min(len(padded), _MOST_CHANNELS_FOR_TOKENS)
    elements = _ONE_TOKEN_STRIP_ELEMENTS if len(values) == 1 else _STRIP_ELEMENTS
    height = min(max(elements // fan_in, fewest, 1), fan_out)
    if groups > 1:  # A strip must lie within a group.
        height = math.gcd(fan_out // groups, 2 ** (height.bit_length() - 1))
    strips, rest = divmod(fan_out, height)

    def strip(start: Array, channels: int = height) -> Array:
        weights = widen(slice_as_bits(codes, start, channels), codes.dtype)
        if block_scale is not None:
            scales = lax.dynamic_slice_in_dim(block_scale, start, channels, axis=1)
            weights = scale_blocks(weights, scales.T, projection.scale_block)
        first_input = start // (fan_out // groups) * fan_in
        return dot(weights, lax.dynamic_slice_in_dim(padded, first_input, fan_in, axis=1))

    sums = lax.map(strip, jnp.arange(strips) * height).reshape(strips * height, len(padded))
    if rest:
        sums = jnp.concatenate([sums, strip(jnp.int32(strips * height), rest)])
    return sums.T[: len(values)]


def widen(bits: Array, dtype: np.dtype) -> Array:
    """Codes of `dtype`, given as int8, to float32. This is exact, subnormals and NaN included."""
    if dtype != FP8:
        return bits.astype(F32)
    # Sign extension leaves a second copy of the sign in the top bit of the exponent.
    moved = (bits.astype(jnp.int16) << 7) & ~0x4000
    moved = jnp.where(bits & 0x7F == 0x7F, 0x7E00, moved)
    return lax.bitcast_convert_type(moved, jnp.float16).astype(F32) * _FP8_STEP


def narrow_to_fp8(values: Array) -> Array:
    """`to_codes` for float32, in integer arithmetic, which is faster than XLA's cast."""
    size = jnp.minimum(jnp.abs(values), code_range(FP8)[1])
    bits = to_bits(size)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)  # Ties go to even.
    subnormal = to_bits(size + 2.0**14)  # The last bit of this sum is e4m3's least step.
    code = jnp.where(jnp.isnan(values), 0x7F, jnp.where(size < 2.0**-6, subnormal, normal) & 0x7F)
    return lax.bitcast_convert_type((code | to_bits(values) >> 24 & 0x80).astype(jnp.uint8), FP8)
