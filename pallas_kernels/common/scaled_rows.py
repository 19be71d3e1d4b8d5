"""fp8 rows that carry their own scales, and so need no calibration.

We write powers of two. They divide exactly, so every backend stores the same bytes, and a decoded
value is exact in bfloat16. A reader takes any scale, since other writers choose others.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.row_codecs import join_row
from pallas_kernels.common.tile_math import (
    F32,
    power_of_two,
    round_up,
    scale_exponents,
    to_bits,
    to_codes,
)

FP8 = jnp.float8_e4m3fn
TILE_CHANNELS = 128  # This many channels of a latent share a scale.
# FlashMLA holds a row's scale above 1e-4, and other writers hold the amax above that.
LEAST_ROW_SCALE, LEAST_KEY_SCALE = 2.0**-13, 2.0**-22
LANES = 128


class ScaledRow(NamedTuple):
    """A latent in fp8 tiles, a scale for each, and a bfloat16 rope key, all in one array.

    In uint8 it is FlashMLA's row: the codes, float32 scales, and the rope key. In int16 it is for a
    TPU, where the rows of a 32-bit word move together, and two are then fetched in place of four.
    Element j holds code j and, in its high byte, code j + latent / 2. From the next multiple of 128
    come the rope key and the scales, in bfloat16.
    """

    latent: int
    rope: int
    unit: np.dtype

    @property
    def tiles(self) -> int:
        return self.latent // TILE_CHANNELS

    @property
    def is_in_bytes(self) -> bool:
        return self.unit.itemsize == 1

    @property
    def scales_start(self) -> int:
        return self.latent if self.is_in_bytes else self.rope_start + self.rope

    @property
    def rope_start(self) -> int:
        if self.is_in_bytes:
            return self.latent + 4 * self.tiles
        return round_up(self.latent // 2, LANES)

    @property
    def width(self) -> int:
        if self.is_in_bytes:
            return self.rope_start + 2 * self.rope
        return round_up(self.scales_start + self.tiles, LANES)

    def pack(self, fields: Sequence[Array]) -> Array:
        """From floats `[tokens, n]` to `[tokens, width]`."""
        latent, k_rope = fields[0], fields[1] if self.rope else fields[0][:, :0]
        tiles = latent.reshape(len(latent), self.tiles, TILE_CHANNELS)
        codes, scales = quantize_tiles(tiles, LEAST_ROW_SCALE)
        return self.join(codes.reshape(latent.shape), scales, k_rope.astype(jnp.bfloat16))

    def join(self, codes: Array, scales: Array, k_rope: Array) -> Array:
        """From fp8, float32 and bfloat16 to `[tokens, width]`."""
        if self.is_in_bytes:
            return jnp.concatenate([to_bytes(part) for part in (codes, scales, k_rope)], axis=1)
        return to_pairs(codes, jnp.concatenate([k_rope, scales.astype(jnp.bfloat16)], axis=1))

    def unpack(self, rows: Array) -> tuple[Array, Array]:
        """From `[..., width]` to the float32 latent and the bfloat16 rope key."""
        codes, scales, k_rope = self.split(rows)
        tiles = scale_tiles(codes, scales, self.tiles, TILE_CHANNELS)
        return jnp.concatenate(tiles, axis=-1), k_rope

    def split(self, rows: Array) -> tuple[Array, Array, Array]:
        """The reverse of `join`. Padding may follow the scales."""
        if self.is_in_bytes:
            codes = lax.bitcast_convert_type(rows[..., : self.latent], FP8)
            scales = from_bytes(rows[..., self.scales_start : self.rope_start], F32)
            k_rope = from_bytes(rows[..., self.rope_start :], jnp.bfloat16)
        else:
            codes, rest = from_pairs(rows, self.latent)
            k_rope, scales = rest[..., : self.rope], rest.astype(F32)[..., self.rope :]
        return codes, scales, k_rope


@dataclasses.dataclass(frozen=True)
class ScaledKey:
    """An indexer's key in fp8. Its one float32 scale lies in a second array."""

    def pack(self, fields: Sequence[Array]) -> tuple[Array, Array]:
        codes, scales = quantize_tiles(fields[0], LEAST_KEY_SCALE)
        return codes, scales[:, None]


def scale_tiles(codes: Array, scales: Array, tiles: int, channels: int) -> list[Array]:
    """A TPU kernel can slice its lanes, but cannot reshape them."""
    values = codes.astype(F32)
    return [
        values[..., i * channels : (i + 1) * channels] * scales[..., i : i + 1]
        for i in range(tiles)
    ]


def to_pairs(codes: Array, rest: Array) -> Array:
    """A TPU's row of int16: the two halves of the codes, and then the bfloat16 `rest`."""
    low, high = jnp.split(to_bytes(codes).astype(jnp.uint16), 2, axis=1)
    parts = [lax.bitcast_convert_type(part, jnp.int16) for part in (low | high << 8, rest)]
    return join_row(parts, LANES)


def from_pairs(rows: Array, count: int) -> tuple[Array, Array]:
    """The reverse, for `count` codes. The rest keeps its padding."""
    pairs = rows[..., : count // 2].astype(jnp.int32)
    in_order = jnp.concatenate([pairs, pairs >> 8], axis=-1)
    codes = lax.bitcast_convert_type(in_order.astype(jnp.int8), FP8)
    rest = rows[..., round_up(count // 2, LANES) :]
    return codes, lax.bitcast_convert_type(rest, jnp.bfloat16)


def quantize_tiles(values: Array, least_scale: float) -> tuple[Array, Array]:
    """The codes of the last axis, and its scale."""
    values = values.astype(F32)
    multiplier, scale = tile_scaling(amax_bits(values), least_scale)
    return to_codes(values * multiplier[..., None], FP8, via_fp16=False), scale


def amax_bits(values: Array) -> Array:
    """Along the last axis. Magnitudes are ordered as their bits are."""
    return to_bits(jnp.abs(values)).max(axis=-1)


def tile_scaling(amax: Array, least_scale: float) -> tuple[Array, Array]:
    """The least power of two that brings `amax_bits` within 448, or 1.75 * 2**8.

    A GPU's division is approximate, so its reciprocal comes first, which is made from the bits too.
    """
    exponent = jnp.maximum(scale_exponents(amax, 448), 127 + int(math.log2(least_scale)))
    return power_of_two(254 - exponent), power_of_two(exponent)


def to_bytes(values: Array) -> Array:
    width = values.shape[1] * values.dtype.itemsize
    return lax.bitcast_convert_type(values, jnp.uint8).reshape(len(values), width)


def from_bytes(stored: Array, dtype: DTypeLike) -> Array:
    size = jnp.dtype(dtype).itemsize
    by_value = stored.reshape(*stored.shape[:-1], stored.shape[-1] // size, size)
    return lax.bitcast_convert_type(by_value, dtype)
