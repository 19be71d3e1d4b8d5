"""Runs an op in a `shard_map`, as its sharding rule says.

A *rule* is a function in the op's `sharding.py`. It takes the `MeshAxes` and then, by name, the
op's arguments that it needs. It checks them against one device's share, and returns a `Sharding`.
Of the arguments that it leaves alone, arrays go whole to every device, and the rest are static.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax import Array, P, lax
from jax.tree_util import PyTreeDef

from mla_jax.runtime import checks, donation
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.types import MeshAxis, Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class MeshAxes:
    """A mesh, the axes of it that split the heads, and those that split the batch."""

    mesh: jax.sharding.Mesh
    heads: MeshAxis = None
    data: MeshAxis = None

    def __post_init__(self) -> None:
        checks.instance("mesh", self.mesh, jax.sharding.Mesh, "jax.make_mesh")
        for role, axis in (("heads", self.heads), ("data", self.data)):
            for name in axis_names(axis):
                if name not in self.mesh.axis_names:
                    raise ValueError(
                        f"{role} is {name!r}, expected an axis of the mesh {dict(self.mesh.shape)}"
                    )
        if shared := {*axis_names(self.heads)} & {*axis_names(self.data)}:
            raise ValueError(
                f"heads and data both have the axis {shared.pop()!r}, expected one each"
            )


class Split(NamedTuple):
    """An argument, with the partition specs of its arrays."""

    name: str
    value: object
    specs: Any  # They stand in for its arrays, in the records of results too.


class Sharding(NamedTuple):
    """How one call is laid over the mesh."""

    arguments: Sequence[Split]
    result_specs: object
    donated: tuple[str, ...] = ()
    options: Mapping[str, Hashable] = {}  # static arguments that the rule has settled
    # It runs on each device's result, for a collective.
    combine: Callable[[Any, MeshAxes], object] | None = None


def check_parallel(parallel: object) -> None:
    if not isinstance(parallel, MeshAxes | None):
        raise TypeError(
            "parallel must be a Parallel from mla_jax.Parallel(mesh, ...), "
            f"got {checks.describe(parallel)}"
        )


def axis_names(axis: MeshAxis) -> tuple[str, ...]:
    if axis is None:
        return ()
    return axis if isinstance(axis, tuple) else (axis,)


def count_shards(axes: MeshAxes, axis: MeshAxis) -> int:
    return math.prod(axes.mesh.shape[name] for name in axis_names(axis))


def divide(axes: MeshAxes, axis: MeshAxis, count: int, found: str) -> int:
    """One device's share of `count`. `found` says what was counted, as in "x has 3 rows"."""
    if count % (shards := count_shards(axes, axis)):
        raise ValueError(f"{found}, expected a multiple of the {shards} devices along {axis!r}")
    return count // shards


def whole(name: str, value: Tensor | None) -> Split:
    return Split(name, value, P())


def by_token(axes: MeshAxes, name: str, array: Tensor | None) -> Split:
    """Splits the first axis along `data`."""
    if array is not None:
        checks.array(name, array)
        rows = array.shape[0] if array.ndim else 1
        divide(axes, axes.data, rows, f"{name} has {rows} rows")
    return Split(name, array, P(axes.data))


def by_token_and_head(axes: MeshAxes, name: str, array: Tensor | None) -> Split:
    """Splits `[tokens, heads, width]` along `data` and `heads`."""
    by_token(axes, name, array)
    if array is not None:
        checks.array(name, array, tokens=None, heads=None, width=None)
        divide(axes, axes.heads, array.shape[1], f"{name} has {array.shape[1]} heads")
    return Split(name, array, P(axes.data, axes.heads))


def sum_over_heads(terms: Array, axes: MeshAxes) -> Array:
    return lax.psum(terms, axis_names(axes.heads))


def place(axes: MeshAxes, value: Tree, specs: object) -> Tree:
    return jax.device_put(value, jax.tree.map(lambda s: jax.NamedSharding(axes.mesh, s), specs))


def mesh_method(
    op: Callable[Parameters, Result], rule: Callable[..., Sharding]
) -> Callable[Concatenate[MeshAxes, Parameters], Result]:
    """Makes an op a method of `Parallel`, with the op's own signature and docstring."""
    signature = inspect.signature(op)
    _, *needed = inspect.signature(rule).parameters

    def method(self: MeshAxes, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        sharding = rule(self, **{name: call.arguments[name] for name in needed})
        return _run_on_mesh(op, call.arguments, sharding, self)

    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [self_parameter, *signature.parameters.values()]
    vars(method)["__signature__"] = signature.replace(parameters=parameters)
    method.__name__, method.__qualname__ = op.__name__, f"Parallel.{op.__name__}"
    method.__doc__ = "\n\n".join(filter(None, map(inspect.getdoc, (op, rule))))
    return method


@usual_settings()
def _run_on_mesh(
    op: Callable[..., Result], arguments: Mapping[str, object], sharding: Sharding, axes: MeshAxes
) -> Result:
    """`arguments` has all of the op's, by name."""
    splits = {split.name: split for split in sharding.arguments}
    arrays: dict[str, object] = {}
    specs, options = {}, {}
    for name, argument in {**arguments, **sharding.options}.items():
        _, value, value_specs = splits.get(name, Split(name, argument, P()))
        if value is not None and (name in splits or isinstance(value, Array | np.ndarray)):
            checks.traceable(name, value)
            checks.alive(name, value)
            arrays[name], specs[name] = value, value_specs
        elif isinstance(value, Hashable):
            options[name] = value
        else:
            raise TypeError(f"{name} is {checks.describe(value)}, expected one value or an array")

    donated = [name for name in sharding.donated if name in arrays]
    given, kept = donation.split({name: arrays[name] for name in donated})
    donation.check_can_donate(given, kept, {n: a for n, a in arrays.items() if n not in donated})
    arrays = place(axes, arrays, specs)
    written, kept = donation.split({name: arrays.pop(name) for name in donated})
    flat_specs, specs_tree = jax.tree.flatten((specs, sharding.result_specs))
    program = _Program(
        op, axes, tuple(flat_specs), specs_tree, tuple(options.items()), sharding.combine
    )
    result = _run(donation.without_aliases(written), kept, arrays, program)
    donation.retire(given, result)
    return result


class _Program(NamedTuple):
    """All that is static in a call, in a form that `jit` can hash."""

    op: Callable[..., object]
    axes: MeshAxes
    flat_specs: tuple[P, ...]
    specs_tree: PyTreeDef
    options: tuple[tuple[str, Hashable], ...]
    combine: Callable[[object, MeshAxes], object] | None


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _run(
    written: list[Array], kept: donation.Kept, operands: dict[str, object], program: _Program
) -> object:
    in_specs, out_specs = jax.tree.unflatten(program.specs_tree, program.flat_specs)
    options = dict(program.options)

    def on_each_device(arrays: dict[str, object]) -> object:
        result = program.op(**arrays, **options)
        return result if program.combine is None else program.combine(result, program.axes)

    return jax.shard_map(
        on_each_device,
        mesh=program.axes.mesh,
        in_specs=(in_specs,),
        out_specs=out_specs,
        # The interpreters cannot track which values vary over the mesh.
        check_vma=not options["interpret"],
    )(kept.join(written) | operands)
