"""Chooses an op's implementation, and runs it under `jit` with its caches donated."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from mla_jax import checks
from mla_jax.backends import Backend, Gpu, Tpu, Xla
from mla_jax.target import Target, device_of, find_target
from mla_jax.transforms import without_gradients, without_vmap
from pallas_kernels.compat import OLDEST_FOR_GPU
from pallas_kernels.operands import Unsupported
from pallas_kernels.tpu.launch import VMEM_BYTES, Chip

R = TypeVar("R")

_HOPPER = re.compile(r"\b(G?H200|H100|H800|H20)")


@dataclasses.dataclass(frozen=True)
class Choice:
    """What `explain` returns."""

    implementation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.implementation}: {self.reason}"


class _Request(NamedTuple):
    implementation: str | None
    interpret: bool
    resting_on: Target | None


class _Question(NamedTuple):
    """Passed as `implementation` by `explain`, so that an op answers with its `Choice`."""

    implementation: str | None


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Choice:
    """Which implementation `op(*args, **kwargs)` would run, and why. Nothing runs or is donated."""
    defaults = getattr(op, "__kwdefaults__", None) or {}
    if not getattr(op, "__module__", "").startswith("mla_jax.") or "implementation" not in defaults:
        name = getattr(op, "__name__", None) or checks.describe(op)
        raise TypeError(f"op is {name}, expected an op such as mla_jax.mla_preprocess")
    return op(*args, **kwargs | {"implementation": _Question(kwargs.get("implementation"))})


class Op(Generic[R]):
    """Wraps `body(backend, **arguments)`.

    The body checks its arguments while it is traced: once for each set of shapes, and before
    anything is donated.
    """

    def __init__(
        self, body: Callable[..., R], *, donated: tuple[str, ...] = (), static: tuple[str, ...] = ()
    ) -> None:
        self._body, self._donated, self._static = body, donated, static

        def run(caches: Any, operands: Any, options: Any, request: _Request) -> R:
            return self._trace(caches | operands, options, request)[0]

        run.__name__ = run.__qualname__ = body.__name__.lstrip("_")
        self._jitted = jax.jit(run, donate_argnums=0, static_argnums=(2, 3))

    def __call__(self, implementation: Any, interpret: bool, /, **operands: Any) -> R:
        is_question = isinstance(implementation, _Question)
        implementation = implementation.implementation if is_question else implementation
        checks.one_of("implementation", implementation, (None, "xla", "tpu", "gpu"))
        if interpret and implementation is None:
            raise ValueError(
                'interpret=True needs a kernel to interpret: pass implementation="tpu" or "gpu"'
            )
        options = tuple((name, operands.pop(name)) for name in self._static)
        caches = {name: operands.pop(name) for name in self._donated}
        for name, cache in caches.items():
            checks.alive(name, cache)
        request = _Request(implementation, bool(interpret), device_of((caches, operands)))
        if not is_question:
            return self._jitted(caches, operands, options, request)
        choices = []
        jax.eval_shape(
            lambda all_: choices.append(self._trace(all_, options, request)[1]), caches | operands
        )
        return choices[0]  # type: ignore[return-value]

    def _trace(self, operands: dict[str, Any], options: Any, request: _Request) -> tuple[R, Choice]:
        def run(backend: Backend) -> R:
            can_map = isinstance(backend, Xla) and all(operands[n] is None for n in self._donated)
            guarded = without_gradients(operands)
            return self._body(
                backend, **(guarded if can_map else without_vmap(guarded)), **dict(options)
            )

        target = find_target(operands, request.resting_on)
        if request.implementation == "xla":
            return run(Xla(target)), Choice("xla", "it was asked for")
        name = request.implementation or ("gpu" if target.platform == "gpu" else "tpu")
        kernels = None
        try:
            kernels = _kernels(name, target, request.interpret)
            where = "in the interpreter" if request.interpret else f"on {target.device_kind}"
            return run(kernels), Choice(name, f"the kernel takes these arguments, {where}")
        except Unsupported as reason:
            if request.implementation is not None:
                raise ValueError(
                    f'implementation="{name}" cannot run: {reason}. '
                    "With None, this call runs on XLA"
                ) from None
            choice = Choice("xla", str(reason))
        return run(Xla(target, kernels.chip if isinstance(kernels, Tpu) else None)), choice


def _kernels(name: str, target: Target, interpret: bool) -> Tpu | Gpu:
    kind = target.device_kind
    if target.is_partitioned:
        raise Unsupported("the operands are sharded outside a shard_map, and kernels cannot be")
    if name == "gpu" and jax.__version_info__ < OLDEST_FOR_GPU:
        needed = ".".join(map(str, OLDEST_FOR_GPU))
        raise Unsupported(f"the GPU kernels need JAX {needed} or newer, not {jax.__version__}")
    if interpret:
        return Gpu(interpret=True) if name == "gpu" else Tpu(Chip(interpret=True))
    if target.platform != name:
        raise Unsupported(
            f"the target is {kind}, where {name.upper()} kernels run only with interpret=True"
        )
    if name == "gpu":
        if not _HOPPER.search(kind):
            raise Unsupported(f"the GPU kernels are for Hopper (H100, H200), not {kind}")
        return Gpu(interpret=False)
    if kind not in VMEM_BYTES:
        raise Unsupported(f"the kernels are for TPU v5e, v5p, v6e and v7x, not {kind}")
    return Tpu(Chip(kind))
