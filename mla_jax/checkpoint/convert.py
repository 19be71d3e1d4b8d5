"""Brings a stored projection to the device a slab of rows at a time, converting it on the way."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from mla_jax.checkpoint.formats import StoredProjection
from mla_jax.quant.projections import float_weight
from mla_jax.quant.quantize import quantize
from mla_jax.quant.schemes import SCHEMES
from mla_jax.runtime.types import BF16
from pallas_kernels.common.operands import SCALE_BLOCK, Projection

# A whole matrix in float32 would be four times its stored size.
_SLAB_ELEMENTS = 2**21
# JAX adopts a host buffer that is aligned to this, and copies any other.
_ALIGNMENT = 64


def load_projection(
    stored: StoredProjection, quant: str | None, dtype: np.dtype | None
) -> Projection:
    """`quant` and `dtype` are those of `load_layer`."""
    fan_out, fan_in = stored.shape
    step = max(_SLAB_ELEMENTS // fan_in // SCALE_BLOCK, 1) * SCALE_BLOCK
    weight, vectors = None, []
    for start in range(0, fan_out, step):
        span = slice(start, min(start + step, fan_out))
        slab = _convert(stored, span, quant, dtype)
        if weight is None:
            weight = aligned_empty((fan_out, fan_in), slab.weight.dtype)
        weight[span] = slab.weight
        vectors.append(slab.vectors)
    joined = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts, 1)), *vectors)
    return dataclasses.replace(joined, weight=jax.device_put(weight), quantizer=slab.quantizer)


def describe_projection(stored: StoredProjection, quant: str | None, dtype: np.dtype | None) -> str:
    """What `load_projection` would give, from one row. Only equal kinds can stack."""
    row = _convert(stored, slice(0, 1), quant, dtype)
    is_static = row.quantizer is not None and row.quantizer.affine is not None
    traits = {
        " in blocks": row.block_scale is not None,
        " of 32": row.has_microscales,
        " with inputs in blocks": row.has_block_inputs,
        " with float inputs": row.scale is not None and row.quantizer is None,
        " with static inputs": is_static,
        " with an offset": row.code_bias is not None,
        " with a bias": row.bias is not None,
    }
    return str(row.weight.dtype) + "".join(trait for trait, holds in traits.items() if holds)


def _convert(
    stored: StoredProjection, span: slice, quant: str | None, dtype: np.dtype | None
) -> Projection:
    slab, coding = stored.rows(span), stored.coding
    if coding.quant is not None and stored.lora is None:
        kind = coding.quant if quant is None else quant
        if quant is None and coding.is_weight_only:
            return dataclasses.replace(slab, quantizer=None)
        if kind in SCHEMES and SCHEMES[kind].takes(SCHEMES[coding.quant]):
            # Codes in blocks serve as they are, whatever is done with the inputs.
            quantizer = slab.quantizer if coding.blocks is None else SCHEMES[kind].quantizer
            return dataclasses.replace(slab, quantizer=quantizer)
    bias = None if slab.bias is None else slab.bias[0]
    weight = slab.weight if coding.quant is None else float_weight(slab)
    own_dtype = BF16 if stored.has_codes else weight.dtype
    if stored.lora is not None:
        weight, bias = stored.lora.merge(weight, bias, span)
    if quant not in (None, "float"):
        return quantize(weight, quant, bias=bias)
    return quantize(weight.astype(own_dtype if dtype is None else dtype), None, bias=bias)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
