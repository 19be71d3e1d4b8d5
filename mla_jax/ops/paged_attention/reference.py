"""`paged_attention` in NumPy: a token at a time, in float64."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mla_jax.cache.cache import Cache
from mla_jax.ops.quant_matmul.reference import f32, matmul
from mla_jax.ops.read_cache.reference import read_cache
from mla_jax.runtime.types import BF16, Indices, Tensor


class Attended(NamedTuple):
    out: np.ndarray
    lse: np.ndarray


def paged_attention(
    q_nope: Tensor,
    q_rope: Tensor | None,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    sm_scale: float,
    causal: bool = True,
    indices: Indices | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    q_scale: Tensor | None = None,
) -> Attended:
    q_nope = np.asarray(q_nope)
    if q_scale is not None and q_scale.ndim:
        q_nope = (f32(q_nope) * f32(q_scale)).astype(BF16 if q_rope is None else q_rope.dtype)
    elif q_scale is not None:
        q_nope, sm_scale = q_nope.astype(BF16), sm_scale * float(q_scale)
    sink = np.full(q_nope.shape[1], -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    out, lse = np.zeros_like(q_nope), np.tile(sink.astype(np.float32), (len(q_nope), 1))
    for rows, counts, slots in visible_keys(cache, page_table, kv_lens, cu_q_lens, causal):
        first = 0 if window is None else max(int(counts[0]) - window, 0)
        latent, k_rope = read_cache(cache, slots[first:])
        for row, count in zip(rows, counts.tolist(), strict=True):
            seen = np.arange(0 if window is None else max(count - window, 0), count)
            if indices is not None:
                seen = np.intersect1d(seen, np.asarray(indices)[row])
            values = latent[seen - first]
            scores = matmul(q_nope[row], values.T)
            if k_rope is not None and q_rope is not None:
                scores += matmul(np.asarray(q_rope)[row], k_rope[seen - first].T)
            scores *= sm_scale
            total = np.logaddexp(np.logaddexp.reduce(scores, axis=1), sink)[:, None]
            out[row], lse[row] = matmul(np.exp(scores - total), values), total[:, 0]
    return Attended(out, lse)


def visible_keys(
    cache: Cache, page_table: Indices, kv_lens: Indices, cu_q_lens: Indices, causal: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Each live sequence's rows, how many keys each of them sees, and the slots of all keys."""
    table, bounds = np.asarray(page_table), np.asarray(cu_q_lens)
    for pages, length, start, stop in zip(
        table, np.asarray(kv_lens), bounds[:-1], bounds[1:], strict=True
    ):
        if length and stop > start:
            rows = np.arange(start, stop)
            tokens = length - (stop - 1 - rows) if causal else np.full(len(rows), length)
            counts = tokens // (cache.compress_ratio or 1)
            page, offset = np.divmod(np.arange(counts[-1]), cache.page_size)
            yield rows, counts, pages[page] * cache.page_size + offset


def locate(
    tokens: int, cache: Cache, page_table: Indices, kv_lens: Indices, cu_q_lens: Indices
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position and slot. Padding has -1 for both."""
    positions, slots = np.full((2, tokens), -1, np.int32)
    for rows, context in live_sequences(cache, page_table, kv_lens, cu_q_lens):
        positions[rows] = np.arange(len(context))[-len(rows) :]
        slots[rows] = context[-len(rows) :]
    return positions, slots


def live_sequences(
    cache: Cache, page_table: Indices, kv_lens: Indices, cu_q_lens: Indices
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows of each sequence that has some, and the slots of its whole context."""
    for rows, _, slots in visible_keys(cache, page_table, kv_lens, cu_q_lens):
        yield rows, slots
