"""Work on one token's row, which a block holds in its registers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common import tile_math
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import (
    Activations,
    BlockQuantizer,
    MxQuantizer,
    Norm,
    Quantizer,
    Rope,
)
from pallas_kernels.common.row_codecs import Codec, encode
from pallas_kernels.common.tile_math import F32, input_dtype, quantize_input, rms_norm, round_up
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu import blocks, memory
from pallas_kernels.gpu.gemm_tiling import tallest_tile, widens_input
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import load, load_vector, smem, store, vector_layout


def input_shapes(
    quantizer: Quantizer | None, shape: tuple[int, ...], dtype: np.dtype, device: Device
) -> Activations:
    """A projection's input, with room for whole tiles. The extra rows reach only dropped rows."""
    tokens, width = shape
    if widens_input(quantizer, device.is_blackwell):
        return Activations(placeholder((tma_rows(tokens), width), jnp.bfloat16))
    values = placeholder((tma_rows(tokens), width), input_dtype(quantizer, dtype))
    if quantizer is None or quantizer.affine is not None:
        return Activations(values)
    scales: tuple[int, ...] = (round_up(tokens, tallest_tile(tokens)),)
    if isinstance(quantizer, BlockQuantizer):
        # TMA takes a tile's scales for a block as one row.
        scales = blocks.count(width, quantizer.block), *scales
    kind = jnp.uint8 if isinstance(quantizer, MxQuantizer) else F32
    return Activations(values, placeholder(scales, kind))


def given_input(codes: Activations, quantizer: Quantizer | None, device: Device) -> Activations:
    """The same from a caller's codes. Only padding, or scales by block, give XLA any work."""
    (values, scale), tokens = codes, len(codes.values)
    assert scale is not None
    if widens_input(quantizer, device.is_blackwell):
        values, scale = tile_math.widen_microscaled(codes), None
    elif isinstance(quantizer, BlockQuantizer):
        scale = jnp.pad(scale.T, [(0, 0), (0, -tokens % tallest_tile(tokens))])
    else:
        scale = scale.reshape(tokens)  # TMA fills the rest of a tile with zeros.
    return Activations(pad_for_tma(values), scale)


def tma_rows(rows: int) -> int:
    """TMA takes whole tiles of 8 rows, or a single shorter one."""
    return rows if rows < 8 else round_up(rows, 8)


def pad_for_tma(values: Array) -> Array:
    return jnp.pad(values, [(0, tma_rows(len(values)) - len(values)), (0, 0)])


def store_input(out: Activations[Ref], token: Array, row: Activations) -> None:
    store(out.values.at[token], row.values)
    if out.scale is None or row.scale is None:
        return
    if row.scale.ndim:
        store(out.scale.at[:, token], row.scale)
    else:
        out.scale[token] = row.scale


def normalise(row: Array, norm: Norm[Ref] | None) -> Array:
    return rms_norm(row, jax.tree.map(lambda ref: load_vector(ref.at[0]), norm))


def quantize(row: Array, quantizer: Quantizer[Ref] | None, dtype: np.dtype) -> Activations:
    if isinstance(quantizer, BlockQuantizer):
        scaled, scale = _scale_blocks(row, quantizer, dtype, widens=False)
        return Activations(tile_math.to_codes(scaled, quantizer.dtype, via_fp16=False), scale)
    # A scale and an offset are too few for a vector, so they are read as scalars.
    return quantize_input(row, jax.tree.map(lambda ref: (ref[0, 0], ref[0, 1]), quantizer), dtype)


def to_input(
    row: Array, quantizer: Quantizer[Ref] | None, dtype: np.dtype, device: Device
) -> Activations:
    """A row of `input_shapes`: what `quantize` gives, but that Hopper's MXFP8 is widened again."""
    if not widens_input(quantizer, device.is_blackwell):
        return quantize(row, quantizer, dtype)
    assert isinstance(quantizer, MxQuantizer)
    values, _ = _scale_blocks(row, quantizer, dtype, widens=True)
    return Activations(values.astype(jnp.bfloat16))


def _scale_blocks(
    row: Array, quantizer: BlockQuantizer[Ref], dtype: np.dtype, *, widens: bool
) -> tuple[Array, Array]:
    """The row in units of one code, or if it `widens` what its codes stand for, and its scales."""

    def scale_each(values: Array) -> tuple[Array, Array]:
        amax = tile_math.row_amax(values, keepdims=False)
        multiplier, scale = tile_math.block_scaling(amax, quantizer)
        values *= blocks.spread(multiplier, quantizer.block)
        if widens:
            values = tile_math.to_codes(values, quantizer.dtype, via_fp16=False).astype(F32)
            values *= blocks.spread(tile_math.scale_values(scale), quantizer.block)
        return values, scale

    if isinstance(quantizer, MxQuantizer):
        row = row.astype(dtype).astype(F32)
    return blocks.rescale(row, quantizer.block, scale_each)


def rotate_span(row: Array, start: int, rope: Rope[Ref], pairs: bool, dtype: np.dtype) -> Array:
    """RoPE from channel `start`. Those are cut out through shared memory, and rounded first."""
    tables = jax.tree.map(load_vector, rope)

    def run(staged: Ref) -> Array:
        store(staged, row)
        span = staged.at[pl.ds(start, len(tables.cos))]
        rounded = load_vector(span).astype(dtype).astype(F32)
        store(span, tile_math.rotate(rounded, tables, pairs, roll))
        return load_vector(staged)

    return memory.through_shared(run, smem(row.shape, F32))


def join(first: Array, second: Array) -> Array:
    """Two float32 rows as one, which other threads then hold."""

    def run(staged: Ref) -> Array:
        store(staged.at[pl.ds(0, len(first))], first)
        store(staged.at[pl.ds(len(first), len(second))], second)
        return load_vector(staged)

    return memory.through_shared(run, smem((len(first) + len(second),), F32))


def encode_row(row: Array, codec: Codec[Ref]) -> Array:
    def read(scale: Ref) -> Array:
        return scale[0, 0] if scale.shape[1] == 1 else load_vector(scale.at[0])

    return encode(row, jax.tree.map(read, codec))


def roll(row: Array, shift: int, axis: int) -> Array:
    """Rolls through shared memory. A second trip undoes an odd offset, which pairs cannot load."""
    (width,), padded = row.shape, round_up(len(row), THREADS)

    def run(twice: Ref, aligned: Ref) -> Array:
        store(twice.at[pl.ds(0, width)], row)
        store(twice.at[pl.ds(width, width)], row)
        store(aligned, load(twice.at[pl.ds(width - shift, padded)], vector_layout(padded, 1)))
        return load_vector(aligned.at[pl.ds(0, width)])

    return memory.through_shared(run, smem((width + padded,), F32), smem((padded,), F32))


def zero(ref: Ref) -> None:
    store(ref, plgpu.layout_cast(jnp.zeros(ref.shape, ref.dtype), vector_layout(ref.shape[0])))
