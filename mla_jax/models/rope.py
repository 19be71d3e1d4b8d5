"""RoPE tables."""

import functools
import math
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.models.config import Config, RopeScaling, check_config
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
      `(cos, sin)`, each float32 `[T, rope]` in `config.rope_order`.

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
    scaling, rope = config.rope_scaling, config.qk_rope_head_dim

    def spread(frequencies: np.ndarray) -> np.ndarray:
        both = (
            np.repeat(frequencies, 2) if config.rope_order == "pairs" else np.tile(frequencies, 2)
        )
        return both[None].astype(np.float32)

    # These steps are float32, as in the models' own code: far out, a frequency's last bit shows.
    exponents = np.arange(0, rope, 2, dtype=np.float32) / np.float32(rope)
    periods = (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if scaling is None:
        frequencies = spread(1 / periods)
    elif scaling.rope_type == "yarn":
        frequencies = spread(_yarn_frequencies(periods, config.rope_theta, scaling))
    else:
        factors = scaling.long_factor if config.use_long_factor else scaling.short_factor
        frequencies = spread(1 / (np.array(factors, np.float32) * periods))
    angles = positions.astype(jnp.float32) * frequencies
    if (limit := config.position_limit) is not None:
        angles = jnp.where(positions < limit, angles, jnp.nan)
    multiplier = 1.0 if scaling is None else scaling.table_multiplier
    return jnp.cos(angles) * multiplier, jnp.sin(angles) * multiplier


def _yarn_frequencies(periods: np.ndarray, theta: float, yarn: RopeScaling) -> np.ndarray:
    """Fast pairs keep their frequency, slow ones are stretched, and those between are blended."""
    pairs = len(periods)

    def pair_that_turns(times: float) -> float:
        period = yarn.original_max_position_embeddings / (2 * math.pi * times)
        return pairs * math.log(period, theta)

    first, last = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    return 1 / (np.float32(yarn.factor) * periods) * (1 - kept) + 1 / periods * kept
