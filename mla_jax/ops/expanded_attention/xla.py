"""Attention without absorption on XLA.

Loops run over the chunks, their tiles of rows, and the blocks of keys that each tile sees. So the
work follows the real lengths, and skips what the causal mask hides.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common import softmax
from pallas_kernels.common.masks import hide_keys
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.tile_math import dot, to_bits
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.expanded_attention.operands import Chunks, ExpandedOperands, Running

_TILE_ROWS, _BLOCK_KEYS = 256, 512


def expanded_attention(operands: ExpandedOperands, target: Target) -> Running:
    (rows, heads, _), piece = operands.q[0].shape, len(operands.values)
    height, dtype = min(_TILE_ROWS, rows), operands.values.dtype
    # The CPU multiplies in float32 in any case, and would widen each block again for every tile.
    wide = F32 if target.platform == "cpu" else dtype
    k_nope, *k_rope = operands.keys
    shared = (jnp.broadcast_to(k[:, None], (piece, heads, k.shape[1])) for k in k_rope)
    keys = jnp.concatenate([k_nope, *shared], axis=2).swapaxes(0, 1).astype(wide)
    values = operands.values.swapaxes(0, 1).astype(wide)

    def run_tile(chunk: Chunks, start: Array, running: Running) -> Running:
        row = start + jnp.arange(height, dtype=jnp.int32)
        q = jnp.concatenate([q.at[row].get(mode="clip") for q in operands.q], axis=2)
        resumed = softmax.resume(
            running.mean.at[row].get(mode="clip").swapaxes(0, 1),
            running.log2_sum.at[:, row].get(mode="clip")[..., None],
        )
        fresh = softmax.start((heads, height), values.shape[2])
        state = jax.tree.map(functools.partial(jnp.where, chunk.first_key < 0), resumed, fresh)
        ends = chunk.keys_end(jnp.minimum(row, chunk.stop - 1))
        q = q.swapaxes(0, 1).astype(wide)
        state = _attend(state, q, keys, values, operands.scale[0], chunk.first_key, ends)

        mean = softmax.result(state, 1.0).swapaxes(0, 1)
        bits = to_bits(mean.astype(dtype))
        row = jnp.where(row < chunk.stop, row, len(running.mean))
        return Running(
            running.out.at[row].set(bits, mode="drop"),
            running.mean.at[row].set(mean, mode="drop"),
            running.log2_sum.at[:, row].set(softmax.log2_sum(state)[..., 0], mode="drop"),
        )

    def run_chunk(index: Array, running: Running) -> Running:
        chunk = operands.chunks.at(index)
        # Rows ahead of this one have seen all of their keys in earlier pieces.
        first = jnp.maximum(chunk.start, chunk.stop - chunk.keys_end(chunk.stop - 1))
        tiles = jnp.where(chunk.first_key < piece, -(-(chunk.stop - first) // height), 0)
        return lax.fori_loop(
            jnp.int32(0),
            tiles,
            lambda i, so_far: run_tile(chunk, first + i * height, so_far),
            running,
        )

    # `out` is kept as bits, since the CPU would widen all of a bfloat16 array to update it.
    bits = to_bits(operands.running.out)
    running = varying_over(varying_axes(operands), operands.running._replace(out=bits))
    count = (operands.chunks.stop > operands.chunks.start).sum(dtype=jnp.int32)
    running = lax.fori_loop(jnp.int32(0), count, run_chunk, running)
    return running._replace(out=lax.bitcast_convert_type(running.out, dtype))


def _attend(
    state: SoftmaxState,
    q: Array,
    keys: Array,
    values: Array,
    scale: Array,
    first_key: Array,
    ends: Array,
) -> SoftmaxState:
    """Each row takes in the keys from `first_key` to its own end. Heads come first."""
    piece, start = keys.shape[1], jnp.maximum(first_key, 0)
    size, stop = min(_BLOCK_KEYS, piece), jnp.minimum(ends[-1], piece)

    def run_block(index: Array, state: SoftmaxState) -> SoftmaxState:
        # The piece's last block moves back to fit, over keys that are not this step's.
        wanted = start + index * size
        at = jnp.minimum(wanted, piece - size)
        position = at + jnp.arange(size, dtype=jnp.int32)
        position = jnp.where(position >= wanted, position, stop)
        block_keys, block_values = (
            lax.dynamic_slice_in_dim(a, at, size, 1) for a in (keys, values)
        )
        # A weight of zero would not hide a NaN in another sequence's values.
        block_values = jnp.where(position[None, :, None] < stop, block_values, 0)

        def one_head(state: SoftmaxState, q: Array, keys: Array, values: Array) -> SoftmaxState:
            scores = hide_keys(
                dot(q, keys) * scale, position[None], jnp.minimum(ends, stop)[:, None]
            )
            return softmax.update(
                state,
                softmax.weigh(state.row_max, scores),
                lambda acc, weights: acc + dot(weights.astype(values.dtype), values, contract=0),
            )

        return jax.vmap(one_head)(state, q, block_keys, block_values)

    return lax.fori_loop(jnp.int32(0), -(-(stop - start) // size), run_block, state)
