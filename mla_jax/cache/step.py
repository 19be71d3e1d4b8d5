"""The description of a step of a V4 layer: a ragged batch with a second table, for the window."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.cache.batch import Batch, RowPlaces, locate_rows, make_batch
from mla_jax.cache.cache import Cache, check_rows_fit
from mla_jax.cache.host_batch import GivenBatch, host_batch, refuse_first, used_pages
from mla_jax.cache.page_ends import marks_of, needs_of
from mla_jax.models.compressor import Pooling
from mla_jax.models.config import Config
from mla_jax.runtime.types import Indices, Tensor
from pallas_kernels.common.masks import window_pages
from pallas_kernels.page_ends.operands import Marks, Needs

_MOST_PAIRED = 16  # More pages of a sequence than this are sorted, and not compared in pairs.


class GivenStep(NamedTuple):
    """The caller's description, of which only the values on the host have been checked."""

    page_table: Tensor | None  # None in a layer with only a window
    kv_lens: Tensor
    cu_q_lens: Tensor
    window_table: Tensor


class Step(NamedTuple):
    """A description that has been made consistent. Both masks count tokens."""

    window_batch: Batch
    entries: Batch | None
    rows: RowPlaces  # in the window
    needs: Needs
    marks: Marks
    repeats_a_page: Array  # [sequences]: the tables are sound, but a ring is too short


def check_state(cache: Cache, config: Config) -> Cache:
    """Returns `cache.window_rows`."""
    check_rows_fit(cache, config)
    cure = "make it with init_cache(weights.config, num_pages, window_pages=...)"
    if cache.window_rows is None:
        raise ValueError(f"cache has no window, expected a V4 layer's whole state: {cure}")
    if cache.compress_ratio != config.compress_ratio:
        raise ValueError(
            f"cache is for a layer of compress_ratio={cache.compress_ratio}, but weights have "
            f"{config.compress_ratio}: each kind of layer needs its own, so {cure}"
        )
    found = None if cache.indexer is None else cache.indexer.widths[0]
    if found != config.index_head_dim:
        raise ValueError(
            f"cache has indexer keys of width {found}, but weights give {config.index_head_dim}: "
            f"wrap it with indexer=, or {cure}"
        )
    return cache.window_rows


def host_step(
    tokens: int,
    config: Config,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices,
    cu_q_lens: Indices,
    window_table: Indices | None,
    shares: int = 1,
) -> GivenStep:
    """As `host_batch`."""
    window_rows, reach = check_state(cache, config), _reach(config)
    if window_table is None:
        raise ValueError(
            f"window_table is missing: a V4 layer keeps its last {reach} tokens in the "
            f"{window_rows.num_pages} pages of cache.window_rows, so pass window_table=, with a "
            f"page for each {window_rows.page_size} tokens of a sequence"
        )
    given = host_batch(
        tokens,
        window_rows,
        window_table,
        kv_lens,
        cu_q_lens,
        shares,
        writes=False,  # It does, under the stricter rule of `_check_pages_differ`.
        window=reach,
        name="window_table",
    )
    table, kv_lens, cu_q_lens = given
    if given.is_on_host:
        _check_pages_differ(given, window_rows, reach)
    if not config.compress_ratio:
        return GivenStep(None, kv_lens, cu_q_lens, table)
    if page_table is None:
        raise ValueError(
            f"page_table is None, but a layer of compress_ratio={config.compress_ratio} keeps an "
            f"entry for each {config.compress_ratio} tokens: pass the pages of those"
        )
    entries = host_batch(tokens, cache, page_table, kv_lens, cu_q_lens, shares, writes=True)
    return GivenStep(entries.page_table, kv_lens, cu_q_lens, table)


