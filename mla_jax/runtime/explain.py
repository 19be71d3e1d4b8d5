"""`explain`: what a call would run, stage by stage."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import ParamSpec

import jax

from mla_jax.runtime import checks
from mla_jax.runtime.types import SomeTiling

P = ParamSpec("P")


@dataclasses.dataclass(frozen=True)
class StageChoice:
    name: str
    implementation: str
    reason: str
    tiling: SomeTiling | None = None  # None on XLA
    is_fallback: bool = False  # whether it is on XLA because no kernel could take it
    is_tuned: bool = False  # whether `autotune` chose it
    unproved: tuple[str, ...] = ()  # the names in `UNPROVED` that keep it on XLA
    candidates: tuple[SomeTiling, ...] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        note = ", tuned" if self.is_tuned and self.tiling is not None else ""
        return f"{self.name:20}{self.implementation:5}{self.tiling or self.reason}{note}"


@dataclasses.dataclass(frozen=True)
class Choice:
    """What `explain` returns.

    `implementation` is `"xla"` if any stage falls back to it, and `reason` is then the first such
    stage's. `stages` has the `name`, `implementation`, `tiling`, `reason` and `is_tuned` of
    each, in order.
    """

    implementation: str
    reason: str
    stages: tuple[StageChoice, ...]

    def __str__(self) -> str:
        stages = "".join(f"\n  {stage}" for stage in self.stages)
        return f"{self.implementation}: {self.reason}{stages}"


class Listener:
    """Collects the stages of a call as it is traced."""

    def __init__(self) -> None:
        self.stages: list[StageChoice] = []


# Its value is part of every jit's cache key, so no cached trace hides a stage from a new listener.
active_listener = jax.make_user_context(default_value=None)


def explain(op: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> Choice:
    """What `op(*args, **kwargs)` would run, and why. Nothing runs or is donated.

    Args:
      op: one of the ops, or a method of `Parallel`.
      *args: the op's, as are `**kwargs`. Arrays may be `jax.ShapeDtypeStruct`s.

    Returns:
      A `Choice`, with the backend, tiling and reason of each stage.

    Raises:
      TypeError: `op` is no op, or it refuses an argument's type.
      ValueError: the op refuses a shape or value, or a named `implementation` cannot run.
    """
    is_ours = inspect.isroutine(op) and str(getattr(op, "__module__", "")).startswith("mla_jax.")
    if not is_ours or "implementation" not in inspect.signature(op).parameters:
        name = getattr(op, "__name__", None) or checks.describe(op)
        raise TypeError(f"op is {name}, expected an op such as mla_jax.mla_preprocess")

    # Only shapes become tracers. The op still checks host values, and sees where arrays lie.
    leaves, tree = jax.tree.flatten((args, kwargs))
    shapes = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def call(traced: dict[int, jax.Array]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        op(*args, **kwargs)

    listener = Listener()
    with active_listener(listener):
        jax.eval_shape(call, shapes)

    if not listener.stages:
        return Choice("xla", "it has no stage that a kernel could take", ())
    fallbacks = [stage for stage in listener.stages if stage.is_fallback]
    kernels = [stage for stage in listener.stages if stage.tiling is not None]
    telling = (fallbacks or kernels or listener.stages)[0]
    return Choice(telling.implementation, telling.reason, tuple(listener.stages))
