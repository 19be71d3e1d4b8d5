"""Online softmax over blocks of keys, in float32 and base 2. A row is one head of one token."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.tile_math import F32, common_dtype, dot

# Finite, so that a row that has seen no key yet never subtracts one infinity from another.
LOWEST_SCORE = -1e30


class Softmax(NamedTuple):
    top: Array  # [rows, 1]: the highest score so far
    total: Array  # [rows, 1]: of the weights, relative to `top`
    sums: Array  # [rows, latent]: of the weighted latents, likewise


class Keys(NamedTuple):
    """One part of a block of keys. Those past the sequence's end must be finite."""

    values: Array
    token_axis: int = 0


def start(rows: tuple[int, ...], latent: int) -> Softmax:
    top = jnp.full((*rows, 1), LOWEST_SCORE, F32)
    return Softmax(top, jnp.zeros_like(top), jnp.zeros((*rows, latent), F32))


def attend(
    state: Softmax, q: Sequence[Array], keys: Sequence[Keys], visible: Array | None, factors: Any
) -> Softmax:
    """Each row sees the block's first `visible` keys, which is `[rows, 1]`, or else all."""
    dtype = common_dtype(q[0].dtype, keys[0].values.dtype)
    latents, axis = keys[0].values.astype(dtype), keys[0].token_axis
    scores = dot(q[0], latents, contract=1 - axis) * factors[0]
    scores += dot(q[1], keys[1].values, contract=1 - keys[1].token_axis) * factors[1]
    if visible is not None:
        key_index = lax.broadcasted_iota(jnp.int32, (1, scores.shape[1]), 1)
        scores = jnp.where(key_index < visible, scores, -jnp.inf)

    top = jnp.maximum(state.top, scores.max(axis=1, keepdims=True))
    weights, decay = jnp.exp2(scores - top), jnp.exp2(state.top - top)
    return Softmax(
        top,
        state.total * decay + weights.sum(axis=1, keepdims=True),
        state.sums * decay + dot(weights.astype(dtype), latents, contract=axis),
    )


def result(state: Softmax, factors: Any) -> Array:
    """Zeros for a row that saw no key."""
    return state.sums * jnp.where(state.total == 0, 0, factors[2] / state.total)


def log_sum_exp(state: Softmax) -> Array:
    """In base e; minus infinity for a row that saw no key."""
    return state.top * math.log(2) + jnp.log(state.total)
