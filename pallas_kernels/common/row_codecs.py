"""How the fields of a cached row are stored. Every backend encodes with these functions."""

from collections.abc import Sequence
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import F32, to_codes
from pallas_kernels.common.types import Leaf


@record
class Codec(Generic[Leaf]):
    """Stores one field as `dtype`, after dividing by `scale` if there is one."""

    dtype: np.dtype = static()
    scale: Leaf | None = None  # float32 [1, 1], or in Ascend's prolog one for each channel
    via_fp16: bool = static(default=False)  # Ascend rounds to float16 on the way to int8.


def encode(values: Array, codec: Codec) -> Array:
    if codec.scale is None:
        return values.astype(codec.dtype)
    return to_codes(values.astype(F32) / codec.scale, codec.dtype, via_fp16=codec.via_fp16)


def decode(stored: Array, codec: Codec) -> Array:
    """float32 values."""
    values = stored.astype(F32)
    return values if codec.scale is None else values * codec.scale


def decode_factor(codec: Codec) -> Array:
    """What `decode` multiplies by. Attention applies it to its sums, so that no key is rounded."""
    return jnp.ones((), F32) if codec.scale is None else codec.scale[0, 0].astype(F32)


def join_row(fields: Sequence[Array], align: int) -> Array:
    """Lays `[tokens, n]` fields side by side, each padded with zeros to a multiple of `align`."""
    pieces = []
    for field in fields:
        pieces.append(field)
        if padding := -field.shape[1] % align:
            # Over explicit mesh axes, only pieces that are sharded alike can be joined.
            sharding = jax.typeof(field).sharding
            like = sharding if any(sharding.spec) else None
            pieces.append(jnp.zeros((len(field), padding), field.dtype, out_sharding=like))
    return jnp.concatenate(pieces, 1)
