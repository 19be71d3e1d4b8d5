"""The baselines: each op as a competent user would write it, in `jax.numpy` or in PyTorch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights
from mla_jax.quant.projections import float_weight
from mla_jax.runtime.types import BF16
from mla_jax.tools.bench.libraries import CODE_LIMITS, Jax, Linear
from pallas_kernels.common.operands import Projection

CACHE_SCALE = 2**-5  # of an 8-bit cache


class PlainWeights(NamedTuple):
    down: Linear  # q's and kv's, in one matrix
    up: Linear  # every head's nope channels, then every head's rope channels
    q_gamma: Array
    kv_gamma: Array
    absorb: Array | None = None  # V4 has none.
    value_up: Array | None = None
    output: Linear | None = None


def joined(*projections: Projection | None) -> Linear:
    """Projections of one input as one. Weights in blocks, or for floats, are widened ahead."""
    given = [projection for projection in projections if projection is not None]
    quantizer = given[0].quantizer
    if quantizer is None or given[0].has_block_inputs:
        return Linear(jnp.concatenate([float_weight(p).astype(BF16) for p in given]))
    weight = jnp.concatenate([p.weight for p in given])
    scale = jnp.concatenate([p.scale[0] for p in given if p.scale is not None])
    if quantizer.affine is None:
        return Linear(weight, scale)
    code_bias = jnp.concatenate([p.code_bias[0] for p in given if p.code_bias is not None])
    return Linear(weight, scale, quantizer.affine[0], code_bias)


def plain_weights(weights: Weights) -> PlainWeights:
    down = weights.down
    assert down.q_norm is not None and down.q_norm.gamma is not None
    assert down.kv_norm is not None and down.kv_norm.gamma is not None
    plain = PlainWeights(
        down=joined(down.q_down, down.kv_down),
        up=joined(*weights.up.projections),
        q_gamma=down.q_norm.gamma[0],
        kv_gamma=down.kv_norm.gamma[0],
    )
    if not isinstance(weights, MlaWeights):
        return plain
    output = None if weights.output is None else joined(weights.output)
    return plain._replace(absorb=weights.up.absorb, value_up=weights.value_up, output=output)


def matmul(ops: Jax, x: Array, linear: Linear) -> Array:
    return ops.cast(ops.linear(x, linear), ops.floats)


def qkv(
    ops: Jax,
    x: Array,
    weights: PlainWeights,
    cos: Array,
    sin: Array,
    cache: Array,
    slots: Array,
    *,
    cache_dtype: str,
    absorbed: bool = True,
    down: Array | None = None,
) -> tuple[tuple[Array, ...], Array]:
    """Preprocess, or V4's prolog: the parts of q, and the cache, which is `[slots, width]`.

    `down` is the down projections' result, if the caller has it.
    """
    xp, tokens, rank, rope = ops.xp, len(x), len(weights.q_gamma), cos.shape[1]
    down = ops.linear(x, weights.down) if down is None else down
    q = ops.linear(ops.rms_norm(down[:, :rank]) * weights.q_gamma, weights.up)
    kv = down[:, None, rank:]
    parts: tuple[Array, ...]
    if weights.absorb is None:
        parts = (rotate_end(ops, ops.rms_norm(q.reshape(tokens, -1, kv.shape[2])), cos, sin),)
        row = rotate_end(ops, ops.rms_norm(kv) * weights.kv_gamma, cos, sin)
    else:
        heads, nope, latent = weights.absorb.shape
        q_nope = ops.cast(q[:, : heads * nope], ops.floats).reshape(tokens, heads, nope)
        q_rope = rotate(ops, q[:, heads * nope :].reshape(tokens, heads, rope), cos, sin)
        parts = xp.einsum("thn,hnl->thl", q_nope, weights.absorb) if absorbed else q_nope, q_rope
        normed = ops.cast(ops.rms_norm(kv[..., :latent]) * weights.kv_gamma, ops.floats)
        row = xp.concatenate([normed, rotate(ops, kv[..., latent:], cos, sin)], -1)
    return parts, ops.put(cache, slots, encode(ops, row[:, 0], cache_dtype))


def decode_attention(
    ops: Jax,
    q_nope: Array,
    q_rope: Array,
    pages: Array,
    page_table: Array,
    kv_lens: Array,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> Array:
    """In the absorbed form, over a gather of each sequence's pages."""
    xp = ops.xp
    q = xp.concatenate([q_nope, q_rope], -1)
    rows = pages[page_table].reshape(len(q), -1, pages.shape[2])[..., : q.shape[2]]
    keys = decode(ops, rows, cache_dtype)
    scores = ops.cast(q @ keys.swapaxes(1, 2), "float32")
    is_seen = ops.count(scores.shape[2]) < kv_lens[:, None, None]
    scores = xp.where(is_seen, scores * sm_scale, -xp.inf)
    return ops.cast(ops.softmax(scores), ops.floats) @ keys[..., : q_nope.shape[2]]


