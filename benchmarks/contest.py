"""Times rows on a GPU, with each contender in a process of its own.

So they compile side by side, and one that fails to load, aborts or hangs costs only its own cells.
Nothing compiles while anything is timed. Within a row, the processes take turns.
"""

import collections
import functools
import gc
import importlib
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

import jax

from benchmarks.catalog import BENCHMARKS
from mla_jax.runtime import programs, timing
from mla_jax.tools.bench import libraries
from mla_jax.tools.bench.hardware import HARDWARE
from mla_jax.tools.bench.workloads import Setup, Workload
from mla_jax.tools.options import CACHE_DTYPES
from mla_jax.tools.workers import Failure, Worker

T = TypeVar("T")

_COMPILE_SECONDS, _RUN_SECONDS = 240, 30
_H200_BANDWIDTH = 4800e9  # It is otherwise an H100.


class Row(NamedTuple):
    op: str
    tokens: int
    quant: str = "fp8_block"
    cache: str = "bfloat16"
    context: int | None = None

    def workload(self) -> Workload:
        setup = Setup(
            jax.default_backend(), self.quant, CACHE_DTYPES[self.cache], True, self.context
        )
        return BENCHMARKS[self.op].make(setup, self.tokens)


class Contender(NamedTuple):
    name: str
    # It compiles. Its result loads the arrays and warms up.
    prepare: Callable[[Row, Workload], Callable[[], timing.Timed]]
    is_profiled: bool = False


class Heat(NamedTuple):
    """Rows that share their weights. Each contender has one process for them all."""

    rows: Sequence[Row]
    contenders: Sequence[Contender]


class Result(TypedDict):
    row: dict[str, object]
    roofline_seconds: float  # by the datasheet of an H200, or else of an H100
    seconds: dict[str, dict[str, float]]  # each contender's `timing.Spread`
    failures: dict[str, str]
    launches: dict[str, dict[str, float]]  # from `_profile`


def prepare_ours(row: Row, workload: Workload) -> Callable[[], timing.Timed]:
    return programs.JaxProgram(workload.ours, programs.count_layers(workload.floor_bytes)).timer


def prepare_plain(row: Row, workload: Workload) -> Callable[[], timing.Timed]:
    assert workload.plain is not None
    function = functools.partial(workload.plain.function, libraries.Jax(jax.default_backend()))
    call = workload.plain._replace(function=function)
    return programs.JaxProgram(call, programs.count_layers(workload.floor_bytes)).timer


def prepare_peer(module: str, row: Row, workload: Workload) -> Callable[[], timing.Timed]:
    if row.op == "v3-q-fp8":  # Its own baseline is ours in floats.
        workload = row._replace(op="v3").workload()
    peer = importlib.import_module(f"benchmarks.peers.{module}").Peer(row.quant)
    peer.verify(workload.plain)
    return functools.partial(
        peer.timer, workload.plain, programs.count_layers(workload.floor_bytes)
    )


def run(heats: Sequence[Heat]) -> Iterator[Result]:
    """Yields each row once it is timed. Its `launches` are filled in after the last."""
    lanes = [[_Lane(who, heat.rows) for who in heat.contenders] for heat in heats]
    every_lane = [lane for own in lanes for lane in own]
    try:
        with ThreadPoolExecutor(len(every_lane)) as pool:
            list(pool.map(_Lane.prepare, every_lane))
            for heat, own in zip(heats, lanes, strict=True):
                for row in heat.rows:
                    yield _time(row, own)
            list(pool.map(_Lane.profile, every_lane))
    finally:
        for lane in every_lane:
            lane.worker.stop()


class _Lane:
    """One contender's process, as its parent sees it."""

    def __init__(self, contender: Contender, rows: Sequence[Row]) -> None:
        self.contender, self.rows, self.worker = contender, rows, Worker()
        self.rooflines: dict[Row, float] = {}
        self.launches: dict[Row, dict[str, float]] = {row: {} for row in rows}
        self.failures: dict[Row, str] = {}

    def prepare(self) -> None:
        for row in self.rows:
            task = functools.partial(_prepare, self.contender, row)
            self.rooflines[row] = self.ask(row, task, _COMPILE_SECONDS) or 0.0

    def profile(self) -> None:
        for row in self.rows if self.contender.is_profiled else ():
            self.launches[row].update(self.ask(row, functools.partial(_profile, row)) or {})

    def sample(self, row: Row) -> float:
        return self.ask(row, _sample) or 0.0

    def ask(self, row: Row, task: Callable[[], T], timeout: float = _RUN_SECONDS) -> T | None:
        """None if the row has failed, now or before."""
        if row in self.failures:
            return None
        result = self.worker.run(functools.partial(_without_raising, task), timeout)
        if isinstance(result, Failure):  # The process is gone, with all that it had compiled.
            self.failures = dict.fromkeys(self.rows, result.reason) | self.failures
            return None
        if isinstance(result, _Raised):
            self.failures[row] = result.reason
            return None
        return result


def _time(row: Row, lanes: Sequence[_Lane]) -> Result:
    for lane in lanes:
        lane.ask(row, functools.partial(_load, row))
    loaded = [lane for lane in lanes if row not in lane.failures]
    spreads = timing.interleaved({lane: functools.partial(lane.sample, row) for lane in loaded})
    for lane in loaded:
        lane.ask(row, _unload)
    failed = [lane for lane in lanes if row in lane.failures]
    return {
        "row": row._asdict(),
        "roofline_seconds": max(lane.rooflines[row] for lane in lanes),
        "seconds": {
            lane.contender.name: spread._asdict()
            for lane, spread in spreads.items()
            if lane not in failed
        },
        "failures": {lane.contender.name: lane.failures[row] for lane in failed},
        "launches": {
            lane.contender.name: lane.launches[row] for lane in lanes if lane.contender.is_profiled
        },
    }


# All below runs in a contender's own process.
_prepared: dict[Row, Callable[[], timing.Timed]] = {}
_loaded: list[timing.Timed] = []


class _Raised(NamedTuple):
    reason: str


def _without_raising(task: Callable[[], T]) -> T | _Raised:
    """A worker that raises is replaced, which would lose its other rows."""
    try:
        return task()
    except Exception as error:
        return _Raised(f"{type(error).__name__}: {error}")


def _prepare(contender: Contender, row: Row) -> float:
    """Returns the roofline."""
    workload = row.workload()
    _prepared[row] = contender.prepare(row, workload)
    hardware = HARDWARE["h100"]
    if "H200" in jax.devices()[0].device_kind:
        hardware = hardware._replace(bandwidth=_H200_BANDWIDTH)
    return workload.roofline(hardware)


def _load(row: Row) -> None:
    _loaded[:] = [_prepared[row]()]


def _sample() -> float:
    return _loaded[0]()


def _unload() -> None:
    _loaded.clear()
    gc.collect()


def _profile(row: Row) -> dict[str, float]:
    """The median seconds of each kernel. A profiler turns CUDA graphs off, so gaps do not show."""
    timed, seconds = _prepared.pop(row)(), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            timed()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for plane in profile.planes:
        for line in plane.lines if plane.name.startswith("/device:") else ():
            for event in line.events if "Stream" in line.name else ():
                seconds[event.name].append(event.duration_ns / 1e9)
    return {name: statistics.median(own) for name, own in seconds.items()}
