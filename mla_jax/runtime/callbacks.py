"""Lets NumPy update an array in place, in programs for a CPU that are not being exported."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVarTuple

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.target import lowering_target
from pallas_kernels.common.varying import varying_axes, varying_over

Arguments = TypeVarTuple("Arguments")
_OnLeaves = Callable[[*tuple[Array, ...]], Array]

# Only lowering knows what a program is for, so the choice is a primitive of its own.
_update_p = Primitive("mla_jax_update")
_update_p.def_abstract_eval(lambda array, *others, **updates: array)
_update_p.def_impl(lambda *leaves, with_callback, portable: with_callback(*leaves))


def update_in_place(
    with_callback: Callable[[*Arguments], Array],
    portable: Callable[[*Arguments], Array],
    *arguments: *Arguments,
) -> Array:
    """Calls either function, whose result replaces the first array among `arguments`.

    A callback cannot be serialised or split over devices, and NumPy reaches only a CPU's memory.
    Programs that would need any of that get `portable`.
    """
    leaves, tree = jax.tree.flatten(varying_over(varying_axes(arguments), arguments))

    def on_leaves(update: Callable[[*Arguments], Array], *leaves: Array) -> Array:
        return update(*jax.tree.unflatten(tree, leaves))

    return _update_p.bind(
        *leaves,
        with_callback=functools.partial(on_leaves, with_callback),
        portable=functools.partial(on_leaves, portable),
    )


@usual_settings()
def _lower(
    context: mlir.LoweringRuleContext,
    *leaves: mlir.ir.Value[mlir.ir.Type],
    with_callback: _OnLeaves,
    portable: _OnLeaves,
) -> Sequence[mlir.ir.Value[mlir.ir.Type]]:
    target = lowering_target(context)
    is_export = context.module_context.lowering_parameters.for_export
    on_one_cpu = target.platform == "cpu" and not target.is_partitioned
    update = with_callback if on_one_cpu and not is_export else portable
    return mlir.lower_fun(update, multiple_results=False)(context, *leaves)


mlir.register_lowering(_update_p, _lower, cacheable=False)
