"""Checks the arguments that preprocess and prolog share, and makes operands of them."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache, host_slots
from mla_jax.models.config import Config, input_width
from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights
from mla_jax.ops.qkv import kv_rows
from mla_jax.quant.codes import checked_x_scale, taking_codes
from mla_jax.runtime import checks
from mla_jax.runtime.stacking import layer_index, nan_unless_it_exists, shared_layers
from mla_jax.runtime.types import FLOATS, Indices, Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import Projection, Rope

Family = TypeVar("Family", MlaWeights, V4Weights)
Tree = TypeVar("Tree")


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
    checks.array("x", x, FLOATS, tokens=None, hidden_size=input_width(config))


def make_rope(cos: Array | None, sin: Array | None, tokens: int, config: Config) -> Rope | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        missing = "cos" if cos is None else "sin"
        raise ValueError(f"{missing} is None: pass both tables, or cos=sin=None for no RoPE")
    checks.array("cos", cos, FLOATS, tokens=tokens, rope=config.qk_rope_head_dim)
    checks.array("sin", sin, FLOATS, tokens=tokens, rope=config.qk_rope_head_dim)
    return Rope(cos, sin) if config.qk_rope_head_dim else None


class Input(NamedTuple):
    """x as the stages take it. With codes, `out_dtype` stands for its dtype."""

    x: Array
    scale: Array | None = None
    out_dtype: np.dtype | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype if self.out_dtype is None else self.out_dtype


def make_input(
    x: Array, x_scale: Array | None, out_dtype: np.dtype | None, weights: Family
) -> tuple[Input, Family]:
    """Also gives the weights, whose first projections then take any codes."""
    if x_scale is None:
        check_x(x, weights.config)
        return Input(x), weights
    checks.array("x", x, tokens=None, hidden_size=input_width(weights.config))
    down, up = weights.down, weights.up
    if down.input_norm is not None:
        raise ValueError(
            "x holds codes, but weights have an input norm, which comes ahead of the quantiser: "
            "apply it yourself, and load or make them without it"
        )

    def adapt(projections: Tree) -> Tree:
        def one(node: object) -> object:
            return taking_codes(node, x, "weights") if isinstance(node, Projection) else node

        return jax.tree.map(one, projections, is_leaf=lambda node: isinstance(node, Projection))

    down, up = adapt(down), adapt(up) if down.q_down is None else up
    for projection in (down.kv_down, down.q_down or up.projections[0]):
        scale = checked_x_scale("x_scale", x_scale, {"tokens": len(x)}, projection)
    return Input(x, scale, out_dtype), dataclasses.replace(weights, down=down, up=up)


def make_operands(
    given: Input,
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
    tokens = len(given.x)
    if cache is None or slots is None:
        rows = kv_rows.to_caller(config, given.dtype if kv_dtype is None else kv_dtype, kv_scale)
    else:
        rows = kv_rows.to_cache(config, cache, slots, tokens, index)
    # To mark a layer that does not exist in q itself would take a second pass over all of it.
    return nan_unless_it_exists(index, make_rope(cos, sin, tokens, config)), rows, index
