"""Types for what JAX leaves untyped."""

from typing import Any, Protocol, TypeAlias, cast

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.compat import pl

# Tuples, lists and records, nested in any way.
PyTree: TypeAlias = Any
# A request for memory on the chip, such as `pltpu.VMEM(...)`. The kernel gets a `Ref` in its place.
Allocation: TypeAlias = Any
# A range along one axis of a ref.
Span: TypeAlias = slice | pl.Slice


class Ref(Protocol):
    """Memory that a kernel reads and writes. A record of arrays holds these inside a kernel."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def at(self) -> Any:
        """`ref.at[index]` is a ref to a part of it."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: object, /) -> Array: ...

    def __setitem__(self, index: object, value: object, /) -> None: ...


class Dma(Protocol):
    """A TPU's copy between HBM and a memory on the chip."""

    def start(self) -> None: ...

    def wait(self) -> None: ...


def placeholder(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Stands for an array that a kernel will make, in a record of its results or its scratch."""
    return cast(Array, jax.ShapeDtypeStruct(shape, dtype))