def make_step(
    tokens: int, config: Config, cache: Cache, given: GivenStep, *, skips_repeats: bool
) -> Step:
    """A sequence that is faulty in either table is so in both. One that repeats a page may be."""
    assert cache.window_rows is not None
    lengths, reach = (given.kv_lens, given.cu_q_lens), _reach(config)
    size = cache.window_rows.page_size
    over_window = GivenBatch(given.window_table, *lengths)
    batch = make_batch(tokens, cache.window_rows, over_window, window=reach)
    repeats, entries = _repeats_a_page(batch, tokens, size, reach), None
    if skips_repeats:
        batch = batch.with_faults(repeats)
    if given.page_table is not None:
        entries = make_batch(tokens, cache, GivenBatch(given.page_table, *lengths))
        batch = batch.with_faults(entries.mask.kv_lens == 0)
        entries = Batch(entries.page_table, dataclasses.replace(batch.mask, sliding_window=None))
    rows, needs = locate_rows(batch, tokens, cache.window_rows), needs_of(batch, config, cache)
    mask = dataclasses.replace(batch.mask, sliding_window=config.sliding_window)
    batch = batch._replace(mask=mask)
    return Step(batch, entries, rows, needs, marks_of(batch, rows, size), repeats)


def _reach(config: Config) -> int:
    """How many of the latest tokens a token needs, with itself, for its window or its group."""
    assert config.sliding_window is not None
    return max(config.sliding_window, Pooling.of(config).span if config.compress_ratio else 0)


def _check_pages_differ(given: GivenBatch, window_rows: Cache, reach: int) -> None:
    """A sequence's pages must differ, and it may share only those that it does not write."""
    table, kv_lens, cu_q_lens = map(np.asarray, given)
    q_lens = np.diff(cu_q_lens).ravel()
    used = used_pages(table.shape[1], window_rows, kv_lens, q_lens, reach)
    sequence = np.arange(len(table))[:, None]
    if (repeats := _is_repeated(sequence * window_rows.num_pages + table, used)).any():
        own = repeats.any(axis=1).argmax()
        page, tokens = table[own, repeats[own].argmax()], q_lens[own]
        raise ValueError(
            f"window_table[{own}] repeats page {page} among the {used[own].sum()} pages of "
            f"{window_rows.page_size} that this step of {tokens} tokens touches: cycle through at "
            f"least {window_pages(tokens, window_rows.page_size, reach)} pages, or take a shorter "
            "chunk"
        )
    share = sequence // max(cu_q_lens.shape[-1] - 1, 1)
    is_written = used_pages(table.shape[1], window_rows, kv_lens, q_lens, window=1)
    is_written &= q_lens[:, None] > 0
    clashes = _is_repeated(share * window_rows.num_pages + table, used) & is_written
    own_page = (
        "a page of its own, since this step writes it and another sequence uses it: share only "
        "full pages, and fork another with copy_pages(in_window=True)"
    )
    refuse_first("window_table", table, clashes, own_page)


def _is_repeated(pages: np.ndarray, used: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(pages[used], return_inverse=True, return_counts=True)
    repeats = np.zeros_like(used)
    repeats[used] = counts[inverse] > 1
    return repeats


def _repeats_a_page(batch: Batch, tokens: int, page_size: int, reach: int) -> Array:
    """For each sequence, among the pages that it touches."""
    table, mask = batch.page_table, batch.mask
    count = min(window_pages(tokens, page_size, reach), table.shape[1])
    earliest = jnp.maximum(mask.kv_lens - jnp.diff(mask.cu_q_lens) + 1 - reach, 0)
    columns = earliest[:, None] // page_size + jnp.arange(count, dtype=jnp.int32)[None]
    pages = jnp.take_along_axis(table, columns, axis=1, mode="clip")
    is_touched = columns * page_size < mask.kv_lens[:, None]
    if count > _MOST_PAIRED:
        pages = jnp.sort(jnp.where(is_touched, pages, -1), stable=False)
        return ((jnp.diff(pages) == 0) & (pages[:, 1:] >= 0)).any(axis=1)
    is_later = jnp.tri(count, k=-1, dtype=bool)[None]
    return ((pages[:, :, None] == pages[:, None]) & is_later & is_touched[:, :, None]).any((1, 2))
