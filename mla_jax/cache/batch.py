"""The description of a ragged batch: its checks, and each token's place in it."""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.cache.cache import Cache, count_rows
from mla_jax.runtime import checks
from mla_jax.runtime.types import MAX_INT32, Indices, Tensor
from pallas_kernels.common.masks import RaggedMask

_INT32 = 2**31, "the range of int32"


class GivenBatch(NamedTuple):
    """The caller's description, of which only the values on the host have been checked."""

    page_table: Tensor
    kv_lens: Tensor
    cu_q_lens: Tensor


class Batch(NamedTuple):
    """A description that has been made consistent."""

    page_table: Array  # An entry may still name a page that does not exist.
    mask: RaggedMask

    def only(self, is_kept: Array) -> "Batch":
        """The other sequences become padding."""
        kv_lens = jnp.where(is_kept, self.mask.kv_lens, 0)
        return self._replace(mask=dataclasses.replace(self.mask, kv_lens=kv_lens))


def host_batch(
    tokens: int,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    shares: int = 1,
    *,
    causal: bool = True,
    window: int | None = None,
    name: str = "page_table",
) -> GivenBatch:
    """Checks the shapes, and the values of whichever arguments are on the host.

    The batch may be several `shares` end to end, each with `tokens` and a `cache` of its own.
    Under a sliding `window`, earlier pages are not in use. `name` is that of the table's argument.
    """
    kv_lens = checks.host_indices("kv_lens", kv_lens, *_INT32)
    cu_q_lens = checks.host_indices("cu_q_lens", cu_q_lens, *_INT32)
    # Unused entries of the table may hold anything, so its range is checked below.
    page_table = checks.host_integers(name, page_table)
    checks.array(name, page_table, sequences=None, pages=None)
    (sequences, columns), capacity = page_table.shape, _most_tokens(page_table, cache)
    checks.array("kv_lens", kv_lens, sequences=sequences)
    if sequences % shares:
        raise ValueError(f"{name} has {sequences} rows, expected a multiple of {shares} shares")
    axes = {"shares": shares} if shares > 1 or cu_q_lens.ndim == 2 else {}
    checks.array("cu_q_lens", cu_q_lens, **axes, **{"sequences + 1": sequences // shares + 1})

    if isinstance(cu_q_lens, np.ndarray):
        refuse_first("cu_q_lens", cu_q_lens, cu_q_lens[..., :1] != 0, "0")
        falls = np.diff(cu_q_lens, prepend=0) < 0
        refuse_first("cu_q_lens", cu_q_lens, falls, "no less than the entry before it")
        refuse_first("cu_q_lens", cu_q_lens, cu_q_lens > tokens, f"at most the {tokens} tokens")
    if isinstance(kv_lens, np.ndarray):
        room = f"0 to {capacity}: {name} has {columns} pages of {cache.page_size}"
        if cache.compress_ratio:
            room += f" entries, each of {cache.compress_ratio} tokens"
        refuse_first("kv_lens", kv_lens, (kv_lens < 0) | (kv_lens > capacity), room)
        if causal and isinstance(cu_q_lens, np.ndarray):
            too_few = (kv_lens > 0) & (kv_lens < np.diff(cu_q_lens).ravel())
            refuse_first("kv_lens", kv_lens, too_few, "0, or at least its new tokens in cu_q_lens")
        if isinstance(page_table, np.ndarray):
            used = used_pages(columns, cache, kv_lens, cu_q_lens, window)
            absent = used & ((page_table < 0) | (page_table >= cache.num_pages))
            pages = f"one of the cache's {cache.num_pages} pages, since kv_lens reaches it"
            refuse_first(name, page_table, absent, pages)
    if isinstance(page_table, np.ndarray):
        exists = (page_table >= 0) & (page_table < cache.num_pages)
        page_table = np.where(exists, page_table, 0).astype(np.int32)
        page_table[~exists] = -1
    return GivenBatch(page_table, kv_lens, cu_q_lens)


def used_pages(
    columns: int, cache: Cache, kv_lens: np.ndarray, cu_q_lens: Tensor, window: int | None
) -> np.ndarray:
    """For each entry of a table on the host, whether this call or the next surely reaches it."""
    starts = np.arange(columns) * cache.page_size
    used = starts < count_rows(kv_lens, cache)[:, None]
    if window is None:
        return used
    q_lens = np.diff(cu_q_lens).ravel() if isinstance(cu_q_lens, np.ndarray) else 1
    earliest = kv_lens - q_lens + 1 - window
    return used & (starts + cache.page_size > earliest[:, None])


def _most_tokens(page_table: Tensor, cache: Cache) -> int:
    """A group that is not complete needs no entry."""
    return (page_table.shape[1] * cache.page_size + 1) * (cache.compress_ratio or 1) - 1


def may_be_sparse(index_topk: int | None, page_table: Tensor, cache: Cache) -> bool:
    """Whether a selection may leave out a key. The table's size decides: lengths may be traced."""
    return index_topk is not None and page_table.shape[1] * cache.page_size > index_topk


def warn_if_sparse(index_topk: int | None, page_table: Tensor, cache: Cache, cure: str) -> None:
    """For a call that is about to attend to all keys."""
    if may_be_sparse(index_topk, page_table, cache):
        _warn_of_dense_attention(index_topk, cure)


@functools.cache
def _warn_of_dense_attention(index_topk: int, cure: str) -> None:
    warnings.warn(
        f"This model attends to the index_topk={index_topk} keys that its indexer selects, but "
        "this call attends to all keys, and page_table can hold more than that. Results are wrong "
        f"for every token past the first {index_topk} of its sequence: {cure}.",
        stacklevel=4,
    )


def refuse_first(name: str, values: np.ndarray, wrong: np.ndarray, expected: str) -> None:
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(f"{name}{list(at)} is {values[at]}, expected {expected}")


def make_batch(tokens: int, cache: Cache, given: GivenBatch, *, causal: bool = True) -> Batch:
    """A sequence whose lengths contradict each other, or the table, becomes an empty one."""
    page_table = checks.indices("page_table", given.page_table)
    kv_lens = checks.indices("kv_lens", given.kv_lens)
    bounds = checks.indices("cu_q_lens", given.cu_q_lens).reshape(-1)
    if cache.compress_ratio and page_table.shape[1] == 0:  # Short sequences have no entries.
        page_table = jnp.full((len(page_table), 1), -1, jnp.int32)
    if page_table.size == 0:
        one_empty_sequence = RaggedMask(jnp.zeros(1, jnp.int32), jnp.zeros(2, jnp.int32), causal)
        return Batch(jnp.zeros((1, 1), jnp.int32), one_empty_sequence)
    cu_q_lens = lax.cummax(jnp.clip(bounds, 0, tokens))
    capacity = min(_most_tokens(page_table, cache), MAX_INT32)
    q_lens, unchanged = jnp.diff(cu_q_lens), cu_q_lens == bounds
    is_live = unchanged[:-1] & unchanged[1:] & (q_lens > 0)
    is_live &= (kv_lens >= (q_lens if causal else 0)) & (kv_lens <= capacity)
    return Batch(page_table, RaggedMask(jnp.where(is_live, kv_lens, 0), cu_q_lens, causal))


def with_window(batch: Batch, window: int | None) -> Batch:
    return batch._replace(mask=dataclasses.replace(batch.mask, sliding_window=window))


def positions_and_slots(batch: Batch, tokens: int, cache: Cache) -> tuple[Array, Array]:
    """Each row's position and slot. Padding gets -1 for both, and a missing page for the slot."""
    page_table, mask = batch
    positions = mask.keys_of_rows(tokens) - 1
    return positions, slots_at(page_table, mask.sequence_of_rows(tokens), positions, cache)


def slots_at(page_table: Array, sequences: Array, positions: Array, cache: Cache) -> Array:
    """A negative position has the slot -1, and so has one in a page that does not exist."""
    page = page_table[sequences, jnp.maximum(positions, 0) // cache.page_size]
    exists = (positions >= 0) & (page >= 0) & (page < cache.num_pages)
    return jnp.where(exists, page * cache.page_size + positions % cache.page_size, -1)
