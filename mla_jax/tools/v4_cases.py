"""V4's kinds of layer, and steps of them, for the cases of several ops."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

import mla_jax as mla
from mla_jax.cache.cache import parts_of
from mla_jax.cache.page_ends import for_repeating
from mla_jax.models.synthetic import random_batch
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.tools.cases import PAGE_SIZE, CacheDtype, normal
from pallas_kernels.common.masks import window_pages

RATIOS = 0, 4, 128
# A page of entries has this many tokens at either ratio, so that all layers can share one table.
PAGE_TOKENS = 1024
# A long decode that completes a group, an idle sequence, a draft over the end of a window's page, a
# chunk that starts within a group, and a prompt with no entry.
V4_BATCH = (1, 2560), (0, 9), (3, 257), (13, 135), (2, 2)


class Tables(NamedTuple):
    """As `attention_layer` takes them."""

    page_table: np.ndarray
    kv_lens: np.ndarray
    cu_q_lens: np.ndarray
    window_table: np.ndarray

    @property
    def batch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.page_table, self.kv_lens, self.cu_q_lens

    @property
    def window_pages(self) -> int:
        return int(self.window_table.max()) + 1


def flash(ratio: int, share: int = 1) -> mla.Config:
    """A layer of V4-Flash, or one of that many shares of its heads and groups."""
    config = mla.preset("deepseek-v4-compressed" if ratio else "deepseek-v4", compress_ratio=ratio)
    heads, groups = config.num_attention_heads // share, max((config.o_groups or 0) // share, 1)
    return dataclasses.replace(config, num_attention_heads=max(heads, 1), o_groups=groups)


def entries_a_page(config: mla.Config) -> int:
    return PAGE_TOKENS // config.compress_ratio if config.compress_ratio else PAGE_SIZE


def random_tables(sequences: Sequence[tuple[int, int]], seed: int) -> Tables:
    """For (new tokens, keys) pairs. Each sequence has the shortest ring that is sure to serve."""
    page_table, kv_lens, cu_q_lens = random_batch(sequences, PAGE_TOKENS, seed)
    ring = window_pages(int(np.diff(cu_q_lens).max()), PAGE_SIZE, flash(0).sliding_window or 0)
    rings = np.random.default_rng(seed).permutation(len(sequences) * ring).reshape(-1, ring)
    columns = np.arange(max(-(-kv_lens.max() // PAGE_SIZE), ring)) % ring
    return Tables(page_table, kv_lens, cu_q_lens, rings[:, columns].astype(np.int32))


def full_state(
    config: mla.Config, tables: Tables, dtype: CacheDtype, seed: int, layout: str | None
) -> mla.Cache:
    """On the host, with every row filled."""

    def filled(cache: mla.Cache) -> mla.Cache:
        slots = np.arange(cache.num_pages * cache.page_size)
        cache = write_cache(cache, normal(seed, len(slots), *cache.widths), None, slots)
        parts = {name: filled(part) for name, part in parts_of(cache).items()}
        return dataclasses.replace(cache, **parts)  # type: ignore[arg-type]

    pages, size = tables.page_table.size, entries_a_page(config)
    empty = mla.init_cache(
        config, pages, size, dtype, layout=layout, window_pages=tables.window_pages
    )
    return filled(jax.device_get(for_repeating(empty)))
