"""`compressor` in NumPy: a token at a time, in float64, and always through the tails."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.models.compressor import Pooling
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights
from mla_jax.ops.paged_attention.reference import live_sequences
from mla_jax.ops.qkv.reference import normalise, rotate_end
from mla_jax.ops.quant_matmul.reference import f32, linear
from mla_jax.ops.write_cache.reference import with_arrays, write_cache
from mla_jax.runtime.types import Indices, Tensor


def project_rows(x: Tensor, weights: V4Weights) -> np.ndarray:
    assert weights.compressor is not None
    normed = normalise(f32(x), weights.down.input_norm)
    return linear(normed, weights.compressor.projection, x.dtype)


def compressor(
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    window_table: Indices,
) -> Cache:
    assert isinstance(weights, V4Weights) and weights.compressor is not None
    assert cache.window_rows is not None and cache.tails is not None
    config, own, pooling = weights.config, weights.compressor, Pooling.of(weights.config)
    rows, tails = project_rows(x, weights), np.array(cache.tails.arrays[0])
    pooled, firsts, slots = [], [], []
    for tokens, context in live_sequences(cache.window_rows, window_table, kv_lens, cu_q_lens):
        sequence = np.searchsorted(np.asarray(cu_q_lens), tokens[0], side="right") - 1
        pages = np.asarray(page_table)[sequence]
        page, offset = np.divmod(context, cache.window_rows.page_size)
        offset %= tails.shape[1]
        for position, token in enumerate(tokens, len(context) - len(tokens)):
            tails[page[position], offset[position]] = rows[token, : pooling.row_width]
            if (position + 1) % pooling.ratio == 0:
                members = slice(max(position + 1 - pooling.span, 0), position + 1)
                pooled.append(
                    _pool(tails[page[members], offset[members]], own.position_bias, pooling)
                )
                firsts.append(position + 1 - pooling.ratio)
                column, within = divmod(position // pooling.ratio, cache.page_size)
                slots.append(pages[column] * cache.page_size + within)

    entries, keys = np.split(f32(np.reshape(pooled, (-1, 1, pooling.channels))), cache.widths, 2)
    pairs = config.rope_order == "pairs"
    entries = rotate_end(normalise(entries, own.entry_norm), config, firsts, pairs)
    indexer = cache.indexer
    if indexer is not None:
        pairs = bool(config.indexer_rope_interleave)
        keys = rotate_end(normalise(keys, own.key_norm), config, firsts, pairs)
        indexer = write_cache(indexer, keys[:, 0], None, slots)
    written = write_cache(cache, entries[:, 0], None, slots)
    batch = window_table, kv_lens, cu_q_lens
    own_tails = with_ends(with_arrays(cache.tails, [tails]), cache.window_rows, *batch)
    return dataclasses.replace(written, indexer=indexer, tails=own_tails)


def with_ends(
    part: Cache, window_rows: Cache, window_table: Indices, kv_lens: Indices, cu_q_lens: Indices
) -> Cache:
    """How far each page has been written, after this step."""
    ends = np.array(part.ends)
    for tokens, context in live_sequences(window_rows, window_table, kv_lens, cu_q_lens):
        for position in range(len(context) - len(tokens), len(context)):
            page, offset = divmod(context[position], window_rows.page_size)
            ends[page] = max(ends[page] if offset else 0, position + 1)
    return dataclasses.replace(part, ends=jnp.asarray(ends))


def _pool(rows: np.ndarray, position_bias: Tensor, pooling: Pooling) -> np.ndarray:
    """A sequence's first entry has only the last of its members."""
    members = np.arange(pooling.span)[-len(rows) :]
    by_group = rows.astype(np.float64).reshape(len(rows), 2, pooling.groups, pooling.channels)
    values, gates = by_group[np.arange(len(rows)), :, members // pooling.ratio].swapaxes(0, 1)
    gates = gates + np.asarray(position_bias)[members]
    odds = np.exp(gates - gates.max(axis=0))
    return (odds * values).sum(axis=0) / odds.sum(axis=0)
