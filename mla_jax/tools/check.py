"""Compares every op with the reference, on the device at hand."""

import functools
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

import mla_jax as mla
from mla_jax.tools.cases import Backend, Case
from mla_jax.tools.compare import relative_error, same_bytes
from mla_jax.tools.workers import Failure, run_all

REPEATS = 20
TIMEOUT = 120
# An interpreter may need minutes for what a device does at once.
INTERPRETER_TIMEOUT = 3600
_MOST_JOBS = 8


class Device(NamedTuple):
    platform: str
    kind: str
    implementation: str
    reason: str


def run(
    cases: Sequence[Case],
    interpreted: Sequence[str] = (),
    repeats: int = REPEATS,
    timeout: float | None = None,
) -> bool:
    """On XLA, on this device's kernels, and on the `interpreted` kernels."""
    start = time.perf_counter()
    (device,) = run_all([_find_device], jobs=1, timeout=TIMEOUT)
    if isinstance(device, Failure):
        print(f"FAIL JAX could not start: {device.reason}")
        return False
    print(
        f"JAX {jax.__version__} on {device.kind}. "
        f"By default, {device.implementation}: {device.reason}",
        flush=True,
    )
    native = [Backend(name, False) for name in dict.fromkeys(("xla", device.implementation))]
    interpreters = [Backend(name, True) for name in interpreted]
    runs = [
        (case, backend)
        for case in cases
        for backend in (native if case.is_large else native + interpreters)
        if backend.implementation not in case.has_no_kernel_on
    ]
    if interpreters and (large := sum(case.is_large for case in cases)):
        print(f"{large} cases are too large for an interpreter, and run without it.")

    # The CPU has no races to show, and the interpreters detect their own.
    on_cpu = device.platform == "cpu"
    tasks = [
        functools.partial(measure, case, backend, 0 if on_cpu or backend.interpret else repeats)
        for case, backend in runs
    ]
    # Compiling and the reference take the time, so several processes share a GPU.
    jobs = min(os.cpu_count() or 1, _MOST_JOBS) if device.platform == "gpu" else 1
    results = run_all(tasks, jobs, timeout or (INTERPRETER_TIMEOUT if interpreters else TIMEOUT))
    passed = sum(_report(*run, result) for run, result in zip(runs, results, strict=True))
    print(f"That took {time.perf_counter() - start:.0f} s.")
    print(f"{passed} passed, {len(runs) - passed} failed")
    return passed == len(runs)


def measure(case: Case, backend: Backend, repeats: int) -> float | Failure:
    """The worst error against the reference.

    With `repeats`, two inputs then take turns, and each must give its first result again, bit for
    bit. One input alone would hide a race, by leaving the right values in the scratch buffers.
    """
    trials = [case.make_trial(seed, backend) for seed in range(2 if repeats else 1)]
    firsts = [jax.device_get(trial.run()) for trial in trials]
    for repeat in range(repeats):
        turn = repeat % len(trials)
        if not same_bytes(trials[turn].run(), firsts[turn]):
            return Failure(f"repeat {repeat + 1} differs from the first run of the same input")
    if case.limit == 0:
        return float(not same_bytes(firsts, [trial.want for trial in trials]))
    return max(
        relative_error(got, want)
        for first, trial in zip(firsts, trials, strict=True)
        for got, want in zip(first, trial.want, strict=True)
    )


def _find_device() -> Device:
    rows, device = jnp.zeros((8, 1, 128), jnp.bfloat16), jax.devices()[0]
    choice = mla.explain(mla.reshape_and_cache, rows, None, rows[None], None, range(8))
    return Device(device.platform, device.device_kind, choice.implementation, choice.reason)


def _report(case: Case, backend: Backend, result: float | Failure) -> bool:
    if isinstance(result, Failure):
        passed, detail = False, result.reason
    else:
        passed, detail = result <= case.limit, f"error {result:.1e}, limit {case.limit:.0e}"
    name = backend.implementation + (", interpreted" if backend.interpret else "")
    print(f"{'ok  ' if passed else 'FAIL'} {case.name:62} {name:17} {detail}", flush=True)
    return passed
