"""How XLA walks a ragged batch and its pages, for attention and for the indexer's scores.

Sequences are cut into *pieces* of a few fixed sizes, since shapes are static. Loops run over the
pieces that exist and the keys that they see, so the work follows the real lengths.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.rows import places_of
from mla_jax.ops.quant_matmul import cpu
from mla_jax.ops.read_cache.xla import ReadOperands, gather, read_rows
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32, FP8
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import to_bits
from pallas_kernels.paged_attention.operands import PagedKeys

Results = TypeVar("Results")

DRAFT_TOKENS = 4  # A decode with drafts has up to this many tokens.
# A piece of a prefill has this many rows, each one head of one token.
_CPU_PREFILL_ROWS, _PREFILL_ROWS = 1024, 8192
# This many short pieces run side by side, to fill an accelerator.
_GROUP = 32


class Pieces(NamedTuple):
    """A group of pieces. Each ends ahead of the token `stop`, and its last token sees `keys`."""

    sequence: Array
    stop: Array
    keys: Array
    tokens: Array  # [group, size], which may run past `stop`
    targets: Array  # the same, but there past the batch's end, where a scatter drops them
    first_page: Array | int = 0  # [group, 1]. Under a sliding window, `keys` count from this page.

    def within_window(self, mask: RaggedMask, page_size: int) -> "Pieces":
        if mask.sliding_window is None:
            return self
        rows = jnp.maximum(self.stop - self.tokens[:, 0], 1)
        skipped = mask.skipped_keys(self.keys, rows, page_size)
        return self._replace(keys=self.keys - skipped, first_page=skipped[:, None] // page_size)


def for_each_group(
    mask: RaggedMask,
    shape: tuple[int, int],
    target: Target,
    action: Callable[[Pieces, Results], Results],
    results: Results,
    *,
    most_tokens: int,
) -> Results:
    """`shape` has the batch's tokens and heads. No sequence has more than `most_tokens`."""
    prefill_rows = _CPU_PREFILL_ROWS if target.platform == "cpu" else _PREFILL_ROWS
    prefill = max(prefill_rows // shape[1], DRAFT_TOKENS)
    sizes = sorted({min(size, shape[0], most_tokens) for size in (1, DRAFT_TOKENS, prefill)} - {0})
    q_lens = jnp.where(mask.kv_lens > 0, jnp.diff(mask.cu_q_lens), 0)
    for shorter, size in zip([0, *sizes], sizes, strict=False):
        chosen = (q_lens > shorter) & ((q_lens <= size) | (size == sizes[-1]))
        group = 1 if target.platform == "cpu" or size > DRAFT_TOKENS else min(_GROUP, len(q_lens))
        own = jnp.where(chosen, q_lens, 0)
        results = _run_pieces(mask, own, shape[0], (group, size), action, results)
    return results


def for_products(values: Array, target: Target, channels: slice = slice(None)) -> Array:
    """A CPU multiplies bfloat16 slowly, and a block is small enough to widen in its cache."""
    if target.platform != "cpu":
        return values[..., channels]
    if values.dtype == FP8:
        return cpu.widen(to_bits(values)[..., channels], FP8)
    return values[..., channels].astype(F32)


def block_pages(keys: PagedKeys, block_keys: int) -> int:
    """The pages of a block of about that many keys."""
    return min(-(-block_keys // keys.page_size), keys.pages_per_sequence)


def read_block(
    cache: CacheArray, keys: PagedKeys, pieces: Pieces, block: Array, pages: int, target: Target
) -> Array:
    """`[group, keys, width]` of one array, for a block of that many `pages` of each piece."""
    columns = pieces.first_page + block * pages + jnp.arange(pages, dtype=jnp.int32)[None]
    entries = keys.page_table.at[pieces.sequence[:, None], columns].get(mode="clip")
    entries = keys.nearest_page(entries)
    if keys.is_gathered:
        layer = None if keys.layer is None else keys.layer.clamped()
        places = places_of([cache], keys.scale_pages, entries.reshape(-1))
        rows = [read_rows(ReadOperands(*place, layer), target) for place in places]
        return jnp.concatenate(rows, axis=1).reshape(*entries.shape, -1)
    index = (cache.layer_number(keys.layer), entries) if cache.stacked else (entries,)
    found = gather(cache.array, index, target)
    found = found.transpose(0, *(1 + axis for axis in (*cache.slot_axes, *cache.channel_axes)))
    if keys.scale_pages is not None:
        return keys.scale_pages.join(found).reshape(len(entries), pages * keys.page_size, -1)
    return found.reshape(len(entries), -1, cache.width)


def _run_pieces(
    mask: RaggedMask,
    q_lens: Array,
    batch_tokens: int,
    shape: tuple[int, int],
    action: Callable[[Pieces, Results], Results],
    results: Results,
) -> Results:
    """Takes the sequences that have `q_lens`. `shape` is that of `Pieces.tokens`."""
    group, size = shape
    # The longest come first, so that the pieces of a group have about as many keys.
    order = jnp.argsort(-mask.kv_lens).astype(jnp.int32)
    counts = -(-q_lens[order] // size)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    def run_group(index: Array, results: Results) -> Results:
        number = index * group + jnp.arange(group, dtype=jnp.int32)
        at = jnp.searchsorted(ends[:-1], number, side="right", method="compare_all")
        sequence, exists = order[at], number < ends[-1]
        start = mask.cu_q_lens[sequence] + (number - ends[at] + counts[at]) * size
        stop = jnp.minimum(start + size, mask.cu_q_lens[sequence + 1])
        keys = jnp.where(exists, mask.visible_keys(sequence, stop), 0)
        tokens = start[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        targets = jnp.where(exists[:, None] & (tokens < stop[:, None]), tokens, batch_tokens)
        return action(Pieces(sequence, stop, keys, tokens, targets), results)

    return lax.fori_loop(jnp.int32(0), -(-ends[-1] // group), run_group, results)
