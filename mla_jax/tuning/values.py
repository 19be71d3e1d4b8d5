"""Whether a candidate gives what XLA gives. The limits are those of docs/numerics.md.

Errors are relative to each token, or each row of a cache, so no other row can hide one. They are
computed on the device, since a cache may be too large to fetch.
"""

import functools
import math
from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.cache import Cache, cache_arrays, parts_of, row_format_of, scale_pages_of
from mla_jax.cache.rows import to_fields
from mla_jax.runtime.trials import Site
from mla_jax.runtime.types import F32, FP8, INT8
from mla_jax.tuning.calls import Outcome
from mla_jax.tuning.limits import CODES, EXACT, FLOAT32, FP8_CODES, HALF, HALF_LAYER, Limits
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.tile_math import to_bits

# A bare array does not say where its rows lie, so it is cut into runs of up to this many values.
_RUN = 512
# Rounding ahead of a selection swaps keys that almost tie. This share of them may be, or else one.
_MOST_SWAPPED = 0.05
# With no other stage, nothing is summed.
_WRITES = {"write_rows", "write_scales", "finish_rows"}


def limits_for(sites: Collection[Site], want: Outcome) -> Limits:
    """The coarsest rounding in a call sets them, since later stages pass its errors on."""
    stages = {site.key.stage for site in sites}
    if stages == {"top_k"} or (stages and stages <= _WRITES):
        return EXACT
    nodes = jax.tree.leaves([site.shapes for site in sites], lambda n: isinstance(n, Projection))
    projections = [node for node in nodes if isinstance(node, Projection)]
    codes = {p.quantizer.dtype for p in projections if p.quantizer is not None}
    # XLA may round weights in blocks to 16 bits, where a kernel does not.
    has_blocks = any(p.block_scale is not None for p in projections)
    itemsize = min(leaf.dtype.itemsize for leaf in jax.tree.leaves(want))
    if FP8 in codes or any(result.dtype == FP8 for result in want.results):
        return FP8_CODES
    has_scaled_rows = any(map(_has_own_scales, want.caches.values()))
    if codes or has_blocks or itemsize == 1 or has_scaled_rows:
        return CODES
    if itemsize == 2:
        is_layer = "quant_matmul" in stages and any(name.endswith("_attention") for name in stages)
        return HALF_LAYER if is_layer else HALF
    return FLOAT32


def is_identical(got: Outcome, want: Outcome) -> bool:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return all(_same_bits(*pair) for pair in pairs)


def difference(got: Outcome, want: Outcome, tokens: int, limits: Limits) -> str | None:
    """Says how they differ, if that is by more than the limits."""
    if limits == EXACT:
        return None if is_identical(got, want) else "it writes other bytes than XLA"
    if want.results and want.results[-1].dtype == jnp.int32:  # A selection comes last.
        (*ours, picks), (*theirs, wanted_picks) = got.results, want.results
        swapped = _count_swapped(picks, wanted_picks)
        if (most := int(swapped.max(initial=0))) > max(_MOST_SWAPPED * picks.shape[1], 1):
            return f"one token's selection has {most} other keys than XLA's"
        # A token that attended to other keys has another result.
        ours = [jnp.where(swapped[:, None] > 0, b, a) for a, b in zip(ours, theirs, strict=True)]
        got, want = got._replace(results=ours), want._replace(results=theirs)
    for (name, own, axes), (_, wanted, _) in zip(
        _arrays(got, tokens), _arrays(want, tokens), strict=True
    ):
        overall, worst = map(float, _errors(own, wanted, axes, tokens))
        if math.isinf(worst):
            return f"{name} differs from XLA's in a row that is zero or not finite"
        if overall > limits.overall:
            return f"{name} is {overall:.1e} from XLA's, over the limit of {limits.overall:.0e}"
        if worst > limits.worst:
            return (
                f"one row of {name} is {worst:.1e} from XLA's, over the limit of {limits.worst:.0e}"
            )
    return None


