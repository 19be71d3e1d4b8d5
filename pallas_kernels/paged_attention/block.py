"""Attention to one block of keys that are at hand as values, for the TPU kernel and for XLA."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import softmax
from pallas_kernels.common.masks import hide_keys
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.tile_math import common_dtype, dot
from pallas_kernels.paged_attention.operands import Scales


class KeyBlock(NamedTuple):
    """One field of a block of keys, as stored. Latents past the sequence's end must be finite."""

    values: Array
    token_axis: int = 0


def attend_block(
    state: SoftmaxState,
    q: Sequence[Array],
    keys: Sequence[KeyBlock],
    visible: Array | None,
    scales: Scales,
    is_selected: Array | None = None,
    sliding_window: int | None = None,
    round_weights: Callable[[Array], Array] = lambda weights: weights,
) -> SoftmaxState:
    """Each row sees the block's first `visible` keys, which is `[rows, 1]`, or else all.

    Of those, it sees only the ones that `is_selected`, which is `[rows, keys]`, and that lie
    in its `sliding_window`. `round_weights` is for a caller that has widened q and the keys.
    """
    q_nope, latent = q[0], keys[0]
    dtype = common_dtype(q_nope.dtype, latent.values.dtype)
    latents = latent.values.astype(dtype)
    scores = dot(q_nope, latents, contract=1 - latent.token_axis) * scales.latent
    if len(keys) > 1:
        q_rope, rope = q[1], keys[1]
        scores += dot(q_rope, rope.values, contract=1 - rope.token_axis) * scales.rope
    if visible is not None:
        key_index = lax.broadcasted_iota(jnp.int32, (1, scores.shape[1]), 1)
        scores = hide_keys(scores, key_index, visible, sliding_window)
    if is_selected is not None:
        scores = jnp.where(is_selected, scores, -jnp.inf)

    def add_values(acc: Array, weights: Array) -> Array:
        return acc + dot(round_weights(weights).astype(dtype), latents, contract=latent.token_axis)

    return softmax.update(state, softmax.weigh(state.row_max, scores), add_values)
