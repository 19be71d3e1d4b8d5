"""How RoPE is stretched past the trained context."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, get_args

from mla_jax.runtime import checks

RopeType = Literal["yarn", "longrope", "linear", "llama3"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """How RoPE is stretched: `"yarn"`, `"longrope"`, `"linear"` or `"llama3"`."""

    rope_type: RopeType
    factor: float
    original_max_position_embeddings: int | None = None  # Only "linear" does without it.
    attention_factor: float | None = None  # if set, what cos and sin are multiplied by
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    # Under "llama3", pairs that turn fewer times than the first of these in the trained context
    # are stretched, and those that turn more often than the second are not.
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    # Mistral 4 multiplies q by 1 + beta * ln(1 + position // original_max_position_embeddings).
    llama_4_scaling_beta: float | None = None

    def __post_init__(self) -> None:
        checks.one_of("rope_type", self.rope_type, get_args(RopeType))
        name, trained = "original_max_position_embeddings", self.original_max_position_embeddings
        if self.rope_type != "linear" or trained is not None or self.llama_4_scaling_beta:
            object.__setattr__(self, name, checks.count(name, trained))
        for name in ("factor", "beta_fast", "beta_slow"):
            object.__setattr__(self, name, checks.positive(name, getattr(self, name)))
        for name in ("attention_factor", "mscale", "mscale_all_dim", "llama_4_scaling_beta"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, 0.0 if value == 0 else checks.positive(name, value))
        checks.boolean("truncate", self.truncate)
        for name in ("short_factor", "long_factor"):
            factors = (checks.positive(f"one of {name}", value) for value in getattr(self, name))
            object.__setattr__(self, name, tuple(factors))
        if self.rope_type in ("linear", "llama3") and self.attention_factor not in (None, 1):
            raise ValueError(
                f"attention_factor is {self.attention_factor}, expected None with {self.rope_type}"
            )
        if self.rope_type == "llama3":
            self._settle_llama3()

    def _settle_llama3(self) -> None:
        low = checks.positive("low_freq_factor", self.low_freq_factor)
        high = checks.positive("high_freq_factor", self.high_freq_factor)
        if high < low:
            raise ValueError(f"high_freq_factor is {high}, expected at least low_freq_factor={low}")
        object.__setattr__(self, "low_freq_factor", low)
        object.__setattr__(self, "high_freq_factor", high)

    def _magnitude(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(self.factor) if self.factor > 1 else 1.0

    @property
    def table_multiplier(self) -> float:
        """What cos and sin are multiplied by."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type in ("linear", "llama3"):
            return 1.0
        if self.rope_type == "longrope":
            assert self.original_max_position_embeddings is not None
            stretch = math.log(max(self.factor, 1))
            return math.sqrt(1 + stretch / math.log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self._magnitude(1)

    @property
    def softmax_multiplier(self) -> float:
        """What the softmax scale is multiplied by."""
        return self._magnitude(self.mscale_all_dim or 0) ** 2


SCALING_FIELDS = {field.name for field in dataclasses.fields(RopeScaling)}
# A stored config may lack these.
_OPTIONAL_FIELDS = {"low_freq_factor", "high_freq_factor", "llama_4_scaling_beta"}


def is_from_asdict(fields: Mapping[str, object]) -> bool:
    """config.json's object is not: it has other keys and defaults."""
    return fields.keys() | _OPTIONAL_FIELDS == SCALING_FIELDS
