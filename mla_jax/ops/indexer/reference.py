"""`indexer` in NumPy: a token at a time, in float64."""

import dataclasses
from typing import NamedTuple

import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.models.compressor import Pooling
from mla_jax.models.config import RopeOrder
from mla_jax.models.mla import MlaWeights
from mla_jax.models.rope import rope_tables
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights
from mla_jax.ops.compressor.reference import project_rows
from mla_jax.ops.paged_attention.reference import locate, visible_keys
from mla_jax.ops.qkv.reference import normalise, rotate_channels, rotate_end
from mla_jax.ops.quant_matmul.reference import f32, linear, matmul, rounded
from mla_jax.ops.read_cache.reference import read_cache
from mla_jax.ops.top_k.reference import top_k
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.runtime.types import Indices, Tensor


class Indexed(NamedTuple):
    indices: np.ndarray
    cache: Cache
    scores: np.ndarray  # [tokens, keys], with minus infinity for those that a token cannot see


def indexer(
    x: Tensor,
    q_latent: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
) -> Indexed:
    if isinstance(weights, V4Weights):
        return _select_entries(x, q_latent, weights, cache, (page_table, kv_lens, cu_q_lens))
    assert isinstance(weights, MlaWeights) and weights.indexer and cache.indexer
    own, config, dtype = weights.indexer, weights.config, x.dtype
    positions, slots = locate(len(x), cache, page_table, kv_lens, cu_q_lens)
    order: RopeOrder = "pairs" if config.indexer_rope_interleave else "halves"
    cos, sin = rope_tables(dataclasses.replace(config, rope_order=order), positions)

    def rotate_head(values: np.ndarray) -> np.ndarray:
        start = values.shape[2] - cos.shape[1] if config.indexer_rope_last else 0
        ahead, turned, rest = np.split(values, [start, start + cos.shape[1]], axis=2)
        return np.concatenate([ahead, rotate_channels(turned, cos, sin, order), rest], axis=2)

    normed = rounded(normalise(f32(x), weights.down.input_norm), dtype)
    k = rounded(linear(normed, own.k_down, dtype), dtype)
    k = rotate_head(normalise(k - k.mean(axis=1, keepdims=True), own.k_norm)[:, None])[:, 0]
    q = rounded(linear(f32(q_latent), own.q_up, dtype), dtype)
    q = rounded(rotate_head(q.reshape(len(x), own.head_weights.fan_out, k.shape[1])), dtype)
    head_weights = linear(normed, own.head_weights, dtype) / np.sqrt(own.q_up.fan_out)

    if own.pool_gate is None:
        keys, size = write_cache(cache.indexer, k, None, slots), 1
    else:
        assert cache.tails is not None and own.pool_bias is not None
        gates = rounded(linear(normed, own.pool_gate, dtype), dtype)
        tails = write_cache(cache.tails, k, gates, slots)
        cache, size = dataclasses.replace(cache, tails=tails), len(own.pool_bias)
        keys = _pool_keys(cache, own.pool_bias, slots[(slots >= 0) & (slots % size == size - 1)])
    scores = index_scores(q, head_weights, keys, page_table, kv_lens, cu_q_lens)
    best = top_k(scores, (config.index_topk or 0) // size, (positions + 1) // size)
    return Indexed(
        _tokens_of(best, positions, size), dataclasses.replace(cache, indexer=keys), scores
    )


def _pool_keys(cache: Cache, position_bias: Tensor, last_slots: np.ndarray) -> Cache:
    """The keys, with those of the pools that end at these slots."""
    assert cache.indexer is not None and cache.tails is not None
    size, width = position_bias.shape
    values, gates = read_cache(cache.tails, (last_slots[:, None] + np.arange(1 - size, 1)).ravel())
    assert gates is not None
    odds = np.exp(gates.astype(np.float64).reshape(-1, size, width) + np.asarray(position_bias))
    pooled = (odds * f32(values).reshape(odds.shape)).sum(axis=1) / odds.sum(axis=1)
    return write_cache(cache.indexer, f32(pooled), None, last_slots // size)


def _tokens_of(pools: np.ndarray, positions: np.ndarray, size: int) -> np.ndarray:
    """Those of each row's pools, and those after its last whole one."""
    indices = np.full((len(pools), (pools.shape[1] + 1) * size - 1), -1, np.int32)
    for row, (own, keys) in enumerate(zip(pools, positions + 1, strict=True)):
        tokens = np.arange(keys)
        tokens = tokens[np.isin(tokens // size, own) | (tokens // size == keys // size)]
        indices[row, : len(tokens)] = tokens
    return indices


def _select_entries(
    x: Tensor,
    q_latent: Tensor,
    weights: V4Weights,
    cache: Cache,
    batch: tuple[Indices, Indices, Indices],
) -> Indexed:
    config, q_up, dtype = weights.config, weights.index_q_up, x.dtype
    _, kv_lens, cu_q_lens = batch
    assert q_up and cache.indexer and config.index_n_heads and config.index_topk
    positions, bounds = np.full(len(x), -1), np.asarray(cu_q_lens)
    for length, start, stop in zip(np.asarray(kv_lens), bounds[:-1], bounds[1:], strict=True):
        if length:
            positions[start:stop] = np.arange(length - (stop - start), length)
    q = rounded(linear(f32(q_latent), q_up, dtype), dtype).reshape(len(x), config.index_n_heads, -1)
    q = rounded(rotate_end(q, config, positions, bool(config.indexer_rope_interleave)), dtype)
    start = Pooling.of(config).row_width
    head_weights = project_rows(x, weights)[:, start : start + config.index_n_heads]
    scores = index_scores(q, head_weights / np.sqrt(q_up.fan_out), cache.indexer, *batch)
    lengths = (positions + 1) // cache.compress_ratio
    return Indexed(top_k(scores, config.index_topk, lengths), cache, scores)


def index_scores(
    q: Tensor,
    head_weights: Tensor,
    keys: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
) -> np.ndarray:
    scores = np.full((len(q), np.shape(page_table)[1] * keys.page_size), -np.inf)
    for rows, counts, slots in visible_keys(keys, page_table, kv_lens, cu_q_lens):
        context, _ = read_cache(keys, slots)
        for row, seen in zip(rows, counts, strict=True):
            products = np.maximum(matmul(q[row], context[:seen].T), 0)
            scores[row, :seen] = matmul(head_weights[row], products)
    return scores
