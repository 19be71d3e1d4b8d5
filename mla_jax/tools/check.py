"""Compares every op with the reference, on the device at hand."""

import argparse
import contextlib
import functools
import importlib.metadata
import os
import platform
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

import mla_jax as mla
from mla_jax.runtime.explain import Listener, active_listener
from mla_jax.tools.cases import Backend, Case
from mla_jax.tools.catalog import all_checks
from mla_jax.tools.compare import same_bytes, worst_errors
from mla_jax.tools.options import positive
from mla_jax.tools.workers import Failure, run_all
from mla_jax.tuning.limits import EXACT, Limits

REPEATS = 20
TIMEOUT = 120
# An interpreter may need minutes for what a device does at once.
INTERPRETER_TIMEOUT = 3600
_MOST_JOBS = 16
# A compiler's message may end with a whole module. A case's line has less of it than the summary.
_LINE_REASON, _SUMMARY_REASON = 100, 1500
_PACKAGES = "jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin", "numpy"
_XLA, _DEFAULT = Backend("xla", False), Backend(None, False)


class Device(NamedTuple):
    platform: str
    kind: str
    chips: int
    runtime: str  # the version of the platform, which names a TPU's compiler
    implementation: str
    reason: str
    holds_back: bool  # whether some of its kernels run only by name

    @property
    def kernels(self) -> str:
        """Their name, where it holds some back."""
        return "tpu" if self.implementation == "tpu" else "gpu"


class Measured(NamedTuple):
    errors: Limits
    unproved: frozenset[str]  # what the automatic choice held back, if it can all run by name


class Verdict(NamedTuple):
    case: Case
    backend: Backend
    result: Measured | Failure

    @property
    def passed(self) -> bool:
        return isinstance(self.result, Measured) and self.case.limits.allows(self.result.errors)

    def detail(self, longest: int) -> str:
        if isinstance(self.result, Failure):
            reason = " ".join(self.result.reason.split())
            return reason if len(reason) <= longest else f"{reason[:longest]} ..."
        errors, limits = self.result.errors, self.case.limits
        if limits == EXACT:
            return "the same bytes" if self.passed else "other bytes"
        return (
            f"error {errors.overall:.1e}, limit {limits.overall:.0e}; "
            f"worst token {errors.worst:.1e}, limit {limits.worst:.0e}"
        )


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_main)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="TEXT", help="the cases whose names have any TEXT")
    repeats = "on an accelerator, further runs of a case that must match (default: %(default)s)"
    add("--repeats", type=positive, default=REPEATS, metavar="N", help=repeats)
    timeout = f"for one case (default: {TIMEOUT}; interpreting, {INTERPRETER_TIMEOUT})"
    add("--timeout", type=positive, metavar="SECONDS", help=timeout)
    add("--no-xla", action="store_true", help="check only the kernels")
    add(
        "--interpret",
        action="append",
        nargs="?",
        const="tpu",
        default=[],
        choices=("tpu", "gpu"),
        help="also check these kernels in their interpreter, which takes minutes (default: tpu)",
    )


