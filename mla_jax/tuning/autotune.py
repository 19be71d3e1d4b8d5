"""`autotune`."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import ParamSpec

import jax

from mla_jax.runtime import checks, winners
from mla_jax.runtime.explain import explain
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.trials import Trial, active_trial
from mla_jax.tuning.calls import GivenCall
from mla_jax.tuning.contests import hold_contests
from mla_jax.tuning.result import Tuning
from pallas_kernels.common.device import Device

P = ParamSpec("P")


@usual_settings()
def autotune(op: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> Tuning:
    """Times each stage's candidate tilings, and XLA, on `op(*args, **kwargs)`.

    Candidates whose values differ from XLA's are dropped. From then on, this process runs the
    winners wherever a stage has the same device kind, shapes, dtypes and options.

    Args:
      op: one of the ops, or a method of `Parallel`.
      *args: the op's, as are `**kwargs`. Arrays must hold real values, such as the lengths that
        you expect. None is donated or changed.

    Returns:
      A report that prints as a table. Its `save(path)` writes a file for `load_tuning`.

    Raises:
      TypeError: as `explain` does, or the call or an argument is traced or only a shape.
      ValueError: as `explain` does, or the call's device is not here, or JAX has several processes.
    """
    # XLA fuses no stage into another, so with no tilings a trial meets them all.
    trial = Trial({})
    with active_trial(trial):
        stages = explain(op, *args, **kwargs).stages
    arguments = inspect.signature(op).bind(*args, **kwargs).arguments
    _check_concrete(arguments)
    sites, untuned = list(trial.sites.values()), tuple(s for s in stages if not s.is_tuned)
    if not sites:
        return Tuning((), untuned)
    _check_can_time(sites[0].device)

    is_named = arguments.get("implementation") is not None
    # A trace cannot see where its arrays lie, and plans for the default device.
    with jax.default_device(_resting_device(arguments)):
        contests = hold_contests(GivenCall(op, arguments), sites, is_named=is_named)
    tuning = Tuning(tuple(contests), untuned)
    for contest in contests:
        if contest.winner is not None and contest.winner.tiling is None:
            warnings.warn(
                f"every tiling of {contest.key.stage} was dropped, the default because "
                f"{next(iter(contest.dropped.values()))}. With implementation=None it now runs on "
                "XLA, and a call that names the kernel raises",
                stacklevel=2,
            )
    winners.remember(tuning.entries())
    return tuning


def _check_concrete(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        for leaf in jax.tree.leaves(value):
            if checks.is_traced(leaf):
                found = "tracer" if isinstance(leaf, jax.core.Tracer) else "ShapeDtypeStruct"
                raise TypeError(
                    f"{name} holds a {found}, expected arrays with values: autotune runs the op, "
                    "so call it outside jit, on real arrays"
                )
        checks.alive(name, value)
    if checks.is_traced(jax.device_put(0)):
        raise TypeError("autotune was called in a trace, where nothing runs: call it outside jit")


def _check_can_time(device: Device) -> None:
    if jax.process_count() > 1:
        raise ValueError(
            f"JAX has {jax.process_count()} processes, expected one: each would find winners of "
            "its own. Tune in one process, and call load_tuning in all"
        )
    present = sorted({local.device_kind for local in jax.local_devices()})
    if not device.interpret and device.kind not in present:
        raise ValueError(
            f"the call is for {device.kind}, expected {checks.either(present)}: only a device "
            "that is here can be timed"
        )


def _resting_device(arguments: Mapping[str, object]) -> jax.Device:
    arrays = [
        leaf for leaf in jax.tree.leaves(list(arguments.values())) if isinstance(leaf, jax.Array)
    ]
    return next(iter((arrays[0] if arrays else jax.device_put(0)).devices()))
