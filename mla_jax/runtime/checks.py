"""Argument checks. Each error names the argument, what came and what was expected."""

import functools
import math
import numbers
from collections.abc import Collection, Sequence
from typing import cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.runtime.types import MAX_INT32, Index, Indices, Scale, Tensor
from pallas_kernels.common.tile_math import is_scale


def array(
    name: str, value: object, dtypes: Sequence[np.dtype] | None = None, /, **dims: int | None
) -> None:
    """Checks an array's dtype, and its shape if `dims` are given. A size of None is free."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, got {describe(value)}")
    # chex's messages cannot open with the argument's name, so ours take their place.
    if dims:
        try:
            chex.assert_shape(value, tuple(dims.values()))
        except AssertionError:
            axes = ", ".join(dim if n is None else f"{dim}={n}" for dim, n in dims.items())
            raise ValueError(f"{name} has shape {tuple(value.shape)}, expected [{axes}]") from None
    if dtypes is not None:
        # chex compares with one dtype, so it is given the option that comes closest.
        closest = next((option for option in dtypes if option == value.dtype), dtypes[0])
        try:
            chex.assert_type(value, closest)
        except AssertionError:
            raise TypeError(f"{name} has dtype {value.dtype}, expected {either(dtypes)}") from None


def _integers(name: str, value: Tensor, expected: str) -> None:
    try:
        chex.assert_type(value, int)
    except AssertionError:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {expected}") from None


def describe(value: object) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return f"an array {value.dtype}{list(value.shape)}"
    return repr(value) if isinstance(value, str | numbers.Number | None) else type(value).__name__


def either(options: Collection[object]) -> str:
    *first, last = (repr(option) if isinstance(option, str) else str(option) for option in options)
    return f"{', '.join(first)} or {last}" if first else last


def one_of(name: str, value: object, options: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} is {describe(value)}, expected {either(options)}")


def instance(name: str, value: object, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__} from {source}, got {describe(value)}")


def dtype(name: str, value: DTypeLike, options: Sequence[np.dtype]) -> np.dtype:
    try:
        found = jnp.dtype(value)
    except TypeError:
        raise TypeError(f"{name} is {value}, expected {either(options)}") from None
    if found not in options:
        raise TypeError(f"{name} is {found}, expected {either(options)}")
    return found


def count(name: str, value: object, *, may_be_zero: bool = False) -> int:
    least, expected = (0, "an integer from 0") if may_be_zero else (1, "a positive integer")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {describe(value)}, expected {expected}")
    return int(value)


def boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {describe(value)}, expected a bool")


def positive(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {describe(value)}, expected a positive number")
    return float(value)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)


def is_on_device(value: object) -> bool:
    return isinstance(value, Array) and not isinstance(value, jax.core.Tracer)


def random_key(name: str, value: object) -> None:
    """Takes one key, typed or raw."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) and value.shape == ():
            return
        if value.dtype == np.uint32 and value.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
            return
    raise TypeError(f"{name} is {describe(value)}, expected one key from jax.random.key(seed)")


def host_numbers(name: str, value: object) -> np.ndarray:
    """Numbers, or nested lists of them, as an array. Integers past 64 bits stay objects."""
    try:
        found = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of unequal length, expected a full array") from None
    except TypeError:
        raise TypeError(f"{name} is {describe(value)}, expected numbers") from None
    if found.dtype.kind in "OSUc":
        for item in np.asarray(value, object).flat:
            if not isinstance(item, numbers.Real):
                raise TypeError(f"{name} holds {describe(item)}, expected real numbers")
    return found


def scale(
    name: str, value: Scale, sizes: Collection[int] = (1,), *, signed: bool = False
) -> Tensor:
    """The scale of a cache or of weights, as flat float32. It may be negative only if `signed`.

    This waits for a value on a device. One that cannot be read, as in a trace, is NaN if wrong.
    """
    if isinstance(value, Array) and is_on_device(value):
        _check_device_scale(name, value, sizes)
        if value.is_fully_addressable or value.is_fully_replicated:
            value = np.asarray(value).astype(np.float32)
    return step_scale(name, value, sizes, signed=signed)


