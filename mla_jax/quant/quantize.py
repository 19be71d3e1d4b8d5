"""`quantize`: turns a weight matrix into a `Projection`."""

import dataclasses
import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.quant.inputs import (
    as_device_array,
    as_row,
    channel_scales,
    check_int8_sums,
    given_scales,
    known_offset,
    microscales,
    static_input,
)
from mla_jax.quant.projections import offset_corrections
from mla_jax.quant.schemes import SCHEMES, QuantScheme, check_quant
from mla_jax.quant.sharding import like_matrix
from mla_jax.runtime import checks
from mla_jax.runtime.partitioning import sharded_program, sharding_of
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.types import F32, FLOATS, INT8, Index, Scale, Tensor
from pallas_kernels.common.operands import MX_BLOCK, SCALE_BLOCK, MxQuantizer, Projection, Quantizer
from pallas_kernels.common.tile_math import quantize_input


@usual_settings()
def quantize(
    w: Annotated[Tensor, "out in"],
    quant: str | None,
    *,
    scale: Scale | None = None,
    bias: Annotated[Tensor, "out"] | None = None,
    input_scale: Scale | None = None,
    input_offset: Index | float | None = None,
) -> Projection:
    """A projection for `quant_matmul` or `make_weights`.

    Args:
      w: `[out, in]`, as in checkpoints: floats to quantise, or codes that come with `scale`.
        If it is split over a mesh, so is the result.
      quant: None keeps `w` as it is. `"int8"` and `"fp8"` (e4m3) have one scale for each output
        channel, and quantise activations per token. `"fp8_block"` has one for each 128 x 128
        block, and leaves activations as floats. `"fp8_block_w8a8"` has the same weights, and
        quantises each 128 inputs of a token to fp8, as DeepSeek does. `"mxfp8"` has a power of two
        for each 32 inputs, of an output channel and of a token alike.
      scale: what the codes are multiplied by: one value, or one for each output channel; for
        weights in blocks, `[ceil(out / 128), ceil(in / 128)]`. For `"mxfp8"` it is
        `[out, ceil(in / 32)]`: float8_e8m0fnu, the same bytes as uint8, or floats.
      bias: `[out]`, added to the result.
      input_scale: makes the activations' quantiser static, `x / input_scale + input_offset`.
      input_offset: a whole number in -128..127, 0 by default. Only for `"int8"`. A traced one
        that is no such number makes the projection's results NaN.

    Returns:
      An opaque `Projection`, from `in` to `out` channels.

    Raises:
      ValueError: a shape, `quant` or a static constant is wrong; codes come without `scale`, or
        floats with it; a scale of `"mxfp8"` is no power of two; or int8 sums over `in` could
        overflow.
      TypeError: `w`, `scale` or `bias` has the wrong type or dtype.
    """
    check_quant(quant)
    w = as_device_array("w", w)
    _check_weight(w, quant, has_scale=scale is not None)
    _check_static_input(quant, input_scale, input_offset)
    bias_row = None if bias is None else as_row("bias", bias, len(w))
    if quant is None:
        return Projection(w, bias=bias_row)

    scheme = SCHEMES[quant]
    scales = None if scale is None else _check_scales(scale, w, scheme)
    offset = 0 if input_offset is None else input_offset
    if scheme.codes == INT8:
        check_int8_sums("w", w.shape[1], "columns", known_offset("input_offset", offset))
    constants = None
    if input_scale is not None:
        constants = static_input(checks.scale("input_scale", input_scale), offset)

    def build(given: _Given) -> Projection:
        projection = _with_codes(given.w, given.scales, given.bias, scheme)
        if given.constants is None:
            return projection
        return _with_static_input(projection, given.constants, has_offset=input_offset is not None)

    given = _Given(w, scales, bias_row, constants)
    if (sharding := sharding_of(w)) is None:
        return build(given)
    specs_for = functools.partial(like_matrix, spec=sharding.spec)
    return sharded_program(build, given, sharding.mesh, specs_for)(given)


class _Given(NamedTuple):
    w: Array
    scales: Array | None
    bias: Array | None
    constants: Array | None  # a static quantiser's scale and offset


def block_grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // SCALE_BLOCK) for size in shape)


def _check_weight(w: Array, quant: str | None, *, has_scale: bool) -> None:
    checks.array("w", w, out=None, fan_in=None)
    dtypes = FLOATS if quant is None else (*FLOATS, SCHEMES[quant].codes)
    checks.array(f"w (with {quant=})", w, dtypes)
    if 0 in w.shape:
        raise ValueError(f"w has shape {w.shape}, expected at least one row and one column")
    if w.dtype in FLOATS and has_scale:
        raise ValueError(f"scale was given, but w is {w.dtype}: pass the codes, or drop scale")
    if w.dtype not in FLOATS and not has_scale:
        raise ValueError(f"w holds {w.dtype} codes, so scale is required: pass scale=")


