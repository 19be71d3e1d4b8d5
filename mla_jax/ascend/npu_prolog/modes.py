"""The operator's modes, and which of them go together."""

import enum
import numbers
from typing import TypeVar

import numpy as np

from mla_jax.ascend.modes import require
from mla_jax.models.mla import MlaWeights
from mla_jax.runtime import checks
from mla_jax.runtime.types import BF16, FP8, INT8

Mode = TypeVar("Mode", bound=enum.IntEnum)

_HIFLOAT8 = 5


class WeightMode(enum.IntEnum):
    """`weight_quant_mode`."""

    FLOATS = 0
    INT8_UP = 1  # Only the up projection is quantised.
    INT8 = 2
    MXFP8 = 3
    FP8 = 4

    @property
    def up_dtype(self) -> np.dtype:
        """Also that of any codes in the caches and the results."""
        return (BF16, INT8, INT8, FP8, FP8)[self]

    @property
    def down_dtype(self) -> np.dtype:
        """Also that of x."""
        return BF16 if self is WeightMode.INT8_UP else self.up_dtype


class RowMode(enum.IntEnum):
    """`kv_cache_quant_mode`."""

    FLOATS = 0
    ONE_SCALE = 1
    BY_CHANNEL = 2
    BY_TILE = 3


def read_mode(name: str, value: object, kind: type[Mode]) -> Mode:
    is_code = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_code and kind is WeightMode and value == _HIFLOAT8:
        raise ValueError(f"{name} is {value}, which is HiFloat8: JAX has no such dtype")
    for mode in kind:
        if is_code and value == mode:
            return mode
    raise ValueError(f"{name} is {checks.describe(value)}, expected {_codes(*kind)}")


def weight_mode_of(weights: MlaWeights) -> WeightMode:
    down, up = weights.down.kv_down, weights.up.q_nope_up
    if down.quantizer is None:
        return WeightMode.FLOATS if up.quantizer is None else WeightMode.INT8_UP
    if down.has_microscales:
        return WeightMode.MXFP8
    return WeightMode.INT8 if down.quantizer.dtype == INT8 else WeightMode.FP8


def check_pair(weights: WeightMode, rows: RowMode) -> None:
    legal = [RowMode.FLOATS]
    if weights is not WeightMode.FLOATS:
        static = RowMode.BY_CHANNEL if weights is WeightMode.INT8_UP else RowMode.ONE_SCALE
        legal += [static, RowMode.BY_TILE]
    if rows not in legal:
        raise ValueError(
            f"kv_cache_quant_mode is {rows}, expected {_codes(*legal)} with "
            f"weight_quant_mode={weights}"
        )


def check_follows(name: str, value: object, expected: int, rows: RowMode) -> None:
    """For an argument that `kv_cache_quant_mode` leaves no choice in."""
    if not isinstance(value, numbers.Integral) or value != expected:
        raise ValueError(
            f"{name} is {checks.describe(value)}, expected {expected} with "
            f"kv_cache_quant_mode={rows}"
        )


def check_given(name: str, value: object, is_used: bool, mode: str) -> None:
    """What the mode uses is required, and the rest is refused, as it is on the device."""
    if is_used:
        require(name, value, mode)
    elif value is not None:
        raise ValueError(f"{name} was given, but {mode} does not use it: drop it")


def _codes(*modes: enum.IntEnum) -> str:
    return checks.either([mode.value for mode in modes])
