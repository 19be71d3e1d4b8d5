"""Work on one token's row, which a block holds in its registers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common import tile_math
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.operands import SCALE_BLOCK, Activations, BlockQuantizer, Norm, Quantizer
from pallas_kernels.common.row_codecs import Codec, encode
from pallas_kernels.common.tile_math import F32, input_dtype, quantize_input, rms_norm, round_up
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.gemm_tiling import tallest_tile
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import full, load, load_vector, smem, store, vector_layout

# Each warp has whole rows of 128.
_BY_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((4, SCALE_BLOCK), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def input_shapes(
    quantizer: Quantizer | None, shape: tuple[int, ...], dtype: np.dtype
) -> Activations:
    """A projection's input, with room for whole tiles. The extra rows reach only dropped rows."""
    tokens, width = shape
    values = placeholder((tma_rows(tokens), width), input_dtype(quantizer, dtype))
    if quantizer is None or quantizer.affine is not None:
        return Activations(values)
    scales: tuple[int, ...] = (round_up(tokens, tallest_tile(tokens)),)
    if isinstance(quantizer, BlockQuantizer):
        scales = _count_blocks(width), *scales  # TMA takes a tile's scales for a block as one row.
    return Activations(values, placeholder(scales, F32))


def tma_rows(rows: int) -> int:
    """TMA takes whole tiles of 8 rows, or a single shorter one."""
    return rows if rows < 8 else round_up(rows, 8)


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
        return _quantize_blocks(row, quantizer.dtype)
    # A scale and an offset are too few for a vector, so they are read as scalars.
    return quantize_input(row, jax.tree.map(lambda ref: (ref[0, 0], ref[0, 1]), quantizer), dtype)


def _quantize_blocks(row: Array, dtype: np.dtype) -> Activations:
    """The row goes through shared memory, into a layout where a warp has a whole block."""
    (width,), shape = row.shape, (len(row) // SCALE_BLOCK, SCALE_BLOCK)
    flat = plgpu.Layout.WG_STRIDED(shape, vec_size=math.gcd(width // THREADS, 4))

    def run(staged: Ref) -> Activations:
        own = staged.at[pl.ds(0, shape[0])]
        if len(staged) > shape[0]:
            store(staged, full(staged.shape, 0, _BY_WARP))
        store(own, plgpu.layout_cast(row.reshape(shape), flat))
        values = load(staged, _BY_WARP)
        amax, limit = tile_math.row_amax(values, keepdims=False), tile_math.code_range(dtype)[1]
        multiplier, scale = limit / amax, amax / limit
        multipliers = lax.broadcast_in_dim(multiplier, values.shape, [0])
        store(staged, values * plgpu.layout_cast(multipliers, _BY_WARP))
        scaled = load(own, flat).reshape(width)
        return Activations(tile_math.to_codes(scaled, dtype, via_fp16=False), scale)

    return memory.through_shared(run, smem((_count_blocks(width), SCALE_BLOCK), F32))


def _count_blocks(width: int) -> int:
    """A multiple of the four warps. Blocks past the end of the row are zeros."""
    return round_up(pl.cdiv(width, SCALE_BLOCK), 4)


def encode_row(row: Array, codec: Codec[Ref]) -> Array:
    return encode(row, jax.tree.map(lambda scale: scale[0, 0], codec))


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
