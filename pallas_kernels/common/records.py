"""Records: frozen dataclasses that are pytrees. A leaf may also be a ref, a shape or a spec."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(default: object = dataclasses.MISSING) -> Any:
    """A field that belongs to a record's structure, not to its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree."""
    has_own_repr = cls.__repr__ is not object.__repr__
    as_dataclass = dataclasses.dataclass(frozen=True, eq=False, repr=not has_own_repr)
    return jax.tree_util.register_dataclass(as_dataclass(cls))


def summary(leaf: object) -> str:
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return repr(leaf)


def nbytes(*trees: object) -> int:
    """The size of the arrays and shapes among the leaves."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if hasattr(leaf, "dtype")]
    return sum(array.size * array.dtype.itemsize for array in arrays)


def megabytes(tree: object) -> str:
    return f"{nbytes(tree) / 1e6:,.1f} MB"
