"""The description of a ragged batch: its checks, and each token's place in it."""

import functools
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax import checks
from mla_jax.cache import Cache
from pallas_kernels.operands import Batch

_INT32 = 2**31, "the range of int32"


def host_batch(
    tokens: int, cache: Cache, page_table: Any, kv_lens: Any, cu_q_lens: Any, shares: int = 1
) -> dict[str, Any]:
    """Checks the values of whichever arguments are on the host, and returns them for `Op`.

    The batch may be several `shares` end to end, each with `tokens` and a `cache` of its own.
    """
    kv_lens = checks.host_indices("kv_lens", kv_lens, *_INT32)
    cu_q_lens = checks.host_indices("cu_q_lens", cu_q_lens, *_INT32)
    if isinstance(page_table, list | tuple | np.ndarray):
        page_table = _host_table(page_table)
    checks.array("page_table", page_table, sequences=None, pages=None)
    sequences, capacity = page_table.shape[0], page_table.shape[1] * cache.page_size
    checks.array("kv_lens", kv_lens, sequences=sequences)
    if sequences % shares:
        raise ValueError(f"page_table has {sequences} rows, expected a multiple of {shares} shares")
    axes = {"shares": shares} if shares > 1 or getattr(cu_q_lens, "ndim", 1) == 2 else {}
    checks.array("cu_q_lens", cu_q_lens, **axes, **{"sequences + 1": sequences // shares + 1})

    if isinstance(cu_q_lens, np.ndarray):
        _refuse("cu_q_lens", cu_q_lens, cu_q_lens[..., :1] != 0, "0")
        falls = np.diff(cu_q_lens, prepend=0) < 0
        _refuse("cu_q_lens", cu_q_lens, falls, "no less than the entry before it")
        _refuse("cu_q_lens", cu_q_lens, cu_q_lens > tokens, f"at most the {tokens} tokens")
    if isinstance(kv_lens, np.ndarray):
        room = f"0 to {capacity}: page_table has {page_table.shape[1]} pages of {cache.page_size}"
        _refuse("kv_lens", kv_lens, (kv_lens < 0) | (kv_lens > capacity), room)
        if isinstance(cu_q_lens, np.ndarray):
            too_few = (kv_lens > 0) & (kv_lens < np.diff(cu_q_lens).ravel())
            _refuse("kv_lens", kv_lens, too_few, "0, or at least its new tokens in cu_q_lens")
        if isinstance(page_table, np.ndarray):
            used = np.arange(0, capacity, cache.page_size) < kv_lens[:, None]
            absent = used & ((page_table < 0) | (page_table >= cache.num_pages))
            pages = f"one of the cache's {cache.num_pages} pages, since kv_lens reaches it"
            _refuse("page_table", page_table, absent, pages)
    if isinstance(page_table, np.ndarray):
        exists = (page_table >= 0) & (page_table < cache.num_pages)
        page_table = np.where(exists, page_table.astype(np.int32), np.int32(-1))
    return {"page_table": page_table, "kv_lens": kv_lens, "cu_q_lens": cu_q_lens}


def warn_if_sparse(index_topk: int | None, page_table: Any, cache: Cache) -> None:
    """The table's size decides, since the lengths may be traced."""
    capacity = page_table.shape[1] * cache.page_size
    if index_topk is not None and capacity > index_topk:
        _warn_of_dense_attention(index_topk)


@functools.cache
def _warn_of_dense_attention(index_topk: int) -> None:
    warnings.warn(
        f"This model attends to the index_topk={index_topk} keys that its indexer selects, but "
        "mla_jax attends to all keys, and page_table can hold more than that. Results are wrong "
        f"for every token past the first {index_topk} of its sequence.",
        stacklevel=4,
    )


def _host_table(page_table: Any) -> Any:
    """Unused entries may hold anything, so no range is checked here."""
    try:
        table = np.asarray(page_table)
    except ValueError:
        raise ValueError("page_table has rows of unequal length: pad them, with -1 say") from None
    if table.size and table.dtype.kind not in "iu":
        raise TypeError(f"page_table has dtype {table.dtype}, expected integers")
    return table


def _refuse(name: str, values: np.ndarray, wrong: np.ndarray, expected: str) -> None:
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(f"{name}{list(at)} is {values[at]}, expected {expected}")


def make_batch(tokens: int, cache: Cache, page_table: Any, kv_lens: Any, cu_q_lens: Any) -> Batch:
    """A sequence whose lengths contradict each other, or the table, becomes an empty one."""
    page_table = checks.indices("page_table", page_table)
    kv_lens, given = checks.indices("kv_lens", kv_lens), checks.indices("cu_q_lens", cu_q_lens)
    given = given.reshape(-1)
    if page_table.size == 0:
        return Batch(*(jnp.zeros(shape, jnp.int32) for shape in ((1, 1), 1, 2)))
    cu_q_lens = lax.cummax(jnp.clip(given, 0, tokens))
    capacity = min(page_table.shape[1] * cache.page_size, checks.MAX_INT32)
    q_lens, unchanged = jnp.diff(cu_q_lens), cu_q_lens == given
    is_live = unchanged[:-1] & unchanged[1:] & (q_lens > 0)
    is_live &= (q_lens <= kv_lens) & (kv_lens <= capacity)
    return Batch(page_table, jnp.where(is_live, kv_lens, 0), cu_q_lens)


def positions_and_slots(batch: Batch, tokens: int, cache: Cache) -> tuple[Array, Array]:
    """Of each row. Both are -1 for padding; so is the slot where the page does not exist."""
    page_table, kv_lens, cu_q_lens = batch
    rows, sequence = jnp.arange(tokens, dtype=jnp.int32), batch.sequence_of_rows(tokens)
    end, kv_len = cu_q_lens[sequence + 1], kv_lens[sequence]
    is_live = (kv_len > 0) & (rows >= cu_q_lens[0]) & (rows < end)
    positions = jnp.where(is_live, kv_len - (end - rows), -1)
    page = page_table[sequence, jnp.maximum(positions, 0) // cache.page_size]
    exists = is_live & (page >= 0) & (page < cache.num_pages)
    return positions, jnp.where(exists, page * cache.page_size + positions % cache.page_size, -1)
