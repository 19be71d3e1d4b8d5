"""Attends to some sequences without absorption, a piece of their contexts at a time."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.batch import Batch, slots_at
from mla_jax.cache.cache import Cache, cache_arrays, field_codecs
from mla_jax.cache.rows import to_fields
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.expand_kv.op import run_expand_kv
from mla_jax.ops.expanded_attention.stage import EXPANDED_ATTENTION
from mla_jax.ops.read_cache.xla import ReadOperands, read_rows
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import count_at_most
from pallas_kernels.common.row_codecs import decode
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.types import placeholder
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.expanded_attention.operands import (
    KEY_ALIGN,
    LARGEST_TILE,
    ROW_ALIGN,
    Chunks,
    ExpandedOperands,
    Running,
)

# A piece is expanded in full, however few keys it has. But the running results pass through memory
# once for each, which an accelerator feels.
_SMALLEST_PIECE, _LARGEST_PIECE = 1024, 4096


class Sizes(NamedTuple):
    tokens: int
    chunks: int  # the most that there can be
    piece: int

    @classmethod
    def of(cls, tokens: int, chunks: int, capacity: int, target: Target) -> "Sizes":
        """`capacity` is the longest context that the page table can hold."""
        piece = min(max(round_up(tokens, KEY_ALIGN), _SMALLEST_PIECE), _LARGEST_PIECE)
        piece = _SMALLEST_PIECE if target.platform == "cpu" else piece
        return cls(tokens, chunks, min(piece, chunks * round_up(capacity, KEY_ALIGN)))


def operand_shapes(sizes: Sizes, weights: MlaWeights, dtype: jnp.dtype) -> ExpandedOperands:
    assert weights.value_up is not None
    (heads, nope), v = weights.up.absorb.shape[-3:-1], weights.value_up.shape[-2]
    rope, piece = weights.config.qk_rope_head_dim, sizes.piece
    rows, tiled = round_up(sizes.tokens, ROW_ALIGN), round_up(sizes.tokens, LARGEST_TILE)
    q, keys = [placeholder((rows, heads, nope), dtype)], [placeholder((piece, heads, nope), dtype)]
    if rope:
        q.append(placeholder((rows, heads, rope), dtype))
        keys.append(placeholder((piece, rope), dtype))
    return ExpandedOperands(
        q=tuple(q),
        keys=tuple(keys),
        values=placeholder((piece, heads, v), dtype),
        chunks=Chunks(*[placeholder((sizes.chunks,), jnp.int32)] * len(Chunks._fields)),
        scale=placeholder((1,), F32),
        running=Running(
            out=placeholder((rows, heads, v), dtype),
            mean=placeholder((tiled, heads, v), F32),
            log2_sum=placeholder((heads, tiled), F32),
        ),
    )


def attend_expanded(
    dispatcher: Dispatcher,
    q: tuple[Array, Array],
    weights: MlaWeights,
    cache: Cache,
    batch: Batch,
    sizes: Sizes,
    layer: LayerIndex | None,
) -> Array:
    """From q without absorption to `[T, heads, v]`. Rows of no live sequence get zeros."""
    dtype, mask = q[0].dtype, batch.mask
    shapes = operand_shapes(sizes, weights, dtype)
    padding = [(0, len(shapes.q[0]) - sizes.tokens), (0, 0), (0, 0)]
    padded_q = tuple(jnp.pad(part, padding) for part in q if part.shape[2])
    scale = jnp.full((1,), weights.config.softmax_scale * math.log2(math.e), F32)

    sequences, exists = _first_true(mask.kv_lens > 0, sizes.chunks)
    start, stop = (
        jnp.where(exists, mask.cu_q_lens[sequences + i], len(padded_q[0])) for i in (0, 1)
    )
    kv_lens = jnp.where(exists, mask.kv_lens[sequences], 0)
    spans = -(-kv_lens // KEY_ALIGN) * KEY_ALIGN
    ends = jnp.cumsum(spans, dtype=jnp.int32)

    def run_piece(index: Array, running: Running) -> Running:
        chunks = Chunks(start, stop, ends - spans - index * sizes.piece, kv_lens)
        with jax.named_scope("expand"):
            slots = _slots_of_piece(chunks, batch.page_table[sequences], sizes.piece, cache)
            latent, *k_rope = _read(cache, slots, layer, dtype, dispatcher.target)
            k_nope, values = run_expand_kv(dispatcher, latent, weights, layer)
        operands = ExpandedOperands(padded_q, (k_nope, *k_rope), values, chunks, scale, running)
        return dispatcher.run(EXPANDED_ATTENTION, operands)

    out, mean, log2_sum = shapes.running
    running = Running(
        jnp.zeros_like(out), lax.empty(mean.shape, F32), lax.empty(log2_sum.shape, F32)
    )
    running = varying_over(varying_axes(q, weights.value_up, cache, batch), running)
    running = lax.fori_loop(jnp.int32(0), -(-ends[-1] // sizes.piece), run_piece, running)
    return running.out[: sizes.tokens]


def _first_true(flags: Array, count: int) -> tuple[Array, Array]:
    """The indices of the first `count` flags that are set, and whether there is each."""
    so_far, wanted = jnp.cumsum(flags, dtype=jnp.int32), jnp.arange(count, dtype=jnp.int32)
    return count_at_most(so_far[:-1], count), wanted < so_far[-1]


def _slots_of_piece(chunks: Chunks, page_table: Array, piece: int, cache: Cache) -> Array:
    """The table has a row for each chunk. Between the contexts there is no slot, so -1."""
    key = jnp.arange(piece, dtype=jnp.int32)
    chunk = jnp.searchsorted(chunks.first_key[1:], key, side="right", method="compare_all")
    position = key - chunks.first_key[chunk]
    return slots_at(
        page_table, chunk, jnp.where(position < chunks.kv_len[chunk], position, -1), cache
    )


def _read(
    cache: Cache, slots: Array, layer: LayerIndex | None, dtype: jnp.dtype, target: Target
) -> list[Array]:
    """Each field of the rows. A layer that does not exist reads the nearest, as absorbed."""
    layer = None if layer is None else layer.clamped()
    rows = [read_rows(ReadOperands(array, slots, layer), target) for array in cache_arrays(cache)]
    fields = map(decode, to_fields(cache, rows), field_codecs(cache, layer))
    return [field.astype(dtype) for field in fields]
