"""Attention, a token at a time and in float64."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mla_jax.cache import Cache
from mla_jax.reference.cache import read_cache, write_cache
from mla_jax.reference.front import mla_preprocess
from mla_jax.reference.linear import f32, linear, matmul, rounded
from mla_jax.rope import rope_tables
from mla_jax.weights import Weights


class Attended(NamedTuple):
    out: np.ndarray
    lse: np.ndarray


class LayerOutput(NamedTuple):
    out: np.ndarray
    cache: Cache


def paged_attention(
    q_nope: Any, q_rope: Any, cache: Cache, *batch: Any, sm_scale: float
) -> Attended:
    """`batch` is `page_table, kv_lens, cu_q_lens`."""
    q_nope, q_rope = np.asarray(q_nope), np.asarray(q_rope)
    out, lse = np.zeros_like(q_nope), np.full(q_nope.shape[:2], -np.inf, np.float32)
    for rows, slots in _sequences(cache, *batch):
        latent, k_rope = read_cache(cache, slots)
        assert k_rope is not None
        for seen, row in enumerate(rows, len(slots) - len(rows) + 1):
            scores = matmul(q_nope[row], latent[:seen].T) + matmul(q_rope[row], k_rope[:seen].T)
            scores *= sm_scale
            total = np.logaddexp.reduce(scores, axis=1, keepdims=True)
            out[row], lse[row] = matmul(np.exp(scores - total), latent[:seen]), total[:, 0]
    return Attended(out, lse)


def attention_layer(x: Any, weights: Weights, cache: Cache, *batch: Any) -> LayerOutput:
    positions, slots = np.zeros(len(x), np.int32), np.full(len(x), -1)
    for rows, context in _sequences(cache, *batch):
        positions[rows] = np.arange(len(context))[-len(rows) :]
        slots[rows] = context[-len(rows) :]
    front = mla_preprocess(x, weights, *rope_tables(weights.config, positions))
    cache = write_cache(cache, front.latent, front.k_rope, slots)
    scale = weights.config.softmax_scale
    latents = paged_attention(front.q_nope, front.q_rope, cache, *batch, sm_scale=scale).out
    out = np.where(slots[:, None] < 0, 0, f32(project_out(latents, weights)))
    return LayerOutput(out.astype(x.dtype), cache)


def project_out(latents: Any, weights: Weights) -> np.ndarray:
    assert weights.value_up is not None and weights.output is not None
    by_head, dtype = np.asarray(latents).transpose(1, 0, 2), latents.dtype
    values = matmul(by_head, np.asarray(weights.value_up).transpose(0, 2, 1))
    values = rounded(f32(np.concatenate(values, axis=1)), dtype)
    return linear(values, weights.output, dtype).astype(dtype)


def _sequences(cache: Cache, *batch: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows of each sequence that has some, and the slots of its whole context."""
    page_table, kv_lens, cu_q_lens = map(np.asarray, batch)
    for pages, length, start, stop in zip(
        page_table, kv_lens, cu_q_lens[:-1], cu_q_lens[1:], strict=True
    ):
        if length and stop > start:
            page, offset = np.divmod(np.arange(length), cache.page_size)
            yield np.arange(start, stop), pages[page] * cache.page_size + offset
