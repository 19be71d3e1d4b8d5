"""Steps that the matmul kernel and the fused kernels share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.operands import Activations, Projection, Quantizer
from pallas_kernels.tile_math import input_dtype, project
from pallas_kernels.tpu.launch import LANES

T = TypeVar("T")

# Rows normalised at a time: a whole prefill tile would spill, and take long to compile.
_STRIP = 32


def load(refs: T, index: Any = ...) -> T:
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: T, values: T, index: Any = ...) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[index] = value.reshape(ref.shape) if index is ... else value


def project_block(inputs: Activations, projection: Projection, weight: Any) -> Array:
    """`projection` has refs to a block's vectors, and `weight` is a ref to its matrix."""
    return project(inputs, load(dataclasses.replace(projection, weight=weight, quantizer=None)))


def for_each_strip(rows: int, action: Callable[[Any], None]) -> None:
    strip = math.gcd(rows, _STRIP)
    if rows <= _STRIP:
        return action(slice(None))
    pl.loop(0, rows // strip)(lambda i: action(pl.ds(pl.multiple_of(i * strip, strip), strip)))


def input_shapes(
    quantizer: Quantizer | None, shape: tuple[int, ...], dtype: DTypeLike
) -> Activations:
    """The shapes of what `quantize_input` gives."""
    per_token = quantizer is not None and quantizer.affine is None
    return Activations(
        jax.ShapeDtypeStruct(shape, input_dtype(quantizer, dtype)),  # type: ignore[arg-type]
        jax.ShapeDtypeStruct((*shape[:-1], 1), jnp.float32) if per_token else None,  # type: ignore[arg-type]
    )


def in_vmem(shapes: T) -> T:
    return jax.tree.map(lambda shape: pltpu.VMEM(shape.shape, shape.dtype), shapes)


def round_to(values: Array, dtype: DTypeLike) -> Array:
    return values.astype(dtype).astype(jnp.float32)


def roll(values: Array, shift: int, axis: int) -> Array:
    """The hardware rotates whole lane tiles; narrower values are cut and joined."""
    return (jnp.roll if values.shape[axis] % LANES else pltpu.roll)(values, shift, axis)
