"""The ops as a competent user would write them in `jax.numpy`, or in PyTorch: the baselines.

Both take int8 weights with a scale for each output channel, and write a flat cache.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.weights import Weights

SOFTMAX_SCALE = 0.1


class PlainWeights(NamedTuple):
    down: tuple[Any, Any]  # q's and kv's in one: `[in, out]` codes, and scales
    up: tuple[Any, Any]  # every head's nope channels, then every head's rope channels
    q_gamma: Any
    kv_gamma: Any
    absorb: Any  # None for V4


def joined(*projections: Any) -> tuple[Array, Any]:
    given = [projection for projection in projections if projection is not None]
    codes = jnp.concatenate([projection.weight for projection in given]).T
    return codes, None if given[0].scale is None else jnp.concatenate([p.scale[0] for p in given])


def plain_weights(weights: Weights) -> PlainWeights:
    front: Any = weights.front
    down, up = joined(front.q_down, front.kv_down), joined(front.q_up, front.q_rope_up)
    return PlainWeights(down, up, front.q_norm.gamma[0], front.kv_norm.gamma[0], front.absorb)


class JaxOps:
    """What the baselines need of an array library."""

    xp: Any = jnp

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)

    def int_matmul(self, a: Any, b: Any) -> Any:
        return jnp.matmul(a, b, preferred_element_type=jnp.int32)

    def put(self, cache: Any, slots: Any, rows: Any) -> Any:
        return cache.at[slots].set(rows)

    def load(self, tree: Any) -> Any:
        return tree


class TorchOps(JaxOps):
    def __init__(self, device: str) -> None:
        import torch

        self.xp, self.device = torch, device

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(self.xp, dtype))

    def int_matmul(self, a: Any, b: Any) -> Any:
        rows = len(a)
        if self.device == "cuda" and rows <= 16:  # cuBLAS takes no fewer
            a = self.xp.nn.functional.pad(a, (0, 0, 0, 32 - rows))
        return self.xp._int_mm(a, b)[:rows]

    def put(self, cache: Any, slots: Any, rows: Any) -> Any:
        cache[slots] = rows
        return cache

    def load(self, tree: Any) -> Any:
        def tensor(array: Any) -> Any:
            host = np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)
            # Weights lie as `[out, in]`, as in a `Linear`, which is the faster for `_int_mm`.
            host = np.asfortranarray(host) if host.dtype == np.int8 else host
            return self.cast(self.xp.from_numpy(host), str(array.dtype)).to(self.device)

        return jax.tree.map(tensor, tree)


def linear(ops: JaxOps, x: Any, codes: Any, scale: Any, dtype: str = "bfloat16") -> Any:
    x = ops.cast(x, "float32")
    step = ops.xp.amax(abs(x), -1)[:, None] / 127
    sums = ops.int_matmul(ops.cast(ops.xp.round(x / step), "int8"), codes)
    return ops.cast(sums * scale * step, dtype)


def decode_attention(
    ops: JaxOps, q_nope: Any, q_rope: Any, cache: Any, table: Any, lengths: Any
) -> Any:
    xp = ops.xp
    keys = cache[table].reshape(len(table), -1, cache.shape[2])
    scores = ops.cast(xp.concatenate([q_nope, q_rope], -1) @ keys.swapaxes(1, 2), "float32")
    position = xp.cumsum(xp.ones_like(scores[:1, :1]), -1)
    scores = xp.where(position <= lengths[:, None, None], scores * SOFTMAX_SCALE, -xp.inf)
    weights = xp.exp(scores - xp.amax(scores, -1)[..., None])
    return ops.cast(weights / weights.sum(-1)[..., None], "bfloat16") @ keys[..., : q_nope.shape[2]]


def front(
    ops: JaxOps, x: Any, weights: PlainWeights, cos: Any, sin: Any, cache: Any, slots: Any
) -> tuple[tuple[Any, ...], Any]:
    """Preprocess, or V4's prolog: the parts of q, and the cache."""
    xp, tokens, rank, rope = ops.xp, len(x), len(weights.q_gamma), cos.shape[1]

    def norm(x: Any) -> Any:
        return x / xp.sqrt((x * x).mean(-1)[..., None] + 1e-6)

    def halved(x: Any) -> Any:
        return ops.cast(x, "bfloat16")

    def rotate(x: Any) -> Any:
        """`[tokens, heads, rope]`: V4 pairs neighbours, and V3 halves."""
        if weights.absorb is None:
            partner = xp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            partner = xp.concatenate([-x[..., rope // 2 :], x[..., : rope // 2]], -1)
        return halved(x * cos[:, None] + partner * sin[:, None])

    def rotate_end(x: Any) -> Any:
        return xp.concatenate([halved(x[..., :-rope]), rotate(x[..., -rope:])], -1)

    down = linear(ops, x, *weights.down, "float32")
    q, kv = (
        linear(ops, norm(down[:, :rank]) * weights.q_gamma, *weights.up, "float32"),
        down[:, None, rank:],
    )
    if weights.absorb is None:
        parts: tuple[Any, ...] = (rotate_end(norm(q.reshape(tokens, -1, kv.shape[2]))),)
        row = rotate_end(norm(kv) * weights.kv_gamma)
    else:
        heads, nope, latent = weights.absorb.shape
        q_nope = halved(q[:, : heads * nope]).reshape(tokens, heads, nope)
        q_rope = rotate(q[:, heads * nope :].reshape(tokens, heads, rope))
        parts = xp.einsum("thn,hnl->thl", q_nope, weights.absorb), q_rope
        row = rotate_end(
            xp.concatenate([norm(kv[..., :latent]) * weights.kv_gamma, kv[..., latent:]], -1)
        )
    return parts, ops.put(cache, slots, row[:, 0])