def _main(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    cases = all_checks()
    for text in options.only:
        if not any(text in case.name for case in cases):
            names = "".join(f"\n  {case.name}" for case in cases)
            parser.error(f"--only got {text!r}, expected a part of one of these names:{names}")
    if options.only:
        cases = [case for case in cases if any(text in case.name for text in options.only)]
    return run(cases, options.interpret, options.repeats, options.timeout, not options.no_xla)


def run(
    cases: Sequence[Case],
    interpreted: Sequence[str] = (),
    repeats: int = REPEATS,
    timeout: float | None = None,
    with_xla: bool = True,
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
    own = _DEFAULT if device.holds_back else Backend(device.implementation, False)
    native = [backend for backend in dict.fromkeys((_XLA, own)) if with_xla or backend != _XLA]
    interpreters = [Backend(name, True) for name in interpreted]
    if not native and not interpreters:
        print("FAIL Without XLA there is nothing to check here: add --interpret")
        return False
    runs = [
        (case, backend)
        for case in cases
        for backend in (native if case.is_large else native + interpreters)
    ]
    if interpreters and (large := sum(case.is_large for case in cases)):
        print(f"{large} cases are too large for an interpreter, and run without it.")

    timeout = timeout or (INTERPRETER_TIMEOUT if interpreters else TIMEOUT)
    verdicts = list(_run_and_report(runs, device, repeats, timeout))
    named = Backend(device.kernels, False)
    if by_name := [(verdict.case, named) for verdict in verdicts if _may_hold_back(verdict)]:
        print("Now by name, with the kernels that are held back as unproved:")
        verdicts += _run_and_report(by_name, device, repeats, timeout)
    _print_summary(device, verdicts, time.perf_counter() - start)
    return all(verdict.passed for verdict in verdicts)


def measure(case: Case, backend: Backend, repeats: int) -> Measured | Failure:
    """The worst errors against the reference.

    With `repeats`, two inputs then take turns, and each must give its first result again, bit for
    bit. One input alone would hide a race, by leaving the right values in the scratch buffers.
    """
    listener = Listener() if backend == _DEFAULT else None
    with active_listener(listener):
        trials = [case.make_trial(seed, backend) for seed in range(2 if repeats else 1)]
        firsts = [jax.device_get(trial.run()) for trial in trials]
        for repeat in range(repeats):
            turn = repeat % len(trials)
            if not same_bytes(trials[turn].run(), firsts[turn]):
                return Failure(f"repeat {repeat + 1} differs from the first run of the same input")
    stages = [] if listener is None else listener.stages
    unproved = frozenset(name for stage in stages for name in stage.unproved)
    if "Blackwell" in unproved and any(s.is_fallback and not s.unproved for s in stages):
        unproved = frozenset()  # Attention has no kernel there, so a layer is refused by name.
    wanted = [trial.want for trial in trials]
    if case.limits == EXACT:
        return Measured(EXACT if same_bytes(firsts, wanted) else Limits(1, 1), unproved)
    pairs = zip(jax.tree.leaves(firsts), jax.tree.leaves(wanted), strict=True)
    return Measured(worst_errors(pairs), unproved)


def _find_device() -> Device:
    rows, device = jnp.zeros((8, 1, 128), jnp.bfloat16), jax.devices()[0]
    choice = mla.explain(mla.reshape_and_cache, rows, None, rows[None], None, range(8))
    return Device(
        platform=device.platform,
        kind=device.device_kind,
        chips=jax.device_count(),
        runtime=" ".join(device.client.platform_version.split()),
        implementation=choice.implementation,
        reason=choice.reason,
        holds_back=choice.implementation == "tpu" or any(s.unproved for s in choice.stages),
    )


def _run_and_report(
    runs: Sequence[tuple[Case, Backend]], device: Device, repeats: int, timeout: float
) -> Iterator[Verdict]:
    runs = [(case, own) for case, own in runs if own.implementation not in case.has_no_kernel_on]
    # The CPU has no races to show, and the interpreters detect their own.
    on_cpu = device.platform == "cpu"
    tasks = [
        functools.partial(measure, case, backend, 0 if on_cpu or backend.interpret else repeats)
        for case, backend in runs
    ]
    # Compiling and the reference take the time, so several processes share a GPU.
    jobs = min(os.cpu_count() or 1, _MOST_JOBS) if device.platform == "gpu" else 1
    for (case, backend), result in zip(runs, run_all(tasks, jobs, timeout), strict=True):
        verdict = Verdict(case, backend, result)
        word, detail = "ok" if verdict.passed else "FAIL", verdict.detail(_LINE_REASON)
        print(f"{word:4} {case.name:62} {backend.name:17} {detail}", flush=True)
        yield verdict


def _may_hold_back(verdict: Verdict) -> bool:
    """A run that ended in a failure could not tell."""
    result = verdict.result
    return verdict.backend == _DEFAULT and (isinstance(result, Failure) or bool(result.unproved))


def _print_summary(device: Device, verdicts: Sequence[Verdict], seconds: float) -> None:
    versions = {"mla_jax": mla.__version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    passed_by_default = {v.case.name for v in verdicts if v.backend == _DEFAULT and v.passed}
    failures = [verdict for verdict in verdicts if not verdict.passed]
    print(f"\nSummary, for a bug report. That took {seconds:.0f} s.")
    print(f"Device: {device.chips} x {device.kind} ({device.runtime}), on {platform.platform()}")
    print("Versions:", ", ".join(f"{name} {version}" for name, version in versions.items()))
    for verdict in failures:
        is_named = verdict.backend == Backend(device.kernels, False)
        is_unproved = is_named and verdict.case.name in passed_by_default
        note = " (an unproved kernel: the default passed)" if is_unproved else ""
        print(f"Failed: {verdict.case.name}, on {verdict.backend.name}{note}")
        print(textwrap.indent(textwrap.fill(verdict.detail(_SUMMARY_REASON), 96), "    "))
    print(f"{len(verdicts) - len(failures)} passed, {len(failures)} failed")
