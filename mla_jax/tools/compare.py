"""The one measure of error, for `check`, `demo`, `bench error` and the tests."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.ops.mla_preprocess.reference import mla_preprocess
from mla_jax.ops.mla_prolog.reference import mla_prolog
from mla_jax.ops.qkv.reference import input_ties
from mla_jax.ops.write_cache.reference import write_cache
from mla_jax.runtime.types import Indices, Tensor
from mla_jax.tuning.limits import Limits

SameTensor = TypeVar("SameTensor", Array, np.ndarray)

# A static scale that is a power of two puts ties in every token, which no draw avoids.
_MOST_DRAWS = 20


def token_errors(got: Tensor, want: Tensor) -> np.ndarray:
    """The relative L2 error of each token, which is an index of the first axis.

    It is infinite where either is not finite, and for all tokens if the shapes differ.
    """
    if got.shape != want.shape:
        return np.full(max(len(want), 1), np.inf)
    width = math.prod(want.shape[1:])
    got, want = (np.asarray(a).astype(np.float64).reshape(len(a), width) for a in (got, want))
    with np.errstate(invalid="ignore"):
        norms = np.maximum(np.linalg.norm(want, axis=1), 1e-30)
        errors = np.linalg.norm(got - want, axis=1) / norms
    return np.where(np.isnan(errors), np.inf, errors)


def worst_errors(pairs: Iterable[tuple[Tensor, Tensor]]) -> Limits:
    """The least limits that every `(got, want)` is within."""
    overall = worst = 0.0
    for got, want in pairs:
        errors = token_errors(got, want)
        # Tokens that should be zeros, such as a cache's empty rows, would dilute the mean.
        count = np.count_nonzero(np.asarray(want).any(axis=tuple(range(1, want.ndim))))
        overall = max(overall, math.sqrt(np.square(errors).sum() / max(count, 1)))
        worst = max(worst, float(errors.max(initial=0)))
    return Limits(overall, worst)


def as_rows(array: SameTensor) -> SameTensor:
    """A cache's array whose last axis is a row, with each slot as a token."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def same_bytes(got: object, want: object) -> bool:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def draw_without_ties(
    weights: mla.Weights, tokens: int, seed: int, others: Sequence[mla.Weights] = ()
) -> np.ndarray:
    """Normal bfloat16 hidden states. A token with an 8-bit code on a rounding tie is redrawn.

    Either code of a tie is right, but q's quantiser magnifies the choice: in fp8, to 2.5e-2 of the
    token, and in int8 to 2e-2 of its layer's result. That is more than a fault may cost. `others`
    are further layers that take the same x.
    """
    rng, hidden = np.random.default_rng([seed, tokens]), weights.down.kv_down.fan_in
    x, pending = np.empty((tokens, hidden), jnp.bfloat16), np.arange(tokens)
    for _ in range(_MOST_DRAWS):
        x[pending] = rng.standard_normal((len(pending), hidden), np.float32)
        ties = [input_ties(x[pending], layer).any(axis=1) for layer in (weights, *others)]
        pending = pending[np.any(ties, axis=0)]
        if len(pending) == 0:
            break
    return x


def qkv_op(weights: mla.Weights) -> Callable[..., mla.PreprocessResult | mla.PrologResult]:
    """Preprocess or prolog, whichever the weights are for."""
    return getattr(mla, weights.qkv_op)


def qkv_reference(
    x: Tensor,
    weights: mla.Weights,
    cos: Tensor,
    sin: Tensor,
    cache: mla.Cache,
    slots: Indices,
    positions: Indices | None = None,
) -> tuple[dict[str, np.ndarray], mla.Cache]:
    """What preprocess or prolog should give: the result's arrays by name, and the cache."""
    if weights.qkv_op == "mla_preprocess":
        want = mla_preprocess(x, weights, cos, sin, positions=positions)
        fields = {"q_nope": want.q_nope, "q_rope": want.q_rope}
        return fields, write_cache(cache, want.latent, want.k_rope, slots)
    prolog = mla_prolog(x, weights, cos, sin)
    fields = {"q": prolog.q, "qr": prolog.qr}
    if prolog.qr_scale is not None:
        fields["qr_scale"] = prolog.qr_scale
    return fields, write_cache(cache, prolog.kv, None, slots)
