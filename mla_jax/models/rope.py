"""RoPE tables."""

import functools
import math
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.models.config import Config, check_config
from mla_jax.models.rope_scaling import RopeScaling
from mla_jax.runtime import checks
from mla_jax.runtime.types import Indices

LONG_FACTOR_CURE = (
    "since LongRoPE's short_factor ends there and a sequence cannot change lists: for longer ones, "
    "make the config with use_long_factor=True, which gives every token the long_factor"
)


def rope_tables(
    config: Config, positions: Annotated[Indices, "tokens"]
) -> tuple[Annotated[Array, "tokens rope"], Annotated[Array, "tokens rope"]]:
    """The cos and sin that the ops rotate by, with YaRN's or LongRoPE's magnitude folded in.

    Args:
      config: the layer.
      positions: integers, `[T]`. Those on a device that reach `config.position_limit` give NaN.

    Returns:
      `(cos, sin)`, each float32 `[T, rope]` in `config.rope_order`. With `mla_use_nope` they are 1
      and 0.

    Raises:
      ValueError: `positions` is no vector, or is on the host and reaches that limit or 2**31.
      TypeError: `config` is no `Config`, or `positions` are not integers.
    """
    check_config(config)
    limit = config.position_limit
    bound = (2**31, "the range of int32") if limit is None else (limit, LONG_FACTOR_CURE)
    return _tables(config, checks.host_indices("positions", positions, *bound))


@functools.partial(jax.jit, static_argnums=0)
def _tables(config: Config, positions: Array) -> tuple[Array, Array]:
    positions = checks.indices("positions", positions, tokens=None)[:, None]
    scaling, of_pairs = config.rope_scaling, _frequencies(config)
    both = np.repeat(of_pairs, 2) if config.rope_order == "pairs" else np.tile(of_pairs, 2)
    angles = positions.astype(jnp.float32) * both[None].astype(np.float32)
    if (limit := config.position_limit) is not None:
        angles = jnp.where(positions < limit, angles, jnp.nan)
    multiplier = 1.0 if scaling is None else scaling.table_multiplier
    return jnp.cos(angles) * multiplier, jnp.sin(angles) * multiplier


def q_factors(config: Config, positions: Array) -> Array | None:
    """float32 `[T]`: what each token's q is multiplied by, in a model that does so."""
    if (scaling := config.rope_scaling) is None or not scaling.llama_4_scaling_beta:
        return None
    assert scaling.original_max_position_embeddings is not None
    contexts = jnp.maximum(positions, 0) // scaling.original_max_position_embeddings
    return 1 + scaling.llama_4_scaling_beta * jnp.log1p(contexts.astype(jnp.float32))


def _frequencies(config: Config) -> np.ndarray:
    """Each pair's angle for one position."""
    scaling, rope = config.rope_scaling, config.qk_rope_head_dim
    if config.mla_use_nope:
        return np.zeros(rope // 2)
    # These steps are float32, as in the models' own code: far out, a frequency's last bit shows.
    exponents = np.arange(0, rope, 2, dtype=np.float32) / np.float32(rope)
    periods = (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if scaling is None:
        return 1 / periods
    if scaling.rope_type == "linear":
        return 1 / periods / np.float32(scaling.factor)
    if scaling.rope_type == "llama3":
        return _llama3_frequencies(1 / periods, scaling)
    if scaling.rope_type == "yarn":
        return _yarn_frequencies(periods, config.rope_theta, scaling)
    factors = scaling.long_factor if config.use_long_factor else scaling.short_factor
    return 1 / (np.array(factors, np.float32) * periods)


def _llama3_frequencies(plain: np.ndarray, llama3: RopeScaling) -> np.ndarray:
    """As YaRN, but the blend goes by how often a pair turns in the trained context."""
    low, high = llama3.low_freq_factor, llama3.high_freq_factor
    assert low and high and llama3.original_max_position_embeddings
    turns = llama3.original_max_position_embeddings / (2 * math.pi / plain)
    kept = np.clip((turns - low) / (high - low or 1e-9), 0, 1)
    return (1 - kept) * plain / np.float32(llama3.factor) + kept * plain


def _yarn_frequencies(periods: np.ndarray, theta: float, yarn: RopeScaling) -> np.ndarray:
    """Fast pairs keep their frequency, slow ones are stretched, and those between are blended."""
    pairs, trained = len(periods), yarn.original_max_position_embeddings
    assert trained is not None

    def pair_that_turns(times: float) -> float:
        period = trained / (2 * math.pi * times)
        return pairs * math.log(period, theta)

    first, last = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    return 1 / (np.float32(yarn.factor) * periods) * (1 - kept) + 1 / periods * kept
