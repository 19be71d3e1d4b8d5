"""Argument checks. Each error names the argument, what came and what was expected."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

BF16, F16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32)
INT8, FP8 = jnp.dtype(jnp.int8), jnp.dtype(jnp.float8_e4m3fn)
FLOATS = (BF16, F16, F32)
MAX_INT32 = 2**31 - 1


def array(
    name: str, value: Any, dtypes: Sequence[np.dtype] | None = None, /, **dims: int | None
) -> None:
    """Checks an array's dtype, and its shape if `dims` are given. A size of None is free."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, got {describe(value)}")
    if dims:
        axes = ", ".join(dim if size is None else f"{dim}={size}" for dim, size in dims.items())
        chex.assert_shape(
            value,
            tuple(dims.values()),
            custom_message=f"{name} has shape {tuple(value.shape)}, expected [{axes}]",
            include_default_message=False,
            exception_type=ValueError,
        )
    if dtypes is not None:
        chex.assert_equal(
            value.dtype in dtypes,
            True,
            custom_message=f"{name} has dtype {value.dtype}, expected {either(dtypes)}",
            include_default_message=False,
            exception_type=TypeError,
        )


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return f"an array {value.dtype}{list(value.shape)}"
    return repr(value) if isinstance(value, str | numbers.Number | None) else type(value).__name__


def either(options: Collection[Any]) -> str:
    *first, last = (repr(option) if isinstance(option, str) else str(option) for option in options)
    return f"{', '.join(first)} or {last}" if first else last


def one_of(name: str, value: Any, options: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} is {describe(value)}, expected {either(options)}")


def instance(name: str, value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__} from {source}, got {describe(value)}")


def dtype(name: str, value: Any, options: Sequence[np.dtype]) -> np.dtype:
    try:
        found = jnp.dtype(value)
    except TypeError:
        found = value
    if not isinstance(found, np.dtype) or found not in options:
        raise TypeError(f"{name} is {found}, expected {either(options)}")
    return found


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} is {describe(value)}, expected a positive integer")
    return int(value)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)


def scale(name: str, value: Any, sizes: Collection[int] = (1,)) -> Any:
    """A static scale as flat float32. Its value is checked unless it is on a device or traced."""
    if not isinstance(value, Array):
        if not isinstance(value, numbers.Real | np.ndarray | np.generic | list | tuple):
            raise TypeError(f"{name} must be a number or an array, got {describe(value)}")
        value = np.asarray(value, np.float32)
        if not np.all(np.isfinite(value) & (value != 0)):
            raise ValueError(f"{name} is {value}, expected finite and not zero")
    if value.size not in sizes:
        raise ValueError(f"{name} has {value.size} values, expected {either(sorted({*sizes}))}")
    return value.astype(np.float32).reshape(-1)


def host_indices(name: str, value: Any, limit: int, what: str) -> Any:
    """Host integers as int32, which JAX would otherwise wrap silently. Others pass through."""
    if not isinstance(value, np.ndarray | np.generic | list | tuple | range | int):
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    found = np.asarray(value)
    if found.size == 0:
        return found.astype(np.int32)
    if found.dtype.kind not in "iuO":
        raise TypeError(f"{name} has dtype {found.dtype}, expected integers")
    if found.max() >= limit:
        raise ValueError(f"{name} holds {found.max()}, expected less than {limit}, {what}")
    if found.min() < -MAX_INT32 - 1:
        raise ValueError(f"{name} holds {found.min()}, which does not fit int32")
    return found.astype(np.int32)


def indices(name: str, value: Any, **dims: int | None) -> Array:
    """Traced integers as int32. Wider ones that do not fit become -1."""
    array(name, value, None, **dims)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {value.dtype}, expected int32")
    if value.dtype.itemsize == 8:
        value = jnp.where((value < 0) | (value > MAX_INT32), -1, value)
    return value.astype(jnp.int32)


def alive(name: str, value: Any) -> None:
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, Array) and not is_traced(leaf) and leaf.is_deleted():
            raise ValueError(
                f"{name} was already donated to an earlier call, or deleted. "
                "Pass the one that the call returned"
            )
