"""Paged attention on XLA, a piece of a sequence and a block of keys at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.batch import nan_in_rows
from mla_jax.ops.merge_attention.xla import merge
from mla_jax.ops.paged_attention.pieces import (
    Pieces,
    block_pages,
    for_each_group,
    for_products,
    read_block,
)
from mla_jax.ops.qkv.xla import round_to
from mla_jax.ops.write_cache.xla import LAYOUT_CURE, lane_axis
from mla_jax.runtime.stacking import one_layer
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common import softmax
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.tile_math import bits_dtype, common_dtype, to_bits
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.paged_attention.block import KeyBlock, attend_block
from pallas_kernels.paged_attention.operands import (
    Attended,
    AttentionOperands,
    Finish,
    PagedKeys,
    Scales,
)

_BLOCK_KEYS = 512


def paged_attention(operands: AttentionOperands, target: Target) -> Attended:
    operands = operands.with_float_q()
    (tokens, heads, _), dtype = operands.q_nope.shape, operands.q_nope.dtype
    flags = None if operands.selected is None else _flags(operands.selected, operands.keys)

    def run(pieces: Pieces, results: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, lse), rows = _attend(operands, pieces, flags, target), pieces.targets
        return results[0].at[rows].set(out, mode="drop"), results[1].at[rows].set(lse, mode="drop")

    # The result is kept as bits, since the CPU would widen all of a bfloat16 array to update it.
    out = jnp.zeros(operands.q_nope.shape, bits_dtype(dtype))
    results = varying_over(varying_axes(operands), (out, jnp.full((tokens, heads), -jnp.inf, F32)))
    most_tokens = 1 if operands.keys.is_gathered else tokens
    out, lse = for_each_group(
        operands.mask, (tokens, heads), target, run, results, most_tokens=most_tokens
    )
    attended = Attended(lax.bitcast_convert_type(out, dtype), lse)
    return finished(attended, operands.finish or Finish(), operands.with_lse)


def finished(attended: Attended, finish: Finish, with_lse: bool) -> Attended:
    out, lse = attended
    assert lse is not None
    if finish.other is not None or finish.sinks is not None:
        outs, lses = zip(*filter(None, (finish.other, attended)), strict=True)
        out, lse = merge(outs, lses, one_layer(finish.sinks, finish.sink_layer))
    if finish.rotation is not None:
        values, (cos, sin) = out.astype(F32), finish.rotation
        pairs = values.reshape(*out.shape[:2], out.shape[2] // 2, 2)
        neighbours = pairs[..., ::-1].reshape(out.shape)
        out = (values * cos[:, None] + neighbours * sin[:, None]).astype(out.dtype)
    if finish.is_faulty is not None:
        out, lse = (nan_in_rows(finish.is_faulty != 0, part) for part in (out, lse))
    return Attended(out, lse if with_lse else None)


def copy_warning(operands: AttentionOperands, target: Target) -> str | None:
    """A TPU gathers pages in place unless they, or the layers, lie along its lanes."""
    for cache in operands.keys.arrays:
        if target.platform == "tpu" and lane_axis(cache) <= 0:
            shape = list(cache.array.shape)
            return f"It may copy all of the cache array {shape} at every call. {LAYOUT_CURE}"
    return None


def _flags(selected: Array, keys: PagedKeys) -> Array:
    """`[tokens, blocks, keys of a block]`."""
    block = block_pages(keys, _BLOCK_KEYS) * keys.page_size
    blocks = -(-keys.capacity // block)
    flags = jnp.zeros((len(selected), blocks * block), bool)
    at = flags.at[jnp.arange(len(selected))[:, None], selected]
    return at.set(True, mode="drop", wrap_negative_indices=False).reshape(-1, blocks, block)


def _attend(
    operands: AttentionOperands, pieces: Pieces, flags: Array | None, target: Target
) -> tuple[Array, Array]:
    """The result's bits and the log-sum-exp for the pieces' tokens."""
    (_, heads, latent), dtype, keys = operands.q_nope.shape, operands.q_nope.dtype, operands.keys
    mask, rows = operands.mask, pieces.tokens
    pages = mask.most_pages(rows.shape[1], keys.page_size, block_pages(keys, _BLOCK_KEYS))
    pieces, block = pieces.within_window(mask, keys.page_size), pages * keys.page_size
    q = [q.at[rows].get(mode="clip").reshape(len(rows), -1, q.shape[2]) for q in operands.q]
    q = [for_products(part, target) for part in q]
    visible = mask.keys_ahead(pieces.keys[:, None], pieces.stop[:, None] - 1 - rows)
    visible = jnp.repeat(jnp.broadcast_to(visible, rows.shape), heads, axis=1)[..., None]
    is_plain = keys.scaled_row is None
    product_dtype = common_dtype(dtype, keys.arrays[0].array.dtype) if is_plain else dtype

    def round_weights(weights: Array) -> Array:
        """A CPU's products are wider, but its results are to agree with every other device's."""
        return round_to(weights, product_dtype) if target.platform == "cpu" else weights

    def attend_piece(
        state: SoftmaxState, q: list[Array], fields: list[Array], visible: Array, own: Array | None
    ) -> SoftmaxState:
        blocks = [KeyBlock(field) for field in fields]
        scales = Scales.unpack(operands.scales)
        return attend_block(
            state, q, blocks, visible, scales, own, mask.sliding_window, round_weights
        )

    def run_block(index: Array, state: SoftmaxState) -> SoftmaxState:
        stored = [read_block(cache, keys, pieces, index, pages, target) for cache in keys.arrays]
        if keys.scaled_row is None:
            latents, *k_rope = (
                for_products(stored[field.array], target, field.channels) for field in keys.fields
            )
        else:
            fields = keys.scaled_row.unpack(stored[0])[: len(q)]
            latents, *k_rope = (field.astype(dtype) for field in fields)
        # A weight of zero would not hide a NaN in an unused row.
        in_use = (index * block + jnp.arange(block))[None] < pieces.keys[:, None]
        latents = latents.astype(common_dtype(q[0].dtype, latents.dtype))
        latents = jnp.where(in_use[..., None], latents, 0)
        own = None
        if flags is not None:
            own = jnp.repeat(flags.at[rows, index].get(mode="clip"), heads, axis=1)
        return jax.vmap(attend_piece)(state, q, [latents, *k_rope], visible - index * block, own)

    state = varying_over(varying_axes(operands), softmax.start(q[0].shape[:2], latent))
    state = lax.fori_loop(jnp.int32(0), (pieces.keys.max() - 1) // block + 1, run_block, state)
    out = softmax.result(state, Scales.unpack(operands.scales).out)
    out = out.astype(dtype).reshape(*rows.shape, heads, latent)
    lse = softmax.log_sum_exp(state).reshape(*rows.shape, heads)
    return to_bits(out), lse
