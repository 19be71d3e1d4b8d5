"""Runs an op's body under `jit`, with its caches donated."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import jax
from jax import Array

from mla_jax.runtime import checks, donation
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.target import Target, find_target, resting_place
from mla_jax.runtime.transforms import without_gradients, without_vmap
from mla_jax.runtime.types import Tensor

Result = TypeVar("Result")


class Op(Generic[Result]):
    """`Op(body)(request, a=a, b=b)` calls `body(dispatcher, a=a, b=b)` under `jit`.

    The body checks its arguments while it is traced: once for each set of shapes, and before
    anything is donated.
    """

    def __init__(
        self,
        body: Callable[..., Result],
        *,
        donated: tuple[str, ...] = (),
        static: tuple[str, ...] = (),
    ) -> None:
        self._donated, self._static = donated, static

        @usual_settings()
        def traced(
            written: list[Array],
            kept: donation.Kept,
            operands: dict[str, object],
            options: tuple[tuple[str, Hashable], ...],
            request: Request,
            resting_on: Target | None,
        ) -> Result:
            kept, operands = jax.tree.map(in_device_memory, (kept, operands))
            arrays = kept.join(written) | operands
            dispatcher = Dispatcher(request, find_target(arrays, resting_on))
            arrays = without_gradients(arrays)
            if written:
                arrays = without_vmap(arrays)
            return body(dispatcher, **arrays, **dict(options))

        # Profiles and compiled programs show this name.
        traced.__name__ = traced.__qualname__ = body.__name__.lstrip("_")
        self._jitted = jax.jit(traced, donate_argnums=0, static_argnums=(3, 4, 5))

    def __call__(self, request: Request, /, **arguments: object) -> Result:
        checks.one_of("implementation", request.implementation, (None, "xla", "tpu", "gpu"))
        if request.interpret and request.implementation is None:
            raise ValueError(
                'interpret=True needs a kernel to interpret: pass implementation="tpu" or "gpu"'
            )
        options = tuple((name, arguments.pop(name)) for name in self._static)
        for name, argument in arguments.items():
            checks.traceable(name, argument)
        caches = {name: arguments.pop(name) for name in self._donated}
        for name, cache in caches.items():
            checks.alive(name, cache)
        given, kept = donation.split(caches)
        donation.check_can_donate(given, kept, arguments)
        written, resting_on = donation.without_aliases(given), resting_place((given, arguments))
        with jax.disable_jit(False):  # Without `jit` nothing is donated.
            result = self._jitted(written, kept, arguments, options, request, resting_on)
        donation.retire(given, result)
        return result


def in_device_memory(array: Tensor) -> Tensor:
    """JAX computes on no mix of memories."""
    is_on_host = jax.typeof(array).memory_space == jax.memory.Space.Host
    return jax.device_put(array, jax.memory.Space.Device) if is_on_host else array
