"""Online softmax over blocks of keys, in float32 and base 2. A row is one head of one token.

A row's statistics are columns, `[rows, 1]`, which broadcast over a tile. GPU kernels can only hold
them flat, and pass a `spread` that does the broadcast.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Leaf

# This is finite, so that a row that has seen no key yet never subtracts one infinity from another.
LOWEST_SCORE = -1e30

# It takes a value for each row, and the shape of the tile that they are applied to.
Spread = Callable[[Array, tuple[int, ...]], Array]


class SoftmaxState(NamedTuple, Generic[Leaf]):
    row_max: Leaf  # the highest score so far
    row_sum: Leaf  # the sum of exp2(score - row_max)
    acc: Leaf  # [rows, latent]: the values, summed with those weights


class Weighed(NamedTuple):
    """A block of keys."""

    row_max: Array  # the highest score, this block's included
    weights: Array  # exp2(score - row_max)
    rescale: Array  # what the sums over earlier blocks must be multiplied by


def _as_column(column: Array, shape: tuple[int, ...]) -> Array:
    return column


def start(rows: tuple[int, ...], latent: int) -> SoftmaxState:
    row_max = jnp.full((*rows, 1), LOWEST_SCORE, F32)
    return SoftmaxState(row_max, jnp.zeros_like(row_max), jnp.zeros((*rows, latent), F32))


def weigh(row_max: Array, scores: Array, spread: Spread = _as_column, key_axis: int = 1) -> Weighed:
    """Takes a block's scores to its weights."""
    highest = scores.max(axis=key_axis, keepdims=row_max.ndim == scores.ndim)
    new_max = jnp.maximum(row_max, highest)
    weights = jnp.exp2(scores - spread(new_max, scores.shape))
    return Weighed(new_max, weights, rescale=jnp.exp2(row_max - new_max))


def update(
    state: SoftmaxState,
    block: Weighed,
    add_values: Callable[[Array, Array], Array],
    spread: Spread = _as_column,
) -> SoftmaxState:
    """Takes in a block of keys. `add_values(acc, weights)` gives `acc + weights @ values`."""
    keepdims = state.row_sum.ndim == block.weights.ndim
    row_sum = state.row_sum * block.rescale + block.weights.sum(axis=1, keepdims=keepdims)
    acc = add_values(state.acc * spread(block.rescale, state.acc.shape), block.weights)
    return SoftmaxState(block.row_max, row_sum, acc)


def add_terms(
    state: SoftmaxState, terms: Sequence[tuple[Array, Array]], spread: Spread = _as_column
) -> SoftmaxState:
    """Takes in pairs of a score and its value one by one, with no product, and in base e."""
    row_max = functools.reduce(jnp.maximum, [score for score, _ in terms], state.row_max)
    rescale = jnp.exp(state.row_max - row_max)
    row_sum, acc = state.row_sum * rescale, state.acc * spread(rescale, state.acc.shape)
    for score, value in terms:
        weight = jnp.exp(score - row_max)
        row_sum, acc = row_sum + weight, acc + value * spread(weight, acc.shape)
    return SoftmaxState(row_max, row_sum, acc)


def mean_factor(row_sum: Array, scale: Array | float) -> Array:
    """What takes `acc` to the weighted mean, times `scale`. A row that saw no key gets zero."""
    return jnp.where(row_sum == 0, 0, scale / row_sum)


def result(state: SoftmaxState, scale: Array | float, spread: Spread = _as_column) -> Array:
    return state.acc * spread(mean_factor(state.row_sum, scale), state.acc.shape)


def log2_sum(state: SoftmaxState) -> Array:
    """With the `result` so far, this is all that `resume` needs."""
    return state.row_max + jnp.log2(state.row_sum)


def resume(mean: Array, log2_sum: Array) -> SoftmaxState:
    return SoftmaxState(log2_sum, jnp.ones_like(log2_sum), mean)


def log_sum_exp(state: SoftmaxState) -> Array:
    """In base e. A row that saw no key gets minus infinity."""
    return state.row_max * math.log(2) + jnp.log(state.row_sum)
