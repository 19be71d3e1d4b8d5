"""Attention over a selection of each token's keys, in the cheaper of two ways.

*Masked*, a sequence's pages stream past once for all of its tokens, and every key is multiplied.
*Gathered*, each token fetches its own rows, so the work stops growing with the context.

A selection is int32 `[tokens, k]`: distinct positions that the token may see, and then -1. Between
ops, a row of `NO_SELECTION` stands for NaN, as it does in the integers of JAX's own gather.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache, count_rows
from mla_jax.ops.paged_attention.pieces import DRAFT_TOKENS
from mla_jax.ops.paged_attention.stage import GATHERED_ATTENTION, MASKED_ATTENTION, run_attention
from mla_jax.runtime import checks
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.types import F32, MAX_INT32, Indices, Tensor
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands
from pallas_kernels.top_k.operands import RowPages

NO_SELECTION = -MAX_INT32 - 1


class Selected(NamedTuple):
    indices: Array
    is_faulty: Array  # [tokens]: these rows' indices are safe to attend to, but mean nothing
    gathered: Batch | None = None  # from `gathered_batch`, if that is known already

    def marked(self) -> Array:
        """As a caller gets it."""
        return jnp.where(self.is_faulty[:, None], NO_SELECTION, self.indices)

    def with_faults(self, is_faulty: Array) -> "Selected":
        return self._replace(is_faulty=self.is_faulty | is_faulty)


class _Costs(NamedTuple):
    """For one key, in units of what one head of one token spends on multiplying it."""

    streaming: int  # to read it with its page
    gathering: int  # to read it alone


# The CPU's are timed. The accelerators' are estimates: from their bandwidths, and for a TPU's
# gather from the scalar work of a DMA.
_COSTS = {"cpu": _Costs(14, 28), "gpu": _Costs(128, 160), "tpu": _Costs(256, 2304)}
# Whatever the costs say, a mask streams at most this many rows for each that is selected. With the
# padding of "packed", that is 2.5 times their bytes.
_MOST_STREAMED = 2.25


def host_selection(indices: Indices | None, tokens: int) -> Tensor | None:
    """All integers are allowed. Those past 32 bits would wrap, so they become -1."""
    if indices is None:
        return None
    given = checks.host_integers("indices", indices)
    checks.array("indices", given, tokens=tokens, k=None)
    checks.count("the column count of indices", given.shape[1])
    if not isinstance(given, np.ndarray):
        return given
    fits = (given >= NO_SELECTION) & (given <= MAX_INT32)
    return np.where(fits, np.where(fits, given, 0).astype(np.int32), -1)


def make_selection(indices: Array, mask: RaggedMask, cache: Cache) -> Array:
    """Drops the indices that are negative, repeated or hidden by the mask. The rest rise."""
    indices = checks.indices("indices", indices)
    keys = count_rows(mask.keys_of_rows(len(indices)), cache)[:, None]
    is_seen = (indices >= 0) & (indices < keys)
    rising = jnp.sort(jnp.where(is_seen, indices, MAX_INT32), stable=False)
    is_repeat = jnp.diff(rising, prepend=-1) == 0
    rising = jnp.sort(jnp.where(is_repeat, MAX_INT32, rising), stable=False)
    return jnp.where(rising < MAX_INT32, rising, -1)


def has_no_selection(indices: Array, mask: RaggedMask) -> Array:
    """For each row of a caller's indices. Padding needs none."""
    is_marked = (checks.indices("indices", indices) == NO_SELECTION).all(axis=1)
    return is_marked & (mask.keys_of_rows(len(indices)) > 0)


def given_selection(indices: Array, mask: RaggedMask, cache: Cache) -> Selected:
    return Selected(make_selection(indices, mask, cache), has_no_selection(indices, mask))


def attend_to_selection(
    dispatcher: Dispatcher, dense: AttentionOperands, selection: Array, ahead: Batch | None = None
) -> Attended:
    """Narrows `dense` to the selection, whose `gathered_batch` may have been made `ahead`.

    A mask takes memory for each token's whole table row.
    """
    masked = dataclasses.replace(dense, selected=selection)
    if ahead is None:
        keys, sequences = dense.keys, dense.mask.sequence_of_rows(len(selection))
        pages = RowPages(keys.page_table, sequences, keys.page_size, keys.num_pages)
        ahead = gathered_batch(pages, selection)
    gathered = gathered_operands(dense, ahead)
    (tokens, heads, _), platform = dense.q_nope.shape, dispatcher.platform

    def run_masked() -> Attended:
        return run_attention(dispatcher, MASKED_ATTENTION, masked)

    def run_gathered() -> Attended:
        return run_attention(dispatcher, GATHERED_ATTENTION, gathered)

    if dispatcher.has_kernel(MASKED_ATTENTION, masked):
        if not dispatcher.has_kernel(GATHERED_ATTENTION, gathered):
            return run_masked()
    elif dispatcher.has_kernel(GATHERED_ATTENTION, gathered):
        return run_gathered()
    # A GPU's branch waits for the host, which would cost a decode more than a mask could save.
    if platform == "gpu" and dense.mask.mean_tokens(tokens) <= DRAFT_TOKENS:
        return run_gathered()
    costs, mask = _COSTS.get(platform, _COSTS["cpu"]), dense.mask
    streamed, selected = mask.kv_lens.sum(dtype=F32), gathered.mask.kv_lens.sum(dtype=F32)
    masking = heads * mask.keys_of_rows(tokens).sum(dtype=F32) + costs.streaming * streamed
    is_cheaper = masking <= (heads + costs.gathering) * selected
    return lax.cond(is_cheaper & (streamed <= _MOST_STREAMED * selected), run_masked, run_gathered)


def gathered_batch(pages: RowPages, selection: Array) -> Batch:
    """Each token becomes a sequence, whose pages are its selected rows."""
    counts = (selection >= 0).sum(axis=1, dtype=jnp.int32)
    return Batch(pages.slots_of_rows(selection), gathered_mask(counts))


def gathered_mask(counts: Array) -> RaggedMask:
    return RaggedMask(counts, jnp.arange(len(counts) + 1, dtype=jnp.int32), causal=False)


def gathered_operands(dense: AttentionOperands, gathered: Batch) -> AttentionOperands:
    keys = dataclasses.replace(dense.keys, page_table=gathered.page_table, is_gathered=True)
    return dataclasses.replace(dense, keys=keys, mask=gathered.mask, plan=gathered.plan)
