"""The baselines: each op as a competent user would write it, in `jax.numpy` or in PyTorch."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights
from mla_jax.quant.projections import float_weight
from mla_jax.runtime.types import BF16
from mla_jax.tools.bench.libraries import CODE_LIMITS, AnyArray, Jax, Linear
from pallas_kernels.common.operands import Projection

CACHE_SCALE = 2**-5  # of an 8-bit cache


class PlainWeights(NamedTuple):
    down: Linear  # q's and kv's, in one matrix
    up: Linear  # every head's nope channels, then every head's rope channels
    q_gamma: AnyArray
    kv_gamma: AnyArray
    absorb: AnyArray  # None for V4
    value_up: AnyArray = None
    output: Linear | None = None


def joined(*projections: Projection | None) -> Linear:
    """Projections of one input as one. Weights in blocks, or for floats, are widened ahead."""
    given: list[Any] = [projection for projection in projections if projection is not None]
    if given[0].quantizer is None or given[0].has_block_inputs:
        return Linear(jnp.concatenate([float_weight(p).astype(BF16) for p in given]))
    weight = jnp.concatenate([p.weight for p in given])
    scale = jnp.concatenate([p.scale[0] for p in given])
    if (affine := given[0].quantizer.affine) is None:
        return Linear(weight, scale)
    return Linear(weight, scale, affine[0], jnp.concatenate([p.code_bias[0] for p in given]))


def plain_weights(weights: Weights) -> PlainWeights:
    down = weights.down
    assert down.q_norm is not None and down.q_norm.gamma is not None
    assert down.kv_norm.gamma is not None
    plain = PlainWeights(
        down=joined(down.q_down, down.kv_down),
        up=joined(*weights.up.projections),
        q_gamma=down.q_norm.gamma[0],
        kv_gamma=down.kv_norm.gamma[0],
        absorb=None,
    )
    if not isinstance(weights, MlaWeights):
        return plain
    output = None if weights.output is None else joined(weights.output)
    return plain._replace(absorb=weights.up.absorb, value_up=weights.value_up, output=output)


def matmul(ops: Jax, x: AnyArray, linear: Linear) -> AnyArray:
    return ops.cast(ops.linear(x, linear), ops.floats)


def qkv(
    ops: Jax,
    x: AnyArray,
    weights: PlainWeights,
    cos: AnyArray,
    sin: AnyArray,
    cache: AnyArray,
    slots: AnyArray,
    *,
    cache_dtype: str,
    absorbed: bool = True,
    down: AnyArray = None,
) -> tuple[tuple[AnyArray, ...], AnyArray]:
    """Preprocess, or V4's prolog: the parts of q, and the cache, which is `[slots, width]`.

    `down` is the down projections' result, if the caller has it.
    """
    xp, tokens, rank, rope = ops.xp, len(x), len(weights.q_gamma), cos.shape[1]

    def rotate(x: AnyArray) -> AnyArray:
        """x is `[tokens, heads, rope]`. V4 pairs neighbours, and V3 pairs halves."""
        if weights.absorb is None:
            partner = xp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            partner = xp.concatenate([-x[..., rope // 2 :], x[..., : rope // 2]], -1)
        return ops.cast(x * cos[:, None] + partner * sin[:, None], ops.floats)

    def rotate_end(x: AnyArray) -> AnyArray:
        return xp.concatenate([ops.cast(x[..., :-rope], ops.floats), rotate(x[..., -rope:])], -1)

    down = ops.linear(x, weights.down) if down is None else down
    q = ops.linear(ops.rms_norm(down[:, :rank]) * weights.q_gamma, weights.up)
    kv = down[:, None, rank:]
    parts: tuple[AnyArray, ...]
    if weights.absorb is None:
        parts = (rotate_end(ops.rms_norm(q.reshape(tokens, -1, kv.shape[2]))),)
        row = rotate_end(ops.rms_norm(kv) * weights.kv_gamma)
    else:
        heads, nope, latent = weights.absorb.shape
        q_nope = ops.cast(q[:, : heads * nope], ops.floats).reshape(tokens, heads, nope)
        q_rope = rotate(q[:, heads * nope :].reshape(tokens, heads, rope))
        parts = xp.einsum("thn,hnl->thl", q_nope, weights.absorb) if absorbed else q_nope, q_rope
        normed = ops.cast(ops.rms_norm(kv[..., :latent]) * weights.kv_gamma, ops.floats)
        row = xp.concatenate([normed, rotate(kv[..., latent:])], -1)
    return parts, ops.put(cache, slots, encode(ops, row[:, 0], cache_dtype))


def decode_attention(
    ops: Jax,
    q_nope: AnyArray,
    q_rope: AnyArray,
    pages: AnyArray,
    page_table: AnyArray,
    kv_lens: AnyArray,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> AnyArray:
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
    q: AnyArray,
    absorb: AnyArray,
    value_up: AnyArray,
    pages: AnyArray,
    page_table: AnyArray,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> AnyArray:
    """One prompt, unabsorbed: K and V are expanded, and go to the library's own attention."""
    xp, (tokens, heads, width), (_, nope, latent) = ops.xp, q.shape, absorb.shape
    rows = decode(ops, pages[page_table[0]].reshape(-1, pages.shape[2])[:tokens], cache_dtype)
    k_rope = rows[:, None, latent : latent + width - nope]
    k_nope = xp.einsum("tl,hnl->thn", rows[:, :latent], absorb)
    k = xp.concatenate([k_nope, xp.broadcast_to(k_rope, (tokens, heads, width - nope))], -1)
    v = xp.einsum("tl,hvl->thv", rows[:, :latent], value_up)
    return ops.causal_attention(q, k, v, sm_scale)


