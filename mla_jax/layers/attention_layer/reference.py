"""`attention_layer` in NumPy, from the references of its ops."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.models.rope import rope_tables
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights
from mla_jax.ops.compressor.reference import compressor, with_ends
from mla_jax.ops.expand_kv.reference import expand_kv
from mla_jax.ops.merge_attention.reference import merge_attention
from mla_jax.ops.mla_preprocess.reference import mla_preprocess
from mla_jax.ops.mla_prolog.reference import mla_prolog
from mla_jax.ops.paged_attention.reference import Attended, live_sequences, locate, paged_attention
from mla_jax.ops.project_out.reference import project_out
from mla_jax.ops.quant_matmul.reference import f32, matmul
from mla_jax.ops.read_cache.reference import read_cache
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.runtime.types import Indices, Tensor


class LayerOutput(NamedTuple):
    out: np.ndarray
    cache: Cache


def attention_layer(
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    expanded: Collection[int] = (),
    indices: Indices | None = None,
) -> LayerOutput:
    """The forms round at different points. `expanded` lists the sequences that take that one.

    Near a tie, rounding decides a selection. So `indices` are given, and are checked apart.
    """
    batch = page_table, kv_lens, cu_q_lens
    positions, slots = locate(len(x), cache, *batch)
    tables = rope_tables(weights.config, positions)
    qkv = mla_preprocess(x, weights, *tables, positions=positions)
    cache = write_cache(cache, qkv.latent, qkv.k_rope, slots)
    scale = weights.config.softmax_scale
    q = qkv.q_nope, qkv.q_rope
    latents = paged_attention(*q, cache, *batch, scale, indices=indices, sinks=weights.sinks).out
    out = f32(project_out(latents, weights, gate=qkv.gate))

    chunk_lens = [length if i in expanded else 0 for i, length in enumerate(np.asarray(kv_lens))]
    for rows, context in live_sequences(cache, page_table, chunk_lens, cu_q_lens):
        cos, sin = (table[rows] for table in tables)
        own = mla_preprocess(x[rows], weights, cos, sin, positions=positions[rows], absorbed=False)
        values = _attend_expanded(own.q_nope, own.q_rope, weights, cache, context)
        out[rows] = project_out(values, weights, absorbed=False, gate=own.gate)
    return LayerOutput(np.where(slots[:, None] < 0, 0, out).astype(x.dtype), cache)


def v4_layer(
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    window_table: Indices,
    indices: Indices | None = None,
) -> LayerOutput:
    """Without `indices`, a token sees all of its entries."""
    assert isinstance(weights, V4Weights) and weights.sinks is not None
    assert cache.window_rows is not None
    config, lengths = weights.config, (kv_lens, cu_q_lens)
    positions, slots = locate(len(x), cache.window_rows, window_table, *lengths)
    cos, sin = rope_tables(config, positions)
    q, kv, *_ = mla_prolog(x, weights, cos, sin)
    window_rows = write_cache(cache.window_rows, kv, None, slots)
    if window_rows.ends is not None:
        window_rows = with_ends(window_rows, window_rows, window_table, *lengths)
    cache = dataclasses.replace(cache, window_rows=window_rows)

    scale, size = config.softmax_scale, config.sliding_window
    parts = [paged_attention(q, None, window_rows, window_table, *lengths, scale, window=size)]
    if config.compress_ratio:
        cache = compressor(x, weights, cache, page_table, kv_lens, cu_q_lens, window_table)
        parts.append(paged_attention(q, None, cache, page_table, *lengths, scale, indices=indices))
    parts.append(Attended(np.zeros_like(q), np.tile(f32(weights.sinks), (len(x), 1))))
    attended, _ = merge_attention(*map(np.stack, zip(*parts, strict=True)))
    out = project_out(attended, weights, cos=cos, sin=sin)
    return LayerOutput(np.where(positions[:, None] < 0, 0, out).astype(x.dtype), cache)


def _attend_expanded(
    q_nope: np.ndarray, q_rope: np.ndarray, weights: Weights, cache: Cache, slots: np.ndarray
) -> np.ndarray:
    """For one sequence's last tokens, in float64."""
    latent, k_rope = read_cache(cache, slots)
    assert k_rope is not None
    k_nope, values = expand_kv(latent.astype(q_nope.dtype), weights)
    scores = matmul(q_nope.transpose(1, 0, 2), k_nope.transpose(1, 2, 0))
    scores += matmul(q_rope.transpose(1, 0, 2), k_rope.astype(q_rope.dtype).T)
    is_seen = np.tri(len(q_nope), len(slots), len(slots) - len(q_nope), dtype=bool)
    scores = np.where(is_seen, scores * weights.config.softmax_scale, -np.inf)
    powers = np.exp(scores - scores.max(axis=2, keepdims=True))
    out = matmul(powers / powers.sum(axis=2, keepdims=True), values.transpose(1, 0, 2))
    return out.transpose(1, 0, 2).astype(q_nope.dtype)
