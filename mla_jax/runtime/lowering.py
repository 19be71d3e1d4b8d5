"""Takes a kernel back if the program turns out to be for other devices than its trace assumed.

Arguments with no mesh do not tell a trace where they lie, nor what `in_shardings` a `jit` has. A
lowering rule sees both. XLA's form is traced only then, and only if it is needed.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import chex
import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.target import Target, lowering_target

Operands = TypeVar("Operands")
Result = TypeVar("Result")

_launch_p = Primitive("mla_jax_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *leaves, results, **ways: results)
# This is reached only if a caller evaluates a jaxpr, one equation at a time.
_launch_p.def_impl(lambda *leaves, **ways: jax.jit(lambda *a: _launch_p.bind(*a, **ways))(*leaves))


def kernel_where_it_lowers(
    kernel: Callable[[Operands], Result],
    on_xla: Callable[[Operands, Target, Result], Result],
    operands: Operands,
    assumed: Target,
) -> Result:
    """`kernel(operands)`, or else `on_xla`, which also gets the shapes of the result."""
    leaves, tree = jax.tree.flatten(operands)
    jaxpr, shapes = jax.make_jaxpr(kernel, return_shape=True)(operands)

    def stand_in(target: Target, *leaves: Array) -> list[Array]:
        result = on_xla(jax.tree.unflatten(tree, leaves), target, shapes)
        chex.assert_trees_all_equal_shapes_and_dtypes(result, shapes)
        return jax.tree.leaves(result)

    # A function hides the kernel from JAX's passes over jaxprs, which each need a rule to enter it.
    results = _launch_p.bind(
        *leaves,
        kernel=jaxpr_as_fun(jaxpr),
        stand_in=stand_in,
        assumed=assumed,
        results=tuple(jaxpr.out_avals),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@usual_settings()
def _lower(
    context: mlir.LoweringRuleContext,
    *leaves: mlir.ir.Value[mlir.ir.Type],
    kernel: Callable[[*tuple[Array, ...]], list[Array]],
    stand_in: Callable[[Target, *tuple[Array, ...]], list[Array]],
    assumed: Target,
    results: object,
) -> Sequence[mlir.ir.Value[mlir.ir.Type]]:
    target = lowering_target(context)
    if target.platform == assumed.platform and not target.is_partitioned:
        return mlir.lower_fun(kernel)(context, *leaves)
    return mlir.lower_fun(lambda *arrays: stand_in(target, *arrays))(context, *leaves)


mlir.register_lowering(_launch_p, _lower, cacheable=False)
