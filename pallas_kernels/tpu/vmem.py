"""Work on tiles in VMEM."""

import dataclasses
import math
from collections.abc import Callable
from typing import overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.operands import Activations, Norm, Projection, Quantizer, Rope
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.tile_math import input_dtype, project
from pallas_kernels.common.types import Ref, Span, placeholder
from pallas_kernels.tpu.limits import LANES

# This many rows are normalised at a time. A whole prefill tile would spill, and compile slowly.
STRIP_ROWS = 32


@overload
def load(refs: None, index: object = ...) -> None: ...
@overload
def load(refs: Ref, index: object = ...) -> Array: ...
@overload
def load(refs: Activations[Ref], index: object = ...) -> Activations: ...
@overload
def load(refs: SoftmaxState[Ref], index: object = ...) -> SoftmaxState: ...
@overload
def load(refs: Codec[Ref]) -> Codec: ...
@overload
def load(refs: Norm[Ref]) -> Norm: ...
@overload
def load(refs: Projection[Ref]) -> Projection: ...
@overload
def load(refs: Quantizer[Ref]) -> Quantizer: ...
@overload
def load(refs: Rope[Ref]) -> Rope: ...
def load(refs: object, index: object = ...) -> object:
    """Reads every ref of a record."""
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: object, values: object, index: object = ...) -> None:
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[index] = value.reshape(ref.shape) if index is ... else value


def project_block(inputs: Activations, projection: Projection[Ref], weight: Ref) -> Array:
    """`projection` has refs to a block's vectors, and `weight` is a ref to its matrix."""
    return project(inputs, load(dataclasses.replace(projection, weight=weight, quantizer=None)))


def aligned_span(index: Array, size: int) -> Span:
    """Span number `index`, of spans of `size`. The compiler must know that it starts on a tile."""
    return pl.ds(pl.multiple_of(index * size, size), size)


def wait_for_all(target: Ref, semaphore: Ref) -> None:
    """Waits for DMAs that together have `target`'s size. A semaphore counts what has arrived."""
    pltpu.make_async_copy(target, target, semaphore).wait()


def for_each_strip(rows: int, action: Callable[[Span], None]) -> None:
    if rows <= STRIP_ROWS:
        action(slice(None))
        return
    strip = math.gcd(rows, STRIP_ROWS)
    pl.loop(0, rows // strip)(lambda i: action(aligned_span(i, strip)))


def input_shapes(
    quantizer: Quantizer | None, shape: tuple[int, ...], dtype: DTypeLike
) -> Activations:
    """The shapes of what `quantize_input` gives."""
    values = placeholder(shape, input_dtype(quantizer, dtype))
    if quantizer is None or quantizer.affine is not None:
        return Activations(values)
    return Activations(values, placeholder((*shape[:-1], 1), jnp.float32))


def input_scratch(
    quantizer: Quantizer | None, shape: tuple[int, ...], dtype: DTypeLike
) -> Activations[Ref]:
    shapes = input_shapes(quantizer, shape, dtype)
    return jax.tree.map(lambda array: pltpu.VMEM(array.shape, array.dtype), shapes)


def round_to(values: Array, dtype: DTypeLike) -> Array:
    return values.astype(dtype).astype(jnp.float32)


def roll(values: Array, shift: int, axis: int) -> Array:
    """The hardware rotates whole lane tiles. Narrower values are cut and joined."""
    if values.shape[axis] % LANES:
        return jnp.roll(values, shift, axis)
    return pltpu.roll(values, shift, axis)
