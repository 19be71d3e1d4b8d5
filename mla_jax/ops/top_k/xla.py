"""Top-k on XLA, whose own selection is exact and lets the lower position win."""

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32, MAX_INT32
from pallas_kernels.top_k.operands import TopKOperands, ordered_bits


def top_k(operands: TopKOperands, target: Target) -> Array:
    scores, lengths, k = operands.scores, operands.lengths[:, None], operands.k
    # The CPU's fast selection takes only floats. It would tell -0 from 0, and prefer a NaN.
    order = ordered_bits(scores)
    plain = lax.bitcast_convert_type(jnp.where(order < 0, -order | ~MAX_INT32, order), F32)
    is_seen = jnp.arange(scores.shape[1], dtype=jnp.int32)[None] < lengths
    _, positions = lax.top_k(jnp.where(is_seen, plain, -jnp.inf), min(k, scores.shape[1]))
    positions = jnp.sort(positions, axis=1, stable=False)
    positions = jnp.where(positions < lengths, positions, -1)
    return jnp.pad(positions, [(0, 0), (0, k - positions.shape[1])], constant_values=-1)
