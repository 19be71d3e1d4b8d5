"""V4's vector in fp8 with its own scales. Its last channels, which RoPE turns, stay in bfloat16."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common import scaled_rows
from pallas_kernels.common.scaled_rows import FP8, LANES, from_bytes, from_pairs, to_bytes, to_pairs
from pallas_kernels.common.tile_math import F32, power_of_two, round_up

VECTOR_TILE = 64  # This many channels share a scale.
SCALE_BYTES = 8  # A vector has an exponent for each tile, and then zeros.


@dataclasses.dataclass(frozen=True)
class ScalePages:
    """The pages of vLLM and FlashMLA: each token's codes and rope, and then each token's scales.

    A page is padded to whole rows of `row_bytes`, so the scales fill a few more rows of the array.
    """

    row_bytes: int

    @property
    def scales_a_row(self) -> int:
        return self.row_bytes // SCALE_BYTES

    def rows(self, page_size: int) -> int:
        return page_size + -(-page_size // self.scales_a_row)

    def page_size(self, rows: int) -> int:
        return rows - -(-rows // (self.scales_a_row + 1))

    def join(self, pages: Array) -> Array:
        """From `[..., rows, row_bytes]` to a row for each token, which ends with its scales."""
        size, batch = self.page_size(pages.shape[-2]), pages.shape[:-2]
        scales = pages[..., size:, :].reshape(*batch, -1, SCALE_BYTES)[..., :size, :]
        return jnp.concatenate([pages[..., :size, :], scales], axis=-1)

    def split(self, rows: Array) -> Array:
        """The reverse, from `[pages, page size, row_bytes + SCALE_BYTES]`."""
        pages, size, _ = rows.shape
        scales = rows[..., self.row_bytes :].reshape(pages, size * SCALE_BYTES)
        scales = _padded(scales, -size * SCALE_BYTES % self.row_bytes)
        scale_rows = scales.reshape(pages, self.rows(size) - size, self.row_bytes)
        return jnp.concatenate([rows[..., : self.row_bytes], scale_rows], axis=1)


@dataclasses.dataclass(frozen=True)
class ScaledVector:
    """In uint8, a token has its codes, its rope channels, and its scales' exponents.

    In int16 it is for a TPU, and begins as a `ScaledRow` does, with zeros for the rope channels'
    codes. Then come bfloat16 scales, zeros, and the rope channels, in the lanes that need them.
    """

    channels: int
    rope: int
    unit: np.dtype

    @property
    def plain(self) -> int:
        return self.channels - self.rope

    @property
    def tiles(self) -> int:
        return self.plain // VECTOR_TILE

    @property
    def is_in_bytes(self) -> bool:
        return self.unit.itemsize == 1

    @property
    def pages(self) -> ScalePages | None:
        return ScalePages(self.width) if self.is_in_bytes else None

    @property
    def width(self) -> int:
        """That of the array."""
        if self.is_in_bytes:
            return self.plain + 2 * self.rope
        return round_up(self.channels // 2, LANES) + round_up(self.tiles + self.rope, LANES)

    def pack(self, fields: Sequence[Array]) -> Array:
        """From floats `[tokens, channels]` to a row for each token."""
        (vectors,), tokens = fields, len(fields[0])
        tiles = vectors[:, : self.plain].reshape(tokens, self.tiles, VECTOR_TILE)
        codes, scales = scaled_rows.quantize_tiles(tiles, scaled_rows.LEAST_KEY_SCALE)
        return self.join(codes.reshape(tokens, self.plain), scales, vectors[:, self.plain :])

    def join(self, codes: Array, scales: Array, rope: Array) -> Array:
        """From fp8, float32 and any floats to a row for each token."""
        rope = rope.astype(jnp.bfloat16)
        if self.is_in_bytes:
            exponents = (lax.bitcast_convert_type(scales, jnp.int32) >> 23).astype(jnp.uint8)
            parts = to_bytes(codes), to_bytes(rope), _padded(exponents, SCALE_BYTES - self.tiles)
            return jnp.concatenate(parts, axis=1)
        scales = _padded(scales.astype(jnp.bfloat16), -(self.tiles + self.rope) % LANES)
        return to_pairs(_padded(codes, self.rope), jnp.concatenate([scales, rope], axis=1))

    def unpack(self, rows: Array) -> tuple[Array]:
        """The reverse of `pack`, to float32."""
        codes, scales, rope = self.split(rows)
        tiles = scaled_rows.scale_tiles(codes, scales, self.tiles, VECTOR_TILE)
        return (jnp.concatenate([*tiles, rope] if self.rope else tiles, axis=-1),)

    def split(self, rows: Array) -> tuple[Array, Array, Array]:
        """The reverse of `join`. Padding may follow the codes and the scales."""
        if self.is_in_bytes:
            codes = lax.bitcast_convert_type(rows[..., : self.plain], FP8)
            rope = from_bytes(rows[..., self.plain : self.width], jnp.bfloat16).astype(F32)
            scales = power_of_two(rows[..., self.width :].astype(jnp.int32))
        else:
            codes, rest = from_pairs(rows, self.channels)
            scales = rest.astype(F32)
            rope = scales[..., scales.shape[-1] - self.rope :]
        return codes, scales, rope


def _padded(rows: Array, count: int) -> Array:
    return jnp.pad(rows, [(0, 0), (0, count)])
