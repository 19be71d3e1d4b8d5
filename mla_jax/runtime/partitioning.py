"""Operands that are sharded outside a `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import jax

from mla_jax.runtime import checks

Arguments = TypeVarTuple("Arguments")
Operands = TypeVar("Operands")
Result = TypeVar("Result")


def specs_of(arrays: object) -> Any:
    """The same tree, with a `PartitionSpec` in the place of each array."""
    return jax.tree.map(lambda array: jax.typeof(array).sharding.spec, arrays)


def partitioned_by_xla(
    function: Callable[[*Arguments], Result], result_specs: object, *arguments: *Arguments
) -> Result:
    """Calls `function`, and leaves it to XLA to spread the work over any explicit mesh axes.

    JAX's explicit sharding has no rule for indexing a sharded axis, or summing over one.
    """
    for leaf in jax.tree.leaves(arguments):
        if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
            return _with_auto_axes(mesh, function, result_specs, *arguments)
    return function(*arguments)


def _with_auto_axes(
    mesh: jax.sharding.AbstractMesh,
    function: Callable[[*Arguments], Result],
    result_specs: object,
    *arguments: *Arguments,
) -> Result:
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=result_specs
        )
        return automatic(*arguments)


def with_all_axes_manual(kernel: Callable[[Operands], Result], operands: Operands) -> Result:
    """Mosaic refuses a mesh whose axes are only in part manual, even if the rest have size 1.

    Over those, a `shard_map` moves nothing.
    """
    mesh = jax.sharding.get_abstract_mesh()
    rest = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    if not (mesh.manual_axes and rest):
        return kernel(operands)
    return jax.shard_map(kernel, in_specs=jax.P(), out_specs=jax.P(), axis_names=rest)(operands)


def is_split_by_name(operands: object) -> bool:
    """Whether the type of an array in a trace is sharded over an explicit axis."""
    return any(sharding_of(leaf) is not None for leaf in jax.tree.leaves(operands))


def sharding_of(array: object) -> jax.NamedSharding | None:
    """How an array is split over a mesh, if it is. A trace sees only the explicit axes."""
    if not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding if checks.is_traced(array) else array.sharding
    if isinstance(sharding, jax.NamedSharding) and any(sharding.spec):
        return sharding
    return None


def sharded_program(
    function: Callable[[Operands], Result],
    arguments: Operands,
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh,
    specs_for: Callable[[Result], Result],
) -> Callable[[Operands], Result]:
    """`function` for such sharded arrays, as one program whose results have `specs_for` them."""
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        specs = specs_for(jax.eval_shape(function, shapes))
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)

    def run(arguments: Operands) -> Result:
        if not mesh.explicit_axes:
            return function(arguments)
        return _with_auto_axes(mesh.abstract_mesh, function, specs, arguments)

    return jax.jit(run, out_shardings=shardings)
