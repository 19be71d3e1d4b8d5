"""Checks as much of a ragged batch's description as is on the host."""

from typing import NamedTuple

import numpy as np

from mla_jax.cache.cache import Cache, Counts, count_rows
from mla_jax.models.rope import LONG_FACTOR_CURE
from mla_jax.runtime import checks
from mla_jax.runtime.types import MAX_INT32, Indices, Tensor

_INT32 = 2**31, "the range of int32"


class GivenBatch(NamedTuple):
    """The caller's description, of which only the values on the host have been checked."""

    page_table: Tensor
    kv_lens: Tensor
    cu_q_lens: Tensor

    @property
    def is_on_host(self) -> bool:
        return all(isinstance(array, np.ndarray) for array in self)


def host_batch(
    tokens: int,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    shares: int = 1,
    *,
    writes: bool,
    causal: bool = True,
    window: int | None = None,
    name: str = "page_table",
) -> GivenBatch:
    """Checks the shapes, and the values of whichever arguments are on the host.

    The batch may be several `shares` end to end, each with `tokens` and a `cache` of its own.
    If the call `writes` its tokens' rows, none may land on a row that is in use. Under a sliding
    `window`, earlier pages are not in use. `name` is that of the table's argument.
    """
    kv_lens = checks.host_indices("kv_lens", kv_lens, *_INT32)
    cu_q_lens = checks.host_indices("cu_q_lens", cu_q_lens, *_INT32)
    # Unused entries of the table may hold anything, so its range is checked below.
    page_table = checks.host_integers(name, page_table)
    checks.array(name, page_table, sequences=None, pages=None)
    (sequences, columns), capacity = page_table.shape, most_tokens(page_table, cache)
    checks.array("kv_lens", kv_lens, sequences=sequences)
    if sequences % shares:
        raise ValueError(f"{name} has {sequences} rows, expected a multiple of {shares} shares")
    axes = {"shares": shares} if shares > 1 or cu_q_lens.ndim == 2 else {}
    checks.array("cu_q_lens", cu_q_lens, **axes, **{"sequences + 1": sequences // shares + 1})

    q_lens = np.ones(sequences, np.int32)  # the fewest that reach any page
    if isinstance(cu_q_lens, np.ndarray):
        refuse_first("cu_q_lens", cu_q_lens, cu_q_lens[..., :1] != 0, "0")
        falls = np.diff(cu_q_lens, prepend=0) < 0
        refuse_first("cu_q_lens", cu_q_lens, falls, "no less than the entry before it")
        refuse_first("cu_q_lens", cu_q_lens, cu_q_lens > tokens, f"at most the {tokens} tokens")
        q_lens = np.diff(cu_q_lens).ravel()
    if isinstance(kv_lens, np.ndarray):
        room = f"0 to {capacity}: {name} has {columns} pages of {cache.page_size}"
        if cache.compress_ratio:
            room += f" entries, each of {cache.compress_ratio} tokens"
        refuse_first("kv_lens", kv_lens, (kv_lens < 0) | (kv_lens > capacity), room)
        if (limit := cache.position_limit) is not None:
            refuse_first("kv_lens", kv_lens, kv_lens > limit, f"0 to {limit}, {LONG_FACTOR_CURE}")
        if causal:
            too_few = (kv_lens > 0) & (kv_lens < q_lens)
            refuse_first("kv_lens", kv_lens, too_few, "0, or at least its new tokens in cu_q_lens")
        if isinstance(page_table, np.ndarray):
            used = used_pages(columns, cache, kv_lens, q_lens, window)
            absent = used & ((page_table < 0) | (page_table >= cache.num_pages))
            pages = f"one of the cache's {cache.num_pages} pages, since kv_lens reaches it"
            refuse_first(name, page_table, absent, pages)
    if isinstance(page_table, np.ndarray):
        exists = (page_table >= 0) & (page_table < cache.num_pages)
        page_table = np.where(exists, page_table, 0).astype(np.int32)
        page_table[~exists] = -1
    given = GivenBatch(page_table, kv_lens, cu_q_lens)
    if writes and given.is_on_host:
        _check_writes(given, cache)
    return given


def used_pages(
    columns: int, cache: Cache, kv_lens: Counts, q_lens: Counts, window: int | None
) -> Counts:
    """For each entry of a table, whether this call or the next reaches it."""
    starts = np.minimum(np.arange(columns)[None] * cache.page_size, MAX_INT32).astype(np.int32)
    used = count_rows(kv_lens, cache)[:, None] > starts
    if window is None:
        return used
    earliest = kv_lens - q_lens + 1 - window
    return used & (earliest[:, None] - cache.page_size < starts)


def most_tokens(page_table: Tensor, cache: Cache) -> int:
    """A group that is not complete needs no entry."""
    return (page_table.shape[1] * cache.page_size + 1) * (cache.compress_ratio or 1) - 1


def _check_writes(given: GivenBatch, cache: Cache) -> None:
    """A page may serve several sequences at the same positions, even while this step fills it."""
    table, kv_lens, cu_q_lens = map(np.asarray, given)
    q_lens, size = np.diff(cu_q_lens).ravel(), cache.page_size
    sequence, column = np.nonzero(used_pages(table.shape[1], cache, kv_lens, q_lens, None))
    share = sequence // max(cu_q_lens.shape[-1] - 1, 1)
    page = share * cache.num_pages + table[sequence, column]
    # Within its page, an entry has the rows up to `stop`, and writes those from `start`.
    start, stop = (
        np.clip(count_rows(length, cache)[sequence] - column * size, 0, size)
        for length in (kv_lens - q_lens, kv_lens)
    )
    on_written = np.flatnonzero(np.isin(page, page[start < stop]))
    by_page = on_written[np.argsort(page[on_written], kind="stable")]
    _, firsts, users = np.unique(page[by_page], return_index=True, return_counts=True)
    for first, count in zip(firsts[users > 1], users[users > 1], strict=True):
        own = by_page[first : first + count]  # the entries that name one shared page
        writers = own[start[own] < stop[own]]
        writers = writers[np.argsort(start[writers], kind="stable")]
        writes_follow_on = (start[writers[1:]] == stop[writers[:-1]]).all()
        has_later_rows = stop[own].max() > stop[writers[-1]]
        if np.ptp(column[own]) or has_later_rows or not writes_follow_on:
            at = np.stack([sequence, column], axis=1)
            writer, other = writers[-1], own[own != writers[-1]][0]
            raise ValueError(
                f"page_table{at[writer].tolist()} is {table[*at[writer]]}, expected a page of its "
                f"own, since this step would write over rows of page_table{at[other].tolist()}: "
                "allocate a page before kv_lens reaches it, and fork one that is not full with "
                "copy_pages"
            )


def refuse_first(name: str, values: np.ndarray, wrong: np.ndarray, expected: str) -> None:
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(f"{name}{list(at)} is {values[at]}, expected {expected}")
