"""The baselines of V3.2's decode, written as those of the tools' `plain.py` are."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mla_jax.models.indexer import IndexerWeights
from mla_jax.tools.bench import plain
from mla_jax.tools.bench.libraries import Jax, Linear


class PlainIndexer(NamedTuple):
    q_up: Linear
    k_down: Linear
    head_weights: Linear
    gamma: Array
    beta: Array


def plain_indexer(own: IndexerWeights) -> PlainIndexer:
    assert own.k_norm.gamma is not None and own.k_norm.beta is not None
    q_up, k_down, head_weights = map(plain.joined, (own.q_up, own.k_down, own.head_weights))
    return PlainIndexer(q_up, k_down, head_weights, own.k_norm.gamma[0], own.k_norm.beta[0])


def select(
    ops: Jax,
    q: Array,
    head_weights: Array,
    key_pages: Array,
    page_table: Array,
    kv_lens: Array,
    *,
    k: int,
) -> Array:
    """Each sequence has at least `k` keys, which are bfloat16."""
    xp = ops.xp
    keys = plain.decode(ops, key_pages[page_table].reshape(len(q), -1, q.shape[2]), "bfloat16")
    products = ops.cast(q @ keys.swapaxes(1, 2), "float32")
    scores = (xp.clip(products, 0, None) * head_weights[:, :, None]).sum(1)
    return ops.top_k(xp.where(ops.count(scores.shape[1]) < kv_lens[:, None], scores, -jnp.inf), k)


def decode_layer(
    ops: Jax,
    x: Array,
    weights: plain.PlainWeights,
    indexer: PlainIndexer,
    cos: Array,
    sin: Array,
    caches: tuple[Array, Array],
    slots: Array,
    page_table: Array,
    kv_lens: Array,
    *,
    k: int,
    cache_dtype: str,
    sm_scale: float,
) -> tuple[Array, tuple[Array, Array]]:
    assert weights.output is not None
    xp, (pages, key_pages), rope, rank = ops.xp, caches, cos.shape[1], len(weights.q_gamma)

    def rotate(x: Array) -> Array:
        turned = plain.rotate(ops, x[..., :rope], cos, sin)
        return xp.concatenate([turned, ops.cast(x[..., rope:], ops.floats)], -1)

    down, flat = ops.linear(x, weights.down), pages.reshape(-1, pages.shape[2])
    (q_nope, q_rope), flat = plain.qkv(
        ops, x, weights, cos, sin, flat, slots, cache_dtype=cache_dtype, down=down
    )
    key = ops.cast(ops.linear(x, indexer.k_down), "float32")
    key = ops.rms_norm(key - key.mean(-1)[:, None]) * indexer.gamma + indexer.beta
    key = plain.encode(ops, rotate(key[:, None])[:, 0], "bfloat16")
    key_pages = ops.put(key_pages.reshape(-1, key.shape[1]), slots, key).reshape(key_pages.shape)
    q = ops.linear(ops.rms_norm(down[:, :rank]) * weights.q_gamma, indexer.q_up)
    q, head_weights = (
        rotate(q.reshape(len(x), -1, key.shape[1])),
        ops.linear(x, indexer.head_weights),
    )
    positions = select(ops, q, head_weights, key_pages, page_table, kv_lens, k=k)

    # Each selected row serves as a page of one token.
    size, sequence = pages.shape[1], ops.count(len(x))[:, None]
    chosen = page_table[sequence, positions // size] * size + positions % size
    latents = plain.decode_attention(
        ops,
        q_nope,
        q_rope,
        flat[:, None],
        chosen,
        kv_lens,
        cache_dtype=cache_dtype,
        sm_scale=sm_scale,
    )
    values = xp.einsum("thl,hvl->thv", latents, weights.value_up)
    out = plain.matmul(ops, values.reshape(len(x), -1), weights.output)
    return out, (flat.reshape(pages.shape), key_pages)
