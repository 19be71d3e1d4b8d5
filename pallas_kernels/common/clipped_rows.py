"""The row of Ascend's prolog with scales of its own, which are no powers of two."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.scaled_rows import TILE_CHANNELS, to_bytes
from pallas_kernels.common.tile_math import F32, code_range, to_codes

_LEAST_AMAX = 1e-4


@dataclasses.dataclass(frozen=True)
class ClippedRow:
    """The latent's codes, the bfloat16 rope key, and a float32 scale for each tile of codes.

    Their bytes lie in an array of the codes' dtype.
    """

    latent: int
    rope: int
    dtype: np.dtype

    @property
    def tiles(self) -> int:
        return self.latent // TILE_CHANNELS

    @property
    def rope_start(self) -> int:
        return self.latent

    @property
    def scales_start(self) -> int:
        return self.latent + 2 * self.rope

    @property
    def width(self) -> int:
        return self.scales_start + 4 * self.tiles

    def scales(self, amax: Array, clip: Array | None) -> Array:
        """The largest code stands for a tile's amax, or for the share `clip` of it."""
        peak = jnp.maximum(amax, _LEAST_AMAX)
        return (peak if clip is None else peak * clip) / code_range(self.dtype)[1]

    def codes(self, values: Array, scales: Array) -> Array:
        """As far below zero as above, so int8 has no -128."""
        limit = code_range(self.dtype)[1]
        return to_codes(jnp.clip(values / scales, -limit, limit), self.dtype, via_fp16=False)

    def pack(self, fields: Sequence[Array], clip: Array | None) -> Array:
        """From floats `[tokens, n]` to `[tokens, width]`."""
        latent, k_rope = fields
        tiles = latent.astype(F32).reshape(len(latent), self.tiles, TILE_CHANNELS)
        scales = self.scales(jnp.abs(tiles).max(axis=2), None if clip is None else clip[0])
        codes = self.codes(tiles, scales[..., None]).reshape(latent.shape)
        parts = [to_bytes(part) for part in (codes, k_rope.astype(jnp.bfloat16), scales)]
        return lax.bitcast_convert_type(jnp.concatenate(parts, axis=1), self.dtype)