def step_scale(
    name: str, value: Scale, sizes: Collection[int] = (1,), *, signed: bool = False
) -> Tensor:
    """The same for an op's argument. It waits for no device, so a wrong value there is NaN too."""
    if isinstance(value, Array):
        _check_device_scale(name, value, sizes)
        return nan_unless_scale(value, signed)
    if not isinstance(value, numbers.Real | np.ndarray | np.generic | list | tuple):
        raise TypeError(f"{name} must be a number or an array, got {describe(value)}")
    with np.errstate(over="ignore"):
        found = host_numbers(name, value).astype(np.float32)
    if not np.all(_is_scale(found, signed)):
        expected = "finite and not zero" if signed else "finite and positive"
        raise ValueError(f"{name} is {found}, expected {expected}")
    _check_size(name, found, sizes)
    return found.reshape(-1)


def kernel_scale(name: str, value: Scale) -> Tensor:
    """The same for one value, where a stage makes NaN of a wrong one that is on a device."""
    if not isinstance(value, Array):
        return step_scale(name, value)
    _check_device_scale(name, value, (1,))
    return value


@functools.partial(jax.jit, static_argnums=1)
def nan_unless_scale(value: Array, signed: bool = False) -> Array:
    """As flat float32. All that is scaled by NaN shows it, where 0 would give plausible numbers."""
    value = value.astype(np.float32).reshape(-1)
    return jnp.where(_is_scale(value, signed), value, np.float32(np.nan))


def _is_scale(value: Tensor, signed: bool) -> Tensor:
    return is_scale(value) | is_scale(-value) if signed else is_scale(value)


def _check_device_scale(name: str, value: Array, sizes: Collection[int]) -> None:
    alive(name, value)
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} has dtype {value.dtype}, expected real numbers")
    _check_size(name, value, sizes)


def _check_size(name: str, value: Tensor, sizes: Collection[int]) -> None:
    if value.size not in sizes:
        raise ValueError(f"{name} has {value.size} values, expected {either(sorted({*sizes}))}")


def host_integers(name: str, value: Indices | Index) -> Tensor:
    """Integers from the host as a NumPy array, of any width. Those on a device pass through."""
    if not isinstance(value, np.ndarray | np.generic | list | tuple | range | int):
        array(name, value)
        return cast(Array, value)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        try:
            return jnp.asarray(value)
        except (TypeError, ValueError):
            raise TypeError(f"{name} is ragged or not all numbers, expected integers") from None
    found = host_numbers(name, value)
    if found.size == 0:
        return found.astype(np.int32)
    is_huge = found.dtype == object and all(isinstance(n, numbers.Integral) for n in found.flat)
    if not is_huge:
        _integers(name, found, "integers")
    return found


def host_indices(name: str, value: Indices | Index, limit: int, what: str) -> Tensor:
    """Integers from the host as int32, into which JAX would wrap them silently.

    They must be less than `limit`, which `what` puts into words.
    """
    found = host_integers(name, value)
    if not isinstance(found, np.ndarray) or found.size == 0:
        return found
    if found.max() >= limit:
        raise ValueError(f"{name} holds {found.max()}, expected less than {limit}, {what}")
    if found.min() < -MAX_INT32 - 1:
        raise ValueError(f"{name} holds {found.min()}, which does not fit int32")
    return found.astype(np.int32)


def indices(name: str, value: Tensor, **dims: int | None) -> Array:
    """Traced integers as int32. Wider ones that do not fit become -1."""
    array(name, value, None, **dims)
    _integers(name, value, "int32")
    if value.dtype.itemsize == 8:
        value = jnp.where((value < 0) | (value > MAX_INT32), -1, value)
    return jnp.asarray(value, jnp.int32)


def traceable(name: str, value: object) -> None:
    """Refuses what `jit` would, which says nothing of the argument's name."""
    for leaf in jax.tree.leaves(value):
        is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
        if not (is_numeric or isinstance(leaf, Array | jax.ShapeDtypeStruct | int | float)):
            raise TypeError(f"{name} must be a JAX or NumPy array of numbers, got {describe(leaf)}")


def alive(name: str, value: object) -> None:
    for leaf in jax.tree.leaves(value):
        if is_on_device(leaf) and leaf.is_deleted():
            raise ValueError(
                f"{name} was already donated to an earlier call, or deleted. "
                "Pass the one that the call returned"
            )
