"""The mode arguments, which come as names or as numeric codes."""

import numbers
from typing import TypeVar

from mla_jax.models.config import Config, scales_q
from mla_jax.runtime import checks

T = TypeVar("T")

QUANT_MODES = (
    "per_tensor_quant_asymm",
    "per_token_quant_symm",
    "per_token_quant_asymm",
    "no_quant",
)
CACHE_MODES = ("kvcache", "krope_ctkv", "int8_nzcache", "nzcache")
_DEFAULT_CODE = 1  # of both kinds of mode


def mode_name(name: str, value: str | int | None, modes: tuple[str, ...]) -> str:
    """None is the default mode, as in the operators' own bindings."""
    if value is None:
        return modes[_DEFAULT_CODE]
    is_code = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_code and int(value) in range(len(modes)):
        return modes[int(value)]
    checks.one_of(name, value, modes)
    return str(value)


def require(name: str, value: T | None, mode: str) -> T:
    if value is None:
        raise ValueError(f"{name} is missing: {mode} needs it")
    return value


def check_has_ascends_steps(config: Config) -> None:
    """For weights that were loaded, and not prepared from Ascend's own arguments."""
    if config.output_gate or scales_q(config):
        raise ValueError(
            "weights have an output gate or scale q by position, expected neither, since Ascend's "
            "operator has no place for them: call mla_jax.mla_preprocess"
        )