def prefill_attention(
    ops: Jax,
    q: Array,
    absorb: Array,
    value_up: Array,
    pages: Array,
    page_table: Array,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> Array:
    """One prompt, unabsorbed: K and V are expanded, and go to the library's own attention."""
    xp, (tokens, heads, width), (_, nope, latent) = ops.xp, q.shape, absorb.shape
    rows = decode(ops, pages[page_table[0]].reshape(-1, pages.shape[2])[:tokens], cache_dtype)
    k_rope = rows[:, None, latent : latent + width - nope]
    k_nope = xp.einsum("tl,hnl->thn", rows[:, :latent], absorb)
    k = xp.concatenate([k_nope, xp.broadcast_to(k_rope, (tokens, heads, width - nope))], -1)
    v = xp.einsum("tl,hvl->thv", rows[:, :latent], value_up)
    return ops.causal_attention(q, k, v, sm_scale)


def layer(
    ops: Jax,
    x: Array,
    weights: PlainWeights,
    cos: Array,
    sin: Array,
    pages: Array,
    slots: Array,
    page_table: Array,
    kv_lens: Array | None = None,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> tuple[Array, Array]:
    """A decode, or without `kv_lens`, one whole prompt."""
    absorb, value_up, output = weights.absorb, weights.value_up, weights.output
    assert absorb is not None and value_up is not None and output is not None
    flat, is_decode = pages.reshape(-1, pages.shape[2]), kv_lens is not None
    (q_nope, q_rope), flat = qkv(
        ops, x, weights, cos, sin, flat, slots, cache_dtype=cache_dtype, absorbed=is_decode
    )
    pages = flat.reshape(pages.shape)
    if kv_lens is None:
        q = ops.xp.concatenate([q_nope, q_rope], -1)
        values = prefill_attention(
            ops, q, absorb, value_up, pages, page_table, cache_dtype=cache_dtype, sm_scale=sm_scale
        )
    else:
        keys = pages, page_table, kv_lens
        latents = decode_attention(
            ops, q_nope, q_rope, *keys, cache_dtype=cache_dtype, sm_scale=sm_scale
        )
        values = ops.xp.einsum("thl,hvl->thv", latents, value_up)
    return matmul(ops, values.reshape(len(x), -1), output), pages


def rotate(ops: Jax, x: Array, cos: Array, sin: Array) -> Array:
    """V3's RoPE, which pairs the halves of `[tokens, heads, rope]`."""
    half = cos.shape[1] // 2
    partner = ops.xp.concatenate([-x[..., half:], x[..., :half]], -1)
    return ops.cast(x * cos[:, None] + partner * sin[:, None], ops.floats)


def rotate_end(ops: Jax, x: Array, cos: Array, sin: Array) -> Array:
    """V4's RoPE, which pairs neighbours among each head's last channels."""
    start, end = x[..., : -cos.shape[1]], x[..., -cos.shape[1] :]
    partner = ops.xp.stack([-end[..., 1::2], end[..., ::2]], -1).reshape(end.shape)
    parts = start, end * cos[:, None] + partner * sin[:, None]
    return ops.xp.concatenate([ops.cast(part, ops.floats) for part in parts], -1)


def encode(ops: Jax, rows: Array, cache_dtype: str) -> Array:
    if cache_dtype in CODE_LIMITS:
        return ops.to_bits(ops.to_codes(rows / CACHE_SCALE, cache_dtype), cache_dtype)
    return ops.to_bits(ops.cast(rows, cache_dtype), cache_dtype)


def decode(ops: Jax, bits: Array, cache_dtype: str) -> Array:
    rows = ops.cast(ops.view(bits, cache_dtype), ops.floats)
    return rows * CACHE_SCALE if cache_dtype in CODE_LIMITS else rows
