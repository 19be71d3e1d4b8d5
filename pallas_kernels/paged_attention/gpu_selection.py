"""A selection as a mask on a GPU: a bit for each key of each token."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.memory import full, iota, spread
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS

_WORD = 32


def selection_bits(selected: Array, capacity: int) -> Array:
    """int32 `[tokens, words]`. Positions are distinct, so adding their bits sets them."""
    words = jnp.zeros((len(selected), round_up(capacity, BLOCK_KEYS) // _WORD), jnp.int32)
    at = words.at[jnp.arange(len(selected))[:, None], selected // _WORD]
    return at.add(1 << selected % _WORD, mode="drop", wrap_negative_indices=False)


def load_words(bits: Ref, tokens: Array, position: Array, by_row: Indexed) -> list[Array]:
    """For each row, its token's two words for the block of keys at `position`."""
    tokens = jnp.minimum(tokens, len(bits) - 1)
    first = lax.div(position, _WORD) + full(tokens.shape, 0, by_row.layout, jnp.int32)
    return [by_row.take(bits, (tokens, first + word)) for word in range(BLOCK_KEYS // _WORD)]


def hide_unselected(scores: Array, words: list[Array], row_axis: int) -> Array:
    key = iota(scores.shape, 1 - row_axis)
    low, high = (spread(word, scores.shape, row_axis) for word in words)
    bit = jnp.where(key < _WORD, low, high) >> (key & _WORD - 1) & 1
    return jnp.where(bit == 1, scores, -jnp.inf)
