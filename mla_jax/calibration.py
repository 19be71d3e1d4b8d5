"""`cache_scale`: an 8-bit cache's scale, from sample activations."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mla_jax.cache.row_formats import RowFormat, requested_format
from mla_jax.models.config import V4, Config
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.mla_preprocess.op import mla_preprocess
from mla_jax.ops.mla_prolog.op import mla_prolog
from mla_jax.ops.qkv.arguments import check_x
from mla_jax.runtime import checks
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import F32, Index, Tensor
from pallas_kernels.common.tile_math import code_range


@usual_settings()
def cache_scale(
    x: Annotated[Tensor, "tokens hidden"],
    weights: Weights,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    *,
    layer: Index | None = None,
) -> Annotated[Array, ""]:
    """The least `scale` for `init_cache` that clips none of these tokens' rows, at any position.

    It covers all that the cache divides by its scale. In fp8 that is the rope key as well as the
    latent, and either may be the larger.

    Args:
      x: `[T, hidden]`: a sample of what the layer gets, as `mla_preprocess` or `mla_prolog` would.
      weights: of either family.
      dtype: the cache's, float8_e4m3fn or int8.
      layer: which layer of stacked weights; it may be traced.

    Returns:
      A float32 scalar.

    Raises:
      ValueError: x is empty or has the wrong shape; `dtype` takes no scale; `layer` does not suit
        the weights; or the rows are all zero or not finite, which in a trace gives NaN.
      TypeError: an argument has the wrong type or dtype.
    """
    check_weights(weights)
    check_x(x, weights.config)
    if len(x) == 0:
        raise ValueError("x has no tokens, expected a sample of the layer's inputs")
    row_format = requested_format("dtype", dtype)
    if not row_format.is_scaled:
        raise ValueError(
            f"dtype is {row_format.latent.dtype}, which is stored unscaled, expected "
            "float8_e4m3fn or int8"
        )
    scale = _cache_scale(x, weights, host_layer(layer, weights.num_layers), row_format)
    if checks.is_traced(scale):
        return checks.nan_unless_scale(scale)[0]
    if not 0 < scale < jnp.inf:
        fault = "all zero" if scale == 0 else "not finite"
        raise ValueError(f"x gives rows that are {fault}, expected a sample of the layer's inputs")
    return scale


@functools.partial(jax.jit, static_argnums=3)
def _cache_scale(x: Array, weights: Weights, layer: Array | None, row_format: RowFormat) -> Array:
    """It asks for XLA, which leaves out the work on q since nothing here reads it."""
    config = weights.config
    if config.model_type == V4:
        row = mla_prolog(x, weights, None, None, layer=layer, implementation="xla").kv
        assert row is not None
        plain, rope = jnp.split(row, [row.shape[1] - config.qk_rope_head_dim], axis=1)
    else:
        front = mla_preprocess(x, weights, None, None, layer=layer, implementation="xla")
        assert front.latent is not None and front.k_rope is not None
        plain, rope = front.latent, front.k_rope
    scaled = [jnp.abs(plain.astype(F32))]
    if config.model_type == V4 or row_format.rope.is_scaled:  # V4's row is a single field.
        scaled.append(_rotated_peaks(rope.astype(F32), config))
    values = jnp.concatenate(scaled, axis=1)
    # XLA's maximum may pass over a NaN.
    peak = jnp.where(jnp.isnan(values), jnp.inf, values).max()
    return peak / code_range(row_format.latent.dtype)[1]


def _rotated_peaks(rope: Array, config: Config) -> Array:
    """At some position, RoPE turns the whole length of a pair into one of its channels."""
    if config.rope_order == "pairs":
        first, second = rope[:, 0::2], rope[:, 1::2]
    else:
        first, second = jnp.split(rope, 2, axis=1)
    multiplier = 1.0 if config.rope_scaling is None else config.rope_scaling.table_multiplier
    return jnp.hypot(first, second) * multiplier
