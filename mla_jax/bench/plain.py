"""The baselines: each op as a competent user would write it, in `jax.numpy` or in PyTorch."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from mla_jax.bench.libraries import CODE_LIMITS, Jax, Linear
from mla_jax.checks import BF16
from mla_jax.quantization import float_weight
from mla_jax.weights import Weights
from pallas_kernels.operands import Projection

CACHE_SCALE = 2**-5  # of an 8-bit cache


class PlainWeights(NamedTuple):
    down: Linear  # q's and kv's, in one matrix
    up: Linear  # every head's nope channels, then every head's rope channels
    q_gamma: Any
    kv_gamma: Any
    absorb: Any  # None for V4
    value_up: Any = None
    output: Linear | None = None


def joined(*projections: Projection | None) -> Linear:
    """Projections of one input as one. 8-bit weights that take floats are widened ahead of time."""
    given: list[Any] = [projection for projection in projections if projection is not None]
    if given[0].quantizer is None:
        return Linear(jnp.concatenate([float_weight(p).astype(BF16) for p in given]))
    weight = jnp.concatenate([p.weight for p in given])
    scale = jnp.concatenate([p.scale[0] for p in given])
    if (affine := given[0].quantizer.affine) is None:
        return Linear(weight, scale)
    return Linear(weight, scale, affine[0], jnp.concatenate([p.code_bias[0] for p in given]))


def plain_weights(weights: Weights) -> PlainWeights:
    front: Any = weights.front
    return PlainWeights(
        down=joined(front.q_down, front.kv_down),
        up=joined(front.q_up, front.q_rope_up),
        q_gamma=front.q_norm.gamma[0],
        kv_gamma=front.kv_norm.gamma[0],
        absorb=front.absorb,
        value_up=weights.value_up,
        output=None if weights.output is None else joined(weights.output),
    )


def matmul(ops: Jax, x: Any, linear: Linear) -> Any:
    return ops.cast(ops.linear(x, linear), ops.floats)


def front(
    ops: Jax,
    x: Any,
    weights: PlainWeights,
    cos: Any,
    sin: Any,
    cache: Any,
    slots: Any,
    *,
    cache_dtype: str,
) -> tuple[tuple[Any, ...], Any]:
    """Preprocess, or V4's prolog: the parts of q, and the cache, which is `[slots, width]`."""
    xp, tokens, rank, rope = ops.xp, len(x), len(weights.q_gamma), cos.shape[1]

    def rotate(x: Any) -> Any:
        """x is `[tokens, heads, rope]`. V4 pairs neighbours, and V3 pairs halves."""
        if weights.absorb is None:
            partner = xp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            partner = xp.concatenate([-x[..., rope // 2 :], x[..., : rope // 2]], -1)
        return ops.cast(x * cos[:, None] + partner * sin[:, None], ops.floats)

    def rotate_end(x: Any) -> Any:
        return xp.concatenate([ops.cast(x[..., :-rope], ops.floats), rotate(x[..., -rope:])], -1)

    down = ops.linear(x, weights.down)
    q = ops.linear(ops.rms_norm(down[:, :rank]) * weights.q_gamma, weights.up)
    kv = down[:, None, rank:]
    parts: tuple[Any, ...]
    if weights.absorb is None:
        parts = (rotate_end(ops.rms_norm(q.reshape(tokens, -1, kv.shape[2]))),)
        row = rotate_end(ops.rms_norm(kv) * weights.kv_gamma)
    else:
        heads, nope, latent = weights.absorb.shape
        q_nope = ops.cast(q[:, : heads * nope], ops.floats).reshape(tokens, heads, nope)
        q_rope = rotate(q[:, heads * nope :].reshape(tokens, heads, rope))
        parts = xp.einsum("thn,hnl->thl", q_nope, weights.absorb), q_rope
        normed = ops.cast(ops.rms_norm(kv[..., :latent]) * weights.kv_gamma, ops.floats)
        row = xp.concatenate([normed, rotate(kv[..., latent:])], -1)
    return parts, ops.put(cache, slots, encode(ops, row[:, 0], cache_dtype))


def decode_attention(
    ops: Jax,
    q_nope: Any,
    q_rope: Any,
    pages: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> Any:
    """In the absorbed form, over a gather of each sequence's pages."""
    xp = ops.xp
    q = xp.concatenate([q_nope, q_rope], -1)
    rows = pages[page_table].reshape(len(q), -1, pages.shape[2])[..., : q.shape[2]]
    keys = _decode(ops, rows, cache_dtype)
    scores = ops.cast(q @ keys.swapaxes(1, 2), "float32")
    position = xp.cumsum(xp.ones_like(scores[:1, :1]), -1)
    scores = xp.where(position <= kv_lens[:, None, None], scores * sm_scale, -xp.inf)
    return ops.cast(ops.softmax(scores), ops.floats) @ keys[..., : q_nope.shape[2]]


def prefill_attention(
    ops: Jax,
    q: Any,
    absorb: Any,
    value_up: Any,
    pages: Any,
    page_table: Any,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> Any:
    """One prompt, unabsorbed: K and V are expanded, and go to the library's own attention."""
    xp, (tokens, heads, width), (_, nope, latent) = ops.xp, q.shape, absorb.shape
    rows = _decode(ops, pages[page_table[0]].reshape(-1, pages.shape[2])[:tokens], cache_dtype)
    k_rope = rows[:, None, latent : latent + width - nope]
    k_nope = xp.einsum("tl,hnl->thn", rows[:, :latent], absorb)
    k = xp.concatenate([k_nope, xp.broadcast_to(k_rope, (tokens, heads, width - nope))], -1)
    v = xp.einsum("tl,hvl->thv", rows[:, :latent], value_up)
    return ops.causal_attention(q, k, v, sm_scale)


def decode_layer(
    ops: Jax,
    x: Any,
    weights: PlainWeights,
    cos: Any,
    sin: Any,
    pages: Any,
    slots: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    cache_dtype: str,
    sm_scale: float,
) -> tuple[Any, Any]:
    assert weights.output is not None
    flat = pages.reshape(-1, pages.shape[2])
    (q_nope, q_rope), flat = front(ops, x, weights, cos, sin, flat, slots, cache_dtype=cache_dtype)
    pages = flat.reshape(pages.shape)
    latents = decode_attention(
        ops, q_nope, q_rope, pages, page_table, kv_lens, cache_dtype=cache_dtype, sm_scale=sm_scale
    )
    values = ops.xp.einsum("thl,hvl->thv", latents, weights.value_up)
    return matmul(ops, values.reshape(len(x), -1), weights.output), pages


def encode(ops: Jax, rows: Any, cache_dtype: str) -> Any:
    if cache_dtype in CODE_LIMITS:
        return ops.to_bits(ops.to_codes(rows / CACHE_SCALE, cache_dtype), cache_dtype)
    return ops.to_bits(ops.cast(rows, cache_dtype), cache_dtype)


def _decode(ops: Jax, bits: Any, cache_dtype: str) -> Any:
    rows = ops.cast(ops.view(bits, cache_dtype), ops.floats)
    return rows * CACHE_SCALE if cache_dtype in CODE_LIMITS else rows
