"""Checks the arguments that preprocess and prolog share, and makes operands of them."""

from jax import Array

from mla_jax.cache.cache import Cache, host_slots
from mla_jax.models.config import Config
from mla_jax.models.weights import Weights
from mla_jax.runtime import checks
from mla_jax.runtime.stacking import shared_layers
from mla_jax.runtime.types import FLOATS, Indices, Tensor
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
