"""Inside a `shard_map`, every value declares the mesh axes over which it differs."""

from collections.abc import Hashable
from typing import TypeVar

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

T = TypeVar("T")
MeshAxes = frozenset[Hashable]

# It changes only a value's type, and compiles to nothing. `lax.pcast` has no cast this way.
_forget_varying = Primitive("forget_varying")
_forget_varying.def_abstract_eval(
    lambda aval: aval.update(manual_axis_type=jax.sharding.ManualAxisType())
)
mlir.register_lowering(_forget_varying, lambda _, value: [value])


def varying_axes(*trees: object) -> MeshAxes:
    leaves = jax.tree.leaves(trees)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def varying_over(axes: MeshAxes, tree: T) -> T:
    """Declares that `tree` may differ over `axes` too."""

    def widen(leaf: Array) -> Array:
        missing = tuple(axes - varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(widen, tree)


def without_varying(tree: T) -> T:
    """Hides that `tree` differs between devices. Pass its results through `varying_over`."""
    return jax.tree.map(
        lambda leaf: _forget_varying.bind(leaf) if varying_axes(leaf) else leaf, tree
    )


def result_type(like: Array, axes: MeshAxes) -> jax.ShapeDtypeStruct:
    manual = jax.sharding.ManualAxisType(varying=axes)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, manual_axis_type=manual)
