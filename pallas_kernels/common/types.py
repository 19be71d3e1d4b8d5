"""Types for what JAX leaves untyped."""

from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.common.compat import pl

# A range along one axis of a ref.
Span: TypeAlias = slice | pl.Slice

if TYPE_CHECKING:
    import typing_extensions

    from pallas_kernels.common.compat import plgpu

    class Ref(jax.Ref, jax.ref.AbstractRef):  # type: ignore[misc]
        """`jax.Ref`, with types for its members. Mosaic GPU's signatures ask for the second base.

        A request for memory, such as `pltpu.VMEM(...)`, stands for the ref that it becomes.
        """

        shape: tuple[int, ...]
        dtype: np.dtype
        at: "_Parts"  # type: ignore[assignment]
        transforms: tuple[plgpu.Transform, ...]

        def __getitem__(self, index: object) -> Array: ...
        def __setitem__(self, index: object, value: Array | float) -> None: ...
        def transpose(self, axes: tuple[int, ...]) -> "Ref": ...  # type: ignore[override]

    class _Parts(Protocol):
        def __getitem__(self, index: object) -> Ref: ...

    # What a record holds. `Norm` has arrays, and `Norm[Ref]` is the same inside a kernel.
    Leaf = typing_extensions.TypeVar("Leaf", bound=Array | Ref, default=Array, covariant=True)
else:
    Ref, Leaf = jax.Ref, TypeVar("Leaf")


class Dma(Protocol):
    """A TPU's copy between HBM and a memory on the chip."""

    def start(self) -> None: ...

    def wait(self) -> None: ...


def as_ref(leaf: object) -> Ref:
    """For a request for memory, or a leaf that is a ref only inside a kernel."""
    return cast(Ref, leaf)


def placeholder(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Stands for an array that a kernel will make, in a record of its results or its scratch."""
    return cast(Array, jax.ShapeDtypeStruct(shape, dtype))
