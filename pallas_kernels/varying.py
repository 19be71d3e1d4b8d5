"""Inside a `shard_map`, every value declares the mesh axes over which it differs."""

from typing import Any

import jax
from jax import lax


def varying_axes(*trees: Any) -> frozenset[Any]:
    leaves = jax.tree.leaves(trees)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def varying_over(axes: frozenset[Any], tree: Any) -> Any:
    """Declares that `tree` may differ over `axes` too."""

    def widen(leaf: Any) -> Any:
        missing = tuple(axes - varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(widen, tree)


def result_type(like: Any, axes: frozenset[Any]) -> jax.ShapeDtypeStruct:
    manual = jax.sharding.ManualAxisType(varying=axes)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, manual_axis_type=manual)
