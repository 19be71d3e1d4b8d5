"""Timers. Contenders take turns, so that the machine's drift falls on all alike."""

import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

# Takes its time once, and returns the seconds.
Timed = Callable[[], float]

_SECONDS_EACH, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.6, 3, 40


class Spread(NamedTuple):
    """Seconds: the median, between the quartiles."""

    low: float
    median: float
    high: float


def interleaved(contenders: dict[str, Timed]) -> dict[str, Spread]:
    """After a warm-up. A slow contender sits out once it has had its time."""
    for timed in contenders.values():
        timed()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_MOST_ROUNDS):
        for name, timed in contenders.items():
            if len(times[name]) < _FEWEST_ROUNDS or sum(times[name]) < _SECONDS_EACH:
                times[name].append(timed())
    return {name: Spread(*np.percentile(t, [25, 50, 75]).tolist()) for name, t in times.items()}


def wall_time(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def jax_time(run: Callable[[], Any]) -> float:
    """On an accelerator, how long it was busy: dispatch would drown a decode step."""
    if jax.default_backend() == "cpu":
        return wall_time(run)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(run())
        trace = next(Path(folder).rglob("*.xplane.pb"))
        return busy_seconds(jax.profiler.ProfileData.from_file(str(trace)).planes)


def busy_seconds(planes: Iterable[Any]) -> float:
    """The union of a profile's device events, which nest and overlap."""
    spans = sorted(
        (event.start_ns, event.start_ns + event.duration_ns)
        for plane in planes
        if plane.name.startswith("/device:")
        for line in plane.lines
        for event in line.events
    )
    if not spans:
        raise RuntimeError("the profiler saw nothing run on the device, so it cannot be timed")
    total, reached = 0.0, spans[0][0]
    for start, end in spans:
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total / 1e9


def cuda_time(run: Callable[[], Any]) -> float:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
