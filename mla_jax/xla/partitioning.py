"""Operands that are sharded outside a `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax


def specs_of(arrays: Any) -> Any:
    return jax.tree.map(lambda array: jax.typeof(array).sharding.spec, arrays)


def partitioned_by_xla(function: Callable[..., Any], result_specs: Any, *arguments: Any) -> Any:
    """JAX's explicit sharding has no rule for indexing a sharded axis, or summing over one."""
    for leaf in jax.tree.leaves(arguments):
        if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                automatic = jax.sharding.auto_axes(
                    function, axes=mesh.explicit_axes, out_sharding=result_specs
                )
                return automatic(*arguments)
    return function(*arguments)
