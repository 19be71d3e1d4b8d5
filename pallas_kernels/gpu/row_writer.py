"""Writes one token's row into a cache in global memory, from inside a kernel.

Of tokens with one slot only the last writes, so no two blocks touch the same bytes. Each block
finds that out by scanning all slots, or in a long batch, from its neighbour once they are sorted.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import Leaf, Ref
from pallas_kernels.gpu.limits import THREADS, inner_channels
from pallas_kernels.gpu.memory import iota, load, load_vector, spans, store, vector_layout

_LONGEST_SPAN = 32 * THREADS


class Slots(NamedTuple, Generic[Leaf]):
    values: Leaf
    tokens: Leaf | None  # whose each is, if they are sorted


def view(cache: CacheArray) -> Array:
    """Any layout as `[pages of all layers, outer channels, tokens, inner channels]`."""
    inner = inner_channels(cache)
    return cache.array.reshape(-1, cache.width // inner, cache.page_size, inner)


def restore(views: Sequence[Array], write: CacheWrite) -> tuple[Array, ...]:
    """From each `view` back to its array's shape."""
    pairs = zip(views, write.arrays, strict=True)
    return tuple(written.reshape(cache.array.shape) for written, cache in pairs)


def arrange(slots: Array, *, sort: bool) -> Slots:
    """Run this ahead of the launch. The sort is stable, so the last of equal slots stays last."""
    if not sort:
        return Slots(slots, None)
    return Slots(*lax.sort_key_val(slots, jnp.arange(len(slots), dtype=jnp.int32)))


def token_at(slots: Slots[Ref] | None, index: Array) -> Array:
    """The token that block `index` writes."""
    return index if slots is None or slots.tokens is None else slots.tokens[index]


def destination(
    write: CacheWrite, slots: Slots[Ref], layer: LayerIndex[Ref] | None, index: Array
) -> tuple[Array, Array, Array]:
    """Whether block `index` writes, and its page and offset in the cache's `view`."""
    slot, last = slots.values[index], len(slots.values) - 1
    if slots.tokens is None:
        is_last = _last_token_with(slots.values, slot) == index
    else:
        is_last = (index == last) | (slots.values[jnp.minimum(index + 1, last)] != slot)
    cache = write.arrays[0]
    page, offset = lax.div(slot, write.page_size), lax.rem(slot, write.page_size)
    if write.scale_pages is not None:  # Its array has more rows than slots.
        is_last &= page < cache.num_pages
    first_page = cache.layer_number(layer) * cache.num_pages
    return cache.holds(slot, layer) & is_last, first_page + page, offset


def _last_token_with(slots: Ref, slot: Array) -> Array:
    def matches(start: Array | int, size: int) -> Array:
        tokens = start + iota((size,), 0, vector_layout(size))
        return jnp.where(load_vector(slots.at[pl.ds(start, size)]) == slot, tokens, -1)

    def scan_span(index: Array, last: Array) -> Array:
        return jnp.maximum(last, matches(index * _LONGEST_SPAN, _LONGEST_SPAN).max())

    last, (whole, rest) = jnp.int32(-1), divmod(len(slots), _LONGEST_SPAN)
    if whole:
        last = lax.fori_loop(0, whole, scan_span, last)
    for start, size in spans(rest - rest % 8, _LONGEST_SPAN):
        last = jnp.maximum(last, matches(whole * _LONGEST_SPAN + start, size).max())
    for token in range(len(slots) - rest % 8, len(slots)):
        last = jnp.where(slots[token] == slot, token, last)
    return last


def copy_row(row: Ref, cache: Ref, page: Array, offset: Array) -> None:
    """Copies from a flat ref in shared or global memory to a `view`, bit for bit."""
    _, outer, _, inner = cache.shape
    if outer == inner == 1:
        cache[page, 0, offset, 0] = row[0]
        return
    if outer == 1 or inner == 1:
        for start, size in spans(outer * inner, _LONGEST_SPAN):
            span = pl.ds(start, size)
            at = (page, 0, offset, span) if outer == 1 else (page, span, offset, 0)
            store(cache.at[at], load(row.at[span], vector_layout(size, min(inner, 4))))
        return
    together = outer - outer % (THREADS // math.gcd(inner, THREADS))
    if together:
        layout = plgpu.Layout.WG_STRIDED((together * inner,), vec_size=1)
        values = load(row.at[pl.ds(0, together * inner)], layout).reshape(together, inner)
        store(cache.at[page, pl.ds(0, together), offset], values)
    for block in range(together, outer):
        store(cache.at[page, block, offset], load_vector(row.at[pl.ds(block * inner, inner)]))
