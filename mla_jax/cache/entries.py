"""Masks over V4's entries, from a mask that counts tokens.

A token sees the entries whose groups are complete, which is no causal rule: the tokens of a group
see equally many. So the kernels get masks that are not causal.
"""

import dataclasses

import jax.numpy as jnp

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache, count_rows
from pallas_kernels.common.masks import RaggedMask, count_at_most


def bounding_mask(mask: RaggedMask, cache: Cache) -> RaggedMask:
    """Each row sees all entries of its sequence. That serves where a selection narrows it."""
    if not cache.compress_ratio:
        return mask
    return dataclasses.replace(mask, kv_lens=count_rows(mask.kv_lens, cache), causal=False)


def in_rows(batch: Batch, tokens: int, cache: Cache) -> Batch:
    """The exact mask. Each run of tokens that see the same entries becomes a sequence."""
    if not cache.compress_ratio or not batch.mask.causal or tokens == 0:
        return Batch(batch.page_table, bounding_mask(batch.mask, cache))
    sequence = batch.mask.sequence_of_rows(tokens)
    entries = count_rows(batch.mask.keys_of_rows(tokens), cache)
    # A sequence may begin and end within a group, and padding may come first and last.
    runs = tokens // cache.compress_ratio + 2 * len(batch.page_table) + 2
    if runs >= tokens:
        cu_q_lens = jnp.arange(tokens + 1, dtype=jnp.int32)
        return Batch(batch.page_table[sequence], RaggedMask(entries, cu_q_lens, causal=False))
    changes = (jnp.diff(sequence) != 0) | (jnp.diff(entries) != 0)
    run = jnp.pad(jnp.cumsum(changes, dtype=jnp.int32), (1, 0))
    cu_q_lens = count_at_most(run + 1, runs + 1)
    first = jnp.minimum(cu_q_lens[:-1], tokens - 1)
    kv_lens = jnp.where(jnp.diff(cu_q_lens) > 0, entries[first], 0)
    return Batch(batch.page_table[sequence[first]], RaggedMask(kv_lens, cu_q_lens, causal=False))
