"""Paged attention, a block of keys at a time.

Sequences are cut into *pieces* of a few fixed sizes, since shapes are static. Loops run over the
pieces that exist and the keys that they see, so the work follows the real lengths.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import softmax
from pallas_kernels.compat import cpu_updates_in_place
from pallas_kernels.operands import Attention, Plane
from pallas_kernels.tile_math import F32, bits_dtype, common_dtype, dot
from pallas_kernels.varying import varying_axes, varying_over

_BLOCK_KEYS = 512
_DRAFT_TOKENS = 4  # of multi-token decode
_PREFILL_ROWS = {"cpu": 1024, "other": 8192}  # heads of tokens
# Short pieces that run side by side, to fill an accelerator.
_GROUP = 32


class Pieces(NamedTuple):
    """Each `[group]`. A piece has rows `start` to `stop`, of which the last sees `keys`."""

    sequence: Array
    start: Array
    stop: Array
    keys: Array


def paged_attention(job: Attention, platform: str) -> tuple[Array, Array | None]:
    (tokens, heads, _), dtype = job.q[0].shape, job.q[0].dtype
    # Integers, since the CPU would widen all of a bfloat16 array to update a part of it.
    results = jnp.zeros(job.q[0].shape, bits_dtype(dtype)), jnp.full((tokens, heads), -jnp.inf, F32)
    results = varying_over(varying_axes(job), results)
    prefill = max(_PREFILL_ROWS.get(platform, _PREFILL_ROWS["other"]) // heads, _DRAFT_TOKENS)
    sizes = sorted({min(size, tokens) for size in (1, _DRAFT_TOKENS, prefill)} - {0})
    q_lens = jnp.where(job.batch.kv_lens > 0, jnp.diff(job.batch.cu_q_lens), 0)
    for shorter, size in zip([0, *sizes], sizes, strict=False):
        chosen = (q_lens > shorter) & ((q_lens <= size) | (size == sizes[-1]))
        results = _run_pieces(job, jnp.where(chosen, q_lens, 0), size, platform, results)
    return lax.bitcast_convert_type(results[0], dtype), results[1] if job.with_lse else None


def project_values(latents: Array, value_up: Array) -> Array:
    """`[tokens, heads, latent]` to `[tokens, heads * v]`."""
    values = jax.vmap(dot, in_axes=(1, 0), out_axes=1)(latents, value_up).astype(latents.dtype)
    return values.reshape(len(values), values.shape[1] * values.shape[2])


def _run_pieces(job: Attention, q_lens: Array, size: int, platform: str, results: Any) -> Any:
    group = 1 if platform == "cpu" or size > _DRAFT_TOKENS else min(_GROUP, len(q_lens))
    _, kv_lens, cu_q_lens = job.batch
    # Longest first, so that the pieces of a group have about as many keys.
    order = jnp.argsort(-kv_lens).astype(jnp.int32)
    counts = -(-q_lens[order] // size)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    def run_group(index: Array, results: Any) -> Any:
        number = index * group + jnp.arange(group, dtype=jnp.int32)
        at = jnp.searchsorted(ends[:-1], number, side="right", method="compare_all")
        sequence, exists = order[at], number < ends[-1]
        start = cu_q_lens[sequence] + (number - ends[at] + counts[at]) * size
        end = cu_q_lens[sequence + 1]
        stop = jnp.minimum(start + size, end)
        keys = jnp.where(exists, kv_lens[sequence] - (end - stop), 0)

        rows = start[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        found = _attend(job, Pieces(sequence, start, stop, keys), rows, platform)
        rows = jnp.where(exists[:, None] & (rows < stop[:, None]), rows, len(job.q[0]))
        return tuple(a.at[rows].set(b, mode="drop") for a, b in zip(results, found, strict=True))

    return lax.fori_loop(jnp.int32(0), -(-ends[-1] // group), run_group, results)


def _attend(job: Attention, pieces: Pieces, rows: Array, platform: str) -> tuple[Array, Array]:
    """The result's bits and the log-sum-exp for `rows`, which is `[group, size]`."""
    (_, heads, latent), dtype, plane = job.q[0].shape, job.q[0].dtype, job.planes[0]
    table = job.batch.page_table
    block_pages = min(-(-_BLOCK_KEYS // plane.page_size), table.shape[1])
    block = block_pages * plane.page_size
    q = [q.at[rows].get(mode="clip").reshape(len(rows), -1, q.shape[2]) for q in job.q]
    visible = pieces.keys[:, None] - (pieces.stop[:, None] - 1 - rows)
    visible = jnp.repeat(visible, heads, axis=1)[..., None]

    def run_block(index: Array, state: softmax.Softmax) -> softmax.Softmax:
        columns = index * block_pages + jnp.arange(block_pages, dtype=jnp.int32)
        pages = table.at[pieces.sequence[:, None], columns[None]].get(mode="clip")
        stored = [_read_pages(plane, pages, job.layer, platform) for plane in job.planes]
        in_use = (index * block + jnp.arange(block))[None] < pieces.keys[:, None]
        keys = [stored[part.plane][..., part.channels] for part in job.parts]
        # A weight of zero would not hide a NaN in an unused row.
        keys[0] = jnp.where(
            in_use[..., None], keys[0].astype(common_dtype(dtype, keys[0].dtype)), 0
        )
        step = functools.partial(_attend_block, factors=job.factors)
        return jax.vmap(step)(state, q, keys, visible - index * block)

    state = varying_over(varying_axes(job), softmax.start(q[0].shape[:2], latent))
    state = lax.fori_loop(jnp.int32(0), (pieces.keys.max() - 1) // block + 1, run_block, state)
    out = softmax.result(state, job.factors).astype(dtype).reshape(*rows.shape, heads, latent)
    lse = softmax.log_sum_exp(state).reshape(*rows.shape, heads)
    return lax.bitcast_convert_type(out, bits_dtype(dtype)), lse


def _attend_block(
    state: softmax.Softmax, q: list[Array], keys: list[Array], visible: Array, factors: Array
) -> softmax.Softmax:
    return softmax.attend(state, q, list(map(softmax.Keys, keys)), visible, factors)


def _read_pages(plane: Plane, pages: Array, layer: Array | None, platform: str) -> Array:
    """`[group, pages]` to `[group, keys, width]`."""
    index = (layer,) * plane.stacked + (jnp.maximum(pages, 0),)
    array, dtype = plane.array, plane.array.dtype
    if platform == "cpu" and not cpu_updates_in_place(dtype):
        # The CPU would widen the whole cache, ahead of the loops. The barrier ties the bitcast to
        # the gather, which then reads integers in place.
        array, index = lax.optimization_barrier((array, index))
        array = lax.bitcast_convert_type(array, bits_dtype(dtype))
    found = lax.bitcast_convert_type(array.at[index].get(mode="clip"), dtype)
    found = found.transpose(0, *(1 + axis for axis in (*plane.slot_axes, *plane.channel_axes)))
    return found.reshape(len(pages), -1, plane.width)
