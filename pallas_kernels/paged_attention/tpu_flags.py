"""A tile's selections on a TPU, as a bit in VMEM for each token and key.

Position `(16 * word + bit) * 128 + lane` is a bit of `words[token, word, lane]`. A TPU has no fast
scatter, so a token's words are one product: of its positions' bits, each in the row of its word,
with their lanes as a one-hot matrix. Positions are distinct, so that sum sets each bit once.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.tile_math import F32, dot, round_up
from pallas_kernels.common.types import Ref
from pallas_kernels.tpu.limits import LANES, SUBLANES
from pallas_kernels.tpu.scalars import divide

_WORD_BITS = 16  # The product's float32 sums are exact up to 24.


def padded_selection(selected: Array) -> Array:
    return jnp.pad(selected, [(0, 0), (0, -selected.shape[1] % LANES)], constant_values=-1)


def flag_scratch(tokens: int, keys: int) -> Ref:
    return pltpu.VMEM((tokens, _word_count(keys), LANES), jnp.int32)


def flag_bytes(tokens: int, keys: int, k: int) -> int:
    """VMEM for the words, two tiles of positions, and both sides of a product in two forms."""
    words, k = _word_count(keys), round_up(k, LANES)
    return 4 * (tokens * (words * LANES + 2 * k) + 2 * (words + LANES) * k)


def _word_count(keys: int) -> int:
    """The product's bfloat16 side has whole tiles, of 16 rows."""
    return round_up(pl.cdiv(keys, _WORD_BITS * LANES), 2 * SUBLANES)


@dataclasses.dataclass(frozen=True)
class Flags:
    selected: Ref  # [tokens, k]
    words: Ref

    def build(self, tokens: Array) -> None:
        """Sets the words of the tile's first `tokens`."""

        def in_row(row: Array, values: Array | float, rows: int) -> Array:
            is_own = lax.broadcasted_iota(jnp.int32, (rows, row.shape[1]), 0) == row
            return jnp.where(is_own, values, 0.0).astype(jnp.bfloat16)

        @pl.loop(0, tokens)
        def _for_each_token(token: Array) -> None:
            # These are shifts, so -1 is in word -1, which has no row.
            chunk, lane = divide(self.selected[pl.ds(token, 1)], LANES)
            word, bit = divide(chunk, _WORD_BITS)
            bits = in_row(word, (1 << bit).astype(F32), self.words.shape[1])
            self.words[token] = dot(bits, in_row(lane, 1.0, LANES)).astype(jnp.int32)

    def read(self, first: Array, count: int, heads: int, first_key: Array, keys: int) -> Array:
        """Booleans `[count * heads, keys]`, for tokens from `first`. The keys are whole lanes."""
        first_chunk, _ = divide(first_key, LANES)
        chunks = []
        for chunk in range(keys // LANES):
            word, bit = divide(first_chunk + chunk, _WORD_BITS)
            own = self.words[pl.ds(first, count), pl.ds(word, 1)] & (1 << bit)
            chunks.append(jnp.broadcast_to(own, (count, heads, LANES)).reshape(-1, LANES))
        return jnp.concatenate(chunks, axis=1) != 0
