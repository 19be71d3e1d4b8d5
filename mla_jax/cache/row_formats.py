"""Row formats: what is stored for a token. A layout says where that lies, and is apart from it.

A row has a latent and a rope key. It has the first alone in V4, in a model without RoPE, and among
an indexer's keys.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.runtime import checks
from mla_jax.runtime.types import BF16, F16, F32, FP8, INT8
from pallas_kernels.common.row_codecs import Codec


class Field(NamedTuple):
    dtype: np.dtype
    is_scaled: bool = False  # whether it stores `value / scale`, with the cache's scale


class OwnScales(enum.Enum):
    """How a row carries scales of its own."""

    BY_TILE = enum.auto()  # inside it, as a `ScaledRow` or, in V4, a `ScaledVector`
    BY_TOKEN = enum.auto()  # one for its only field, in a second array `[pages, page_size]`


@dataclasses.dataclass(frozen=True)
class RowFormat:
    latent: Field
    rope: Field
    own_scales: OwnScales | None = None

    @property
    def fields(self) -> tuple[Field, Field]:
        return self.latent, self.rope

    @property
    def is_scaled(self) -> bool:
        return any(field.is_scaled for field in self.fields)

    @property
    def has_one_dtype(self) -> bool:
        """Only then can its fields share an array."""
        return self.latent.dtype == self.rope.dtype

    def codecs(self, num_fields: int, scale: Array | None) -> tuple[Codec, ...]:
        """How the backends encode and decode each field. `scale` has one value."""
        if self.own_scales is not None:  # `rows.py` quantises these.
            return (Codec(F32),) * num_fields
        scale = None if scale is None else scale.reshape(1, 1)
        fields = self.fields[:num_fields]
        return tuple(Codec(field.dtype, scale if field.is_scaled else None) for field in fields)


# A cache's format is the first here that has the dtypes of its arrays.
ROW_FORMATS = {
    "bfloat16": RowFormat(Field(BF16), Field(BF16)),
    "float16": RowFormat(Field(F16), Field(F16)),
    "float32": RowFormat(Field(F32), Field(F32)),
    "float8_e4m3fn": RowFormat(Field(FP8, is_scaled=True), Field(FP8, is_scaled=True)),
    "int8": RowFormat(Field(INT8, is_scaled=True), Field(BF16)),
    "int8_float16_rope": RowFormat(Field(INT8, is_scaled=True), Field(F16)),
    "fp8_ds_mla": RowFormat(Field(FP8), Field(BF16), OwnScales.BY_TILE),
}
FP8_KEYS = RowFormat(Field(FP8), Field(FP8), OwnScales.BY_TOKEN)
# The layouts that hold such a row, and the dtype of the array in each.
SCALED_ROW_UNITS: dict[str, np.dtype] = {"rows": np.dtype(np.uint8), "packed": np.dtype(np.int16)}


def next_dtypes(earlier: Sequence[np.dtype] = ()) -> list[np.dtype]:
    """What a field may be stored as, after fields of the `earlier` dtypes."""
    return list(dict.fromkeys(f.fields[len(earlier)].dtype for f in _starting_with(earlier)))


def stored_format(dtypes: Sequence[np.dtype]) -> RowFormat:
    """The format of a cache whose arrays have these dtypes."""
    if dtypes[0] in SCALED_ROW_UNITS.values():
        return ROW_FORMATS["fp8_ds_mla"]
    return FP8_KEYS if list(dtypes) == [FP8, F32] else _starting_with(dtypes)[0]


def requested_format(name: str, dtype: DTypeLike) -> RowFormat:
    """The format that an argument asks for, by its name or by its latent's dtype."""
    if isinstance(dtype, str) and dtype in ROW_FORMATS:
        return ROW_FORMATS[dtype]
    return stored_format([checks.dtype(name, dtype, next_dtypes())])


def check_scale_given(name: str, scale: object, row_format: RowFormat) -> None:
    dtype = row_format.latent.dtype
    if row_format.is_scaled and scale is None:
        raise ValueError(f"{name} is missing: {dtype} stores value / {name}, so pass {name}=")
    if row_format.own_scales is not None and scale is not None:
        raise ValueError(f"{name} was given, but these rows carry their own scales: drop it")
    if not row_format.is_scaled and scale is not None:
        raise ValueError(f"{name} was given, but {dtype} is stored unscaled: drop it")


def _starting_with(dtypes: Sequence[np.dtype]) -> list[RowFormat]:
    return [
        row_format
        for row_format in ROW_FORMATS.values()
        if row_format.own_scales is None
        and all(
            field.dtype == dtype for field, dtype in zip(row_format.fields, dtypes, strict=False)
        )
    ]
