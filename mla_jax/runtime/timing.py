"""Timers. Contenders take turns, so that the machine's drift falls on all alike."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

Name = TypeVar("Name")
Result = TypeVar("Result")

# Takes its time once, and returns the seconds.
Timed = Callable[[], float]

_SECONDS_EACH, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.4, 3, 40
# The wait at the end of a sample this long is a small part of it.
_SAMPLE_SECONDS = 0.01


class Spread(NamedTuple):
    """Seconds: the median, between the quartiles."""

    low: float
    median: float
    high: float


def interleaved(contenders: dict[Name, Timed]) -> dict[Name, Spread]:
    """After a warm-up. A slow contender sits out once it has had its time."""
    for timed in contenders.values():
        timed()
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    for _ in range(_MOST_ROUNDS):
        for name, timed in contenders.items():
            if len(times[name]) < _FEWEST_ROUNDS or spent[name] < _SECONDS_EACH:
                start = time.perf_counter()
                times[name].append(timed())
                spent[name] += time.perf_counter() - start
    return {name: Spread(*np.percentile(t, [25, 50, 75]).tolist()) for name, t in times.items()}


def wall_time(
    run: Callable[[], Result],
    wait: Callable[[Result], object] = jax.block_until_ready,
    calls: int = 1,
) -> float:
    """Of `calls` calls back to back, until `wait` returns for the last one's result."""
    start = time.perf_counter()
    for _ in range(calls):
        result = run()
    wait(result)
    return time.perf_counter() - start


def per_step(run: Callable[[], Result], wait: Callable[[Result], object], steps: int) -> Timed:
    """For a program of `steps` steps. Calls queue up on a device, which hides their dispatch."""
    wall_time(run, wait)
    calls = math.ceil(_SAMPLE_SECONDS / wall_time(run, wait))
    return lambda: wall_time(run, wait, calls) / (calls * steps)
