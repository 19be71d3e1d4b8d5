"""Writes rows into a cache in place, a block for each token.

Of tokens with one slot only the last writes, so no two blocks touch the same bytes.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import THREADS, iota, load, load_vector, store, vector_layout
from pallas_kernels.gpu.tiling import check_width
from pallas_kernels.operands import Plane

_LONGEST_SPAN = 32 * THREADS


def write_rows(
    plane: Plane, rows: Array, slots: Array, layer: Array | None, interpret: bool
) -> Array:
    """`rows` is `[tokens, plane.width]`, in the plane's dtype. Returns the plane's array."""

    def kernel(block: Block, inputs: Any, _: None, cache: Any) -> None:
        (token,), (rows_ref, slots_ref, layer_ref) = block.at, inputs
        writes, page, offset = destination(plane, slots_ref, layer_ref, token)
        pl.when(writes)(lambda: copy_row(rows_ref.at[token], cache, page, offset))

    _, (written,) = launch(
        kernel,
        name="cache_write",
        interpret=interpret,
        grid=(len(rows),),
        inputs=(rows, slots, None if layer is None else layer.reshape(1)),
        in_place=(view(plane),),
    )
    return written.reshape(plane.array.shape)


def view(plane: Plane) -> Array:
    """`[pages of all layers, outer channels, tokens, inner channels]`."""
    inner = math.prod(plane.shape[plane.token_axes[-1] + 1 :])
    if inner == 1:
        check_width("the row of a cache with tokens innermost", plane.width, THREADS)
    else:
        check_width("the cache's row width", inner, 8)
    return plane.array.reshape(-1, plane.width // inner, plane.page_size, inner)


def destination(plane: Plane, slots: Any, layer: Any, token: Array) -> tuple[Array, Array, Array]:
    """Whether the token writes, and its page and offset in the plane's `view`."""
    slot, index = slots[token], layer[0] if plane.stacked else jnp.int32(0)
    writes = plane.holds(slot, index) & (_last_token_with(slots, slot) == token)
    page, offset = lax.div(slot, plane.page_size), lax.rem(slot, plane.page_size)
    return writes, index * plane.shape[0] + page, offset


def _last_token_with(slots: Any, slot: Array) -> Array:
    def matches(start: Any, size: int) -> Array:
        tokens = start + iota((size,), 0, vector_layout(size))
        return jnp.where(load_vector(slots.at[pl.ds(start, size)]) == slot, tokens, -1)

    last, (whole, rest) = jnp.int32(-1), divmod(len(slots), _LONGEST_SPAN)
    if whole:
        last = lax.fori_loop(
            0,
            whole,
            lambda i, n: jnp.maximum(n, matches(i * _LONGEST_SPAN, _LONGEST_SPAN).max()),
            last,
        )
    for start, size in _spans(rest - rest % 8):
        last = jnp.maximum(last, matches(whole * _LONGEST_SPAN + start, size).max())
    for token in range(len(slots) - rest % 8, len(slots)):
        last = jnp.where(slots[token] == slot, token, last)
    return last


def copy_row(row: Any, cache: Any, page: Array, offset: Array) -> None:
    """From a flat ref in shared or global memory to a `view`, bit for bit."""
    _, outer, _, inner = cache.shape
    if outer == 1 or inner == 1:
        for start, size in _spans(outer * inner):
            span = pl.ds(start, size)
            target = (
                cache.at[page, 0, offset, span] if outer == 1 else cache.at[page, span, offset, 0]
            )
            store(target, load(row.at[span], vector_layout(size, min(inner, 4))))
        return
    together = outer - outer % (THREADS // math.gcd(inner, THREADS))
    if together:
        layout = plgpu.Layout.WG_STRIDED((together * inner,), vec_size=1)
        values = load(row.at[pl.ds(0, together * inner)], layout).reshape(together, inner)
        store(cache.at[page, pl.ds(0, together), offset], values)
    for block in range(together, outer):
        store(cache.at[page, block, offset], load_vector(row.at[pl.ds(block * inner, inner)]))


def _spans(width: int) -> Iterator[tuple[int, int]]:
    """Starts and sizes that `vector_layout` can hold."""
    whole = width - width % THREADS
    yield from ((at, min(_LONGEST_SPAN, whole - at)) for at in range(0, whole, _LONGEST_SPAN))
    if width > whole:
        yield whole, width - whole
