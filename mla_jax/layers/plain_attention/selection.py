"""The keys that each token of `plain_attention` attends to, in a sparse model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.layers.plain_attention.products import einsum, linear
from mla_jax.models.config import Config
from mla_jax.models.indexer import IndexerWeights, rope_start
from mla_jax.ops.qkv.xla import for_heads, tables_at
from mla_jax.runtime.types import F32
from pallas_kernels.common.tile_math import rms_norm, rotate


def index_scores(
    normed: Array, q_latent: Array, own: IndexerWeights, config: Config, dtype: np.dtype
) -> Array:
    """`[T, keys or whole pools]`, with minus infinity for those that a token cannot see."""
    tokens, pairs, size = len(normed), bool(config.indexer_rope_interleave), config.index_kpool or 1
    rope, start = for_heads(tables_at(config, jnp.arange(tokens), pairs)), rope_start(config)

    def turn(values: Array) -> Array:
        ahead, turning, rest = jnp.split(values, [start, start + config.qk_rope_head_dim], axis=2)
        turned = rotate(turning, rope, pairs).astype(dtype)
        return jnp.concatenate([ahead.astype(dtype), turned, rest.astype(dtype)], axis=2)

    normed, q_latent = normed.astype(dtype), q_latent.astype(dtype)
    q = linear(q_latent, own.q_up, dtype)
    q = turn(q.reshape(tokens, own.head_weights.fan_out, own.k_down.fan_out))
    k = linear(normed, own.k_down, dtype).astype(F32)
    k = turn(rms_norm(k - k.mean(axis=1, keepdims=True), own.k_norm)[:, None])[:, 0]
    if own.pool_gate is not None and own.pool_bias is not None:
        k = _pool(k, linear(normed, own.pool_gate, dtype), own.pool_bias)
    head_weights = linear(normed, own.head_weights, F32) * own.q_up.fan_out**-0.5
    scores = einsum("th,ths->ts", head_weights, jax.nn.relu(einsum("thd,sd->ths", q, k)))
    is_seen = jnp.arange(len(k))[None] < (jnp.arange(tokens)[:, None] + 1) // size
    return jnp.where(is_seen, scores, -jnp.inf)


def _pool(keys: Array, gates: Array, position_bias: Array) -> Array:
    size, width = position_bias.shape
    pools = len(keys) // size
    members, gates = (a[: pools * size].reshape(pools, size, width) for a in (keys, gates))
    weights = jax.nn.softmax(gates.astype(F32) + position_bias[None], axis=1)
    return (weights * members.astype(F32)).sum(axis=1).astype(keys.dtype)


def best_keys(scores: Array, config: Config) -> Array:
    """`[T, T]`. A pool that is not yet full is selected too. The causal mask is still to come."""
    tokens, size = len(scores), config.index_kpool or 1
    count = (config.index_topk or 0) // size
    best = jnp.argsort(-lax.stop_gradient(scores), stable=True)[:, :count]
    pools = jnp.arange(tokens) // size
    return as_mask(best)[:, pools] | (pools[None] == (jnp.arange(tokens)[:, None] + 1) // size)


def as_mask(indices: Array) -> Array:
    """`[T, T]`. Negative and too-large indices are ignored."""
    rows = jnp.arange(len(indices))[:, None]
    at = jnp.zeros((len(indices), len(indices)), bool).at[rows, indices]
    return at.set(True, mode="drop", wrap_negative_indices=False)


def as_indices(is_seen: Array, count: int) -> Array:
    """Rising, and then -1."""
    first = jnp.argsort(~is_seen, stable=True)[:, :count].astype(jnp.int32)
    first = jnp.where(jnp.take_along_axis(is_seen, first, axis=1), first, -1)
    return jnp.pad(first, [(0, 0), (0, count - first.shape[1])], constant_values=-1)
