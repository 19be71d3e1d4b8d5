"""Runs an op beside its reference, and measures the difference."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.ops.mla_preprocess.reference import mla_preprocess
from mla_jax.ops.mla_prolog.reference import mla_prolog
from mla_jax.ops.qkv.reference import input_ties
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.runtime.types import Indices, Tensor
from pallas_kernels.common.types import PyTree

# Relative L2 error. Sums in another order move a few bfloat16 results by one step, or 4e-3.
FLOAT_LIMIT = 5e-3
# A device may also round a tie the other way, and one changed code moves a whole token.
QUANTIZED_LIMIT = 1e-2
# A static scale that is a power of two puts ties in every token, which no draw avoids.
_MOST_DRAWS = 20


def relative_error(got: Tensor, want: Tensor) -> float:
    """Infinite if the shapes differ or `got` is not finite."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    if got.shape != want.shape or not np.isfinite(got).all():
        return math.inf
    return float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))


def same_bytes(got: PyTree, want: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def draw_without_ties(weights: mla.Weights, tokens: int, seed: int) -> np.ndarray:
    """Normal bfloat16 hidden states. A token with an 8-bit code on a rounding tie is redrawn.

    Either code of a tie is right, but q's quantiser magnifies the choice: in fp8, to 2.5e-2 of the
    token. That is more than a fault may cost.
    """
    rng, hidden = np.random.default_rng([seed, tokens]), weights.config.hidden_size
    x, pending = np.empty((tokens, hidden), jnp.bfloat16), np.arange(tokens)
    for _ in range(_MOST_DRAWS):
        x[pending] = rng.standard_normal((len(pending), hidden), np.float32)
        pending = pending[input_ties(x[pending], weights).any(axis=1)]
        if len(pending) == 0:
            break
    return x


def qkv_op(weights: mla.Weights) -> Callable[..., PyTree]:
    """Preprocess or prolog, whichever the weights are for."""
    return getattr(mla, weights.qkv_op)


def qkv_reference(
    x: Tensor, weights: mla.Weights, cos: Tensor, sin: Tensor, cache: mla.Cache, slots: Indices
) -> tuple[dict[str, np.ndarray], mla.Cache]:
    """What preprocess or prolog should give: the result's arrays by name, and the cache."""
    if weights.qkv_op == "mla_preprocess":
        want = mla_preprocess(x, weights, cos, sin)
        fields = {"q_nope": want.q_nope, "q_rope": want.q_rope}
        return fields, write_cache(cache, want.latent, want.k_rope, slots)
    prolog = mla_prolog(x, weights, cos, sin)
    fields = {"q": prolog.q, "qr": prolog.qr}
    if prolog.qr_scale is not None:
        fields["qr_scale"] = prolog.qr_scale
    return fields, write_cache(cache, prolog.kv, None, slots)


def run_qkv(
    x: Tensor,
    weights: mla.Weights,
    positions: Indices,
    cache: mla.Cache,
    slots: Indices,
    implementation: str | None,
    interpret: bool,
) -> tuple[mla.Cache, float]:
    """Returns the new cache, and the worst error."""
    cos, sin = mla.rope_tables(weights.config, positions)
    # Reading a copy leaves the cache free to be donated: NumPy may hold on to what it views.
    fields, want = qkv_reference(x, weights, cos, sin, jax.tree.map(jnp.copy, cache), slots)
    got = qkv_op(weights)(
        x, weights, cos, sin, cache, slots, implementation=implementation, interpret=interpret
    )
    pairs = [(getattr(got, name), values) for name, values in fields.items()]
    pairs += zip(map(jnp.copy, got.cache.arrays), map(np.asarray, want.arrays), strict=True)
    return got.cache, max(relative_error(*pair) for pair in pairs)
