"""The merge on XLA."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.records import record


@record
class MergeOperands:
    out: Array  # [parts, tokens, heads, width]
    lse: Array  # float32 [parts, tokens, heads], in base e


def merge_attention(operands: MergeOperands, target: Target) -> tuple[Array, Array]:
    outs, lses = operands.out, operands.lse
    if len(outs) == 0:
        return jnp.zeros(outs.shape[1:], outs.dtype), jnp.full(lses.shape[1:], -jnp.inf, F32)
    return merge(list(outs), list(lses))


def merge(
    outs: Sequence[Array], lses: Sequence[Array], sinks: Array | None = None
) -> tuple[Array, Array]:
    """The parts are added one by one: to reduce over them, the CPU would copy them to float32.

    `sinks` is `[heads]`: the `lse` of one more part, whose `out` is zero.
    """
    scores = [*lses] if sinks is None else [*lses, sinks.astype(F32)[None]]
    highest = functools.reduce(jnp.maximum, scores)
    # In a row without keys, one infinity would be subtracted from another.
    shift = jnp.where(highest == -jnp.inf, 0, highest)
    weights = [jnp.exp(score - shift) for score in scores]
    total, merged = functools.reduce(jnp.add, weights), jnp.zeros(outs[0].shape, F32)
    for out, lse, weight in zip(outs, lses, weights, strict=False):
        term = out.astype(F32) * (weight / total)[..., None]
        # A part without keys may hold NaN, which a weight of zero would not remove.
        merged += jnp.where(lse[..., None] == -jnp.inf, 0, term)
    return merged.astype(outs[0].dtype), shift + jnp.log(total)
