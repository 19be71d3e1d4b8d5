"""Checks the arguments that preprocess and prolog share, and makes operands of them."""

import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache, host_slots
from mla_jax.models.config import Config
from mla_jax.models.weights import Weights
from mla_jax.ops.qkv import kv_rows
from mla_jax.runtime import checks
from mla_jax.runtime.stacking import layer_index, nan_unless_it_exists, shared_layers
from mla_jax.runtime.types import FLOATS, Indices, Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Rope


def check_paired(cache: Cache | None, slots: Indices | None) -> None:
    if (cache is None) != (slots is None):
        missing = "cache" if cache is None else "slots"
        raise ValueError(f"{missing} is None: pass both cache and slots, or neither")


def host_optional_slots(slots: Indices | None, cache: Cache | None) -> Tensor | None:
    check_paired(cache, slots)
    return None if cache is None or slots is None else host_slots(slots, cache)


def count_layers(weights: Weights, cache: Cache | None) -> int | None:
    """The weights may be stacked, or the cache, or both."""
    return shared_layers(weights.num_layers, None if cache is None else cache.num_layers)


def check_x(x: Tensor, config: Config) -> None:
    checks.array("x", x, FLOATS, tokens=None, hidden_size=config.hidden_size)


def make_rope(cos: Array | None, sin: Array | None, tokens: int, config: Config) -> Rope | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        missing = "cos" if cos is None else "sin"
        raise ValueError(f"{missing} is None: pass both tables, or cos=sin=None for no RoPE")
    checks.array("cos", cos, FLOATS, tokens=tokens, rope=config.qk_rope_head_dim)
    checks.array("sin", sin, FLOATS, tokens=tokens, rope=config.qk_rope_head_dim)
    return Rope(cos, sin) if config.qk_rope_head_dim else None


def make_inputs(
    x: Array,
    weights: Weights,
    cos: Array | None,
    sin: Array | None,
    cache: Cache | None,
    slots: Array | None,
    layer: Array | None,
    kv_dtype: np.dtype | None = None,
    kv_scale: Array | None = None,
) -> tuple[Rope | None, kv_rows.KvRows, LayerIndex | None]:
    """What either op passes to its stages beside x and the weights."""
    config, index = weights.config, layer_index(layer, count_layers(weights, cache))
    check_x(x, config)
    if cache is None or slots is None:
        rows = kv_rows.to_caller(config, x.dtype if kv_dtype is None else kv_dtype, kv_scale)
    else:
        rows = kv_rows.to_cache(config, cache, slots, len(x), index)
    # To mark a layer that does not exist in q itself would take a second pass over all of it.
    return nan_unless_it_exists(index, make_rope(cos, sin, len(x), config)), rows, index
