"""The mode arguments, which come as names or as numeric codes."""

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


def mode_name(name: str, value: str | int, modes: tuple[str, ...]) -> str:
    if type(value) is int and 0 <= value < len(modes):
        return modes[value]
    checks.one_of(name, value, modes)
    return str(value)


def require(name: str, value: T | None, mode: str) -> T:
    if value is None:
        raise ValueError(f"{name} is missing: {mode} needs it")
    return value