def decode_layer(
    ops: Jax,
    x: AnyArray,
    weights: PlainWeights,
    cos: AnyArray,
    sin: AnyArray,
    pages: AnyArray,
    slots: AnyArray,
    page_table: AnyArray,
    kv_lens: AnyArray,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> tuple[AnyArray, AnyArray]:
    assert weights.output is not None
    flat = pages.reshape(-1, pages.shape[2])
    (q_nope, q_rope), flat = qkv(ops, x, weights, cos, sin, flat, slots, cache_dtype=cache_dtype)
    pages = flat.reshape(pages.shape)
    latents = decode_attention(
        ops, q_nope, q_rope, pages, page_table, kv_lens, cache_dtype=cache_dtype, sm_scale=sm_scale
    )
    values = ops.xp.einsum("thl,hvl->thv", latents, weights.value_up)
    return matmul(ops, values.reshape(len(x), -1), weights.output), pages


def prefill_layer(
    ops: Jax,
    x: AnyArray,
    weights: PlainWeights,
    cos: AnyArray,
    sin: AnyArray,
    pages: AnyArray,
    slots: AnyArray,
    page_table: AnyArray,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> tuple[AnyArray, AnyArray]:
    assert weights.output is not None
    flat = pages.reshape(-1, pages.shape[2])
    parts, flat = qkv(
        ops, x, weights, cos, sin, flat, slots, cache_dtype=cache_dtype, absorbed=False
    )
    q, pages = ops.xp.concatenate(parts, -1), flat.reshape(pages.shape)
    values = prefill_attention(
        ops,
        q,
        weights.absorb,
        weights.value_up,
        pages,
        page_table,
        cache_dtype=cache_dtype,
        sm_scale=sm_scale,
    )
    return matmul(ops, values.reshape(len(x), -1), weights.output), pages


def encode(ops: Jax, rows: AnyArray, cache_dtype: str) -> AnyArray:
    if cache_dtype in CODE_LIMITS:
        return ops.to_bits(ops.to_codes(rows / CACHE_SCALE, cache_dtype), cache_dtype)
    return ops.to_bits(ops.cast(rows, cache_dtype), cache_dtype)


def decode(ops: Jax, bits: AnyArray, cache_dtype: str) -> AnyArray:
    rows = ops.cast(ops.view(bits, cache_dtype), ops.floats)
    return rows * CACHE_SCALE if cache_dtype in CODE_LIMITS else rows