def _arrays(
    outcome: Outcome, tokens: int
) -> Iterator[tuple[str, Array | Cache, tuple[int, ...] | None]]:
    """Each with its name, and the axes that span one token's values, if they are known."""
    for result in outcome.results:
        if tokens in result.shape[:-1]:
            axes = tuple(axis for axis in range(result.ndim) if axis != result.shape.index(tokens))
        else:
            axes = (result.ndim - 1,)
        yield f"the result {list(result.shape)}", result, axes
    for name, cache in outcome.caches.items():
        if isinstance(cache, Cache):
            yield from _cache_arrays(f"the {name}", cache)
        else:
            yield name, cache, None


def _cache_arrays(name: str, cache: Cache) -> Iterator[tuple[str, Array | Cache, tuple[int, ...]]]:
    """Rows with their own scales are compared by their values, so they come as a cache."""
    has_rows = cache.num_pages > 0  # A V4 layer with only a window has none of its own.
    if has_rows and _has_own_scales(cache):
        yield name, cache, (1,)
    elif has_rows:
        for part in cache_arrays(cache):
            yield name, part.array, tuple(part.layer_axes + a for a in part.channel_axes)
    for own_name, own in parts_of(cache).items():
        yield from _cache_arrays(f"{name}'s {own_name}", own)


def _has_own_scales(cache: Array | Cache) -> bool:
    return isinstance(cache, Cache) and row_format_of(cache).own_scales is not None


def _values(stored: Array | Cache) -> Array:
    if not isinstance(stored, Cache):
        return stored
    rows = [part.array.reshape(-1, part.width) for part in cache_arrays(stored)]
    if (pages := scale_pages_of(stored)) is not None:
        rows = [lax.collapse(pages.join(stored.arrays[0]), 0, -1)]
    return jnp.concatenate(to_fields(stored, rows), axis=1)


@jax.jit
def _count_swapped(got: Array, want: Array) -> Array:
    """For each token, the entries that one selection has and the other lacks."""
    missing = jax.vmap(functools.partial(jnp.isin, invert=True, method="sort"))
    return jnp.maximum(missing(got, want).sum(axis=1), missing(want, got).sum(axis=1))


@jax.jit
def _same_bits(got: Array, want: Array) -> Array:
    return jnp.all(to_bits(got) == to_bits(want))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _errors(
    got: Array | Cache, want: Array | Cache, axes: tuple[int, ...] | None, tokens: int
) -> tuple[Array, Array]:
    """The two figures of `Limits`. A NaN or an infinity is right only where both have it."""
    codes = FP8 if isinstance(want, Cache) else want.dtype
    got, want = _values(got), _values(want)
    if axes is None:
        run = math.gcd(want.size, _RUN)
        got, want, axes = got.reshape(-1, run), want.reshape(-1, run), (1,)
    ours, theirs = got.astype(F32), want.astype(F32)
    is_same = (to_bits(got) == to_bits(want)) | (jnp.isnan(ours) & jnp.isnan(theirs))
    gaps = jnp.where(is_same, 0, ours - theirs)
    norms = jnp.square(jnp.where(jnp.isfinite(theirs), theirs, 0)).sum(axes)

    def squared_errors(gaps: Array) -> Array:
        sums = jnp.square(gaps).sum(axes)
        is_measurable = jnp.isfinite(sums) & jnp.isfinite(norms)
        return jnp.where(sums == 0, 0, jnp.where(is_measurable, sums / norms, jnp.inf))

    errors = worst = squared_errors(gaps)
    # The rows of a cache that were not written do not count towards the mean.
    overall = errors.sum() / jnp.maximum(tokens, jnp.sum(errors > 0))
    if codes in (INT8, FP8):
        # A value near a tie takes either code, and in a short row that one step is a large error.
        step = 1 if codes == INT8 else _fp8_step(theirs)
        worst = squared_errors(jnp.where(jnp.abs(gaps) <= step, 0, gaps))
    return jnp.sqrt(overall), jnp.sqrt(worst.max(initial=0))


def _fp8_step(values: Array) -> Array:
    """At least the gap to the next code, and less than twice that."""
    info = jnp.finfo(FP8)
    return jnp.maximum(jnp.abs(values), float(info.smallest_normal)) * float(info.eps)
