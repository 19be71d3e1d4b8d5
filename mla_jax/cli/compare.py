"""Runs an op beside its reference, and measures the difference."""

import math
from typing import Any

import jax
import numpy as np

import mla_jax as mla
from mla_jax import reference
from mla_jax.config import V4

# Relative L2 error. Sums in another order move a few bfloat16 results by one step, or 4e-3.
FLOAT_LIMIT = 5e-3
# A device may also round a tie the other way, and one changed code moves a whole token.
QUANTIZED_LIMIT = 1e-2


def relative_error(got: Any, want: Any) -> float:
    """Infinite if the shapes differ or `got` is not finite."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    if got.shape != want.shape or not np.isfinite(got).all():
        return math.inf
    return float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))


def same_bytes(got: Any, want: Any) -> bool:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def front_op(weights: mla.Weights) -> Any:
    return mla.mla_prolog if weights.config.model_type == V4 else mla.mla_preprocess


def run_front(
    x: Any, weights: mla.Weights, positions: Any, cache: mla.Cache, slots: Any, **backend: Any
) -> tuple[mla.Cache, float]:
    """Preprocess or prolog, whichever the weights are for: the new cache, and the worst error."""
    cos, sin = mla.rope_tables(weights.config, positions)
    before = jax.tree.map(lambda array: np.array(array.copy()), cache)
    got = front_op(weights)(x, weights, cos, sin, cache, slots, **backend)
    want: Any
    if weights.config.model_type == V4:
        want = reference.mla_prolog(x, weights, cos, sin)
        fields, row = ["q", "qr"] + ["qr_scale"] * (want.qr_scale is not None), (want.kv, None)
    else:
        want = reference.mla_preprocess(x, weights, cos, sin)
        fields, row = ["q_nope", "q_rope"], (want.latent, want.k_rope)
    pairs = [(getattr(got, field), getattr(want, field)) for field in fields]
    expected = reference.write_cache(before, *row, slots)
    # Reading a copy leaves the cache free to be donated: NumPy may hold on to what it views.
    after = jax.tree.map(lambda array: np.asarray(array.copy()), got.cache)
    pairs += zip(after.arrays, expected.arrays, strict=True)
    return got.cache, max(relative_error(*pair) for pair in pairs)
