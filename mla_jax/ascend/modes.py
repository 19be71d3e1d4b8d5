"""The mode arguments, which come as names or as numeric codes."""

import numbers
from typing import TypeVar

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