def _check_static_input(
    quant: str | None, input_scale: Scale | None, input_offset: Index | float | None
) -> None:
    with_offset = [name for name, scheme in SCHEMES.items() if scheme.has_input_offset]
    with_codes = [name for name, scheme in SCHEMES.items() if scheme.takes_static_inputs]
    if input_offset is not None and input_scale is None:
        raise ValueError("input_offset was given without input_scale: pass both")
    if input_offset is not None and quant not in with_offset:
        raise ValueError(
            f"input_offset was given with {quant=}, but only {checks.either(with_offset)} has one"
        )
    if input_scale is not None and quant not in with_codes:
        raise ValueError(
            f"input_scale was given with {quant=}: pass quant={checks.either(with_codes)}"
        )


def _check_scales(scale: Scale, w: Array, scheme: QuantScheme) -> Array:
    if not scheme.has_block_scales:
        return channel_scales("scale", scale, len(w))
    if scheme.has_microscales:
        scales = microscales("scale", scale)
        checks.array("scale", scales, out=len(w), in_blocks=-(-w.shape[1] // MX_BLOCK))
        return scales
    scales, (rows, columns) = given_scales("scale", scale), block_grid(w.shape)
    checks.array("scale", scales, out_blocks=rows, in_blocks=columns)
    return scales


def _with_codes(
    w: Array, scales: Array | None, bias: Array | None, scheme: QuantScheme
) -> Projection:
    """Without `scales`, `w` holds floats, and is quantised here."""
    quantizer = scheme.quantizer
    if scheme.has_microscales:
        if scales is None:
            w, scales = _quantize_microscaled(w, scheme.codes)
        return Projection(w, block_scale=scales.T, bias=bias, quantizer=quantizer)
    if scales is None:
        to_codes = _quantize_blocks if scheme.has_block_scales else _quantize_rows
        w, scales = to_codes(w, scheme.codes)
    if not scheme.has_block_scales:
        return Projection(w, scale=scales, bias=bias, quantizer=quantizer)
    by_channel = jnp.repeat(scales.T, SCALE_BLOCK, axis=1)[:, : len(w)]
    return Projection(w, block_scale=by_channel, bias=bias, quantizer=quantizer)


@functools.partial(jax.jit, static_argnums=1)
def _quantize_rows(w: Array, dtype: np.dtype) -> tuple[Array, Array]:
    codes, scale = quantize_input(w, Quantizer(dtype), dtype)
    assert scale is not None
    return codes, scale.T


@functools.partial(jax.jit, static_argnums=1)
def _quantize_blocks(w: Array, dtype: np.dtype) -> tuple[Array, Array]:
    rows, columns = block_grid(w.shape)
    padded = jnp.pad(w, [(0, -size % SCALE_BLOCK) for size in w.shape])
    blocks = padded.reshape(rows, SCALE_BLOCK, columns, SCALE_BLOCK).swapaxes(1, 2)
    codes, scale = _quantize_rows(blocks.reshape(rows * columns, -1), dtype)
    codes = codes.reshape(blocks.shape).swapaxes(1, 2).reshape(padded.shape)
    return codes[: w.shape[0], : w.shape[1]], scale.reshape(rows, columns)


@functools.partial(jax.jit, static_argnums=1)
def _quantize_microscaled(w: Array, dtype: np.dtype) -> tuple[Array, Array]:
    codes, scale = quantize_input(w, MxQuantizer(dtype), w.dtype)
    assert scale is not None
    return codes, scale


def _with_static_input(projection: Projection, constants: Array, *, has_offset: bool) -> Projection:
    """Folds the inputs' scale into the weights', and cancels their offset with a `code_bias`."""
    input_scale, input_offset = constants[0]
    code_bias = None
    if has_offset:
        code_bias = offset_corrections(projection.weight, input_offset, 1)
        # A traced offset could not be refused, and the correction cancels only a whole one.
        is_code = input_offset == jnp.clip(jnp.round(input_offset), -128, 127)
        input_scale = jnp.where(is_code, input_scale, jnp.nan)
    scale = projection.scale
    if scale is None:
        scale = jnp.ones((1, projection.fan_out), F32)
    return dataclasses.replace(
        projection,
        scale=input_scale * scale,
        code_bias=code_bias,
        quantizer=Quantizer(projection.weight.dtype, constants),
    )
