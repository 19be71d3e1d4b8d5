"""Times each op beside plain JAX, PyTorch and this device's own floor."""

import functools
import importlib.util
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

import jax
import jax.numpy as jnp

from mla_jax.runtime import programs, timing
from mla_jax.runtime.types import BF16, FP8, INT8
from mla_jax.tools.bench import libraries
from mla_jax.tools.bench.hardware import Hardware
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload
from mla_jax.tools.cases import CacheDtype
from pallas_kernels.common.tile_math import dot

CONTENDERS = ("ours", "xla", "plain", "torch")
# Loads a call's arrays for that many layers, and warms up.
_TorchTimer = Callable[[Call, int], timing.Timed]


class Row(TypedDict):
    """As `--json` saves it."""

    op: str
    quant: str | None
    cache: str | None
    tokens: int
    floor_seconds: float
    seconds: dict[str, dict[str, float]]  # each contender's `timing.Spread`


def run(
    benchmarks: Sequence[Benchmark],
    tokens: Sequence[int] | None,
    quants: Sequence[str],
    cache_dtypes: Sequence[CacheDtype],
    *,
    context: int | None,
    with_torch: bool,
    with_xla: bool,
) -> Iterator[Row]:
    """Prints each row as it yields it."""
    start, platform = time.perf_counter(), jax.default_backend()
    hardware, torch_timer = _measure_device(), _find_torch(platform) if with_torch else None
    rates = ", ".join(f"{kind} {rate / 1e9:,.0f} Gop/s" for kind, rate in hardware.peak.items())
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}: {hardware.bandwidth / 1e9:.0f} GB/s, {rates}")
    print("Timed, in microseconds a layer: the median ± half the interquartile range")
    absent = {"xla": not with_xla, "torch": torch_timer is None}
    columns = [who for who in CONTENDERS if not absent.get(who)]
    titles = "".join(f"{who:>21}" for who in columns)
    print(f"{'op':17}{'weights':16}{'cache':14}{'tokens':>6}{titles}{'floor':>12}", flush=True)

    for benchmark in benchmarks:
        if left_out := [quant for quant in quants if quant not in benchmark.quants]:
            print(f"{benchmark.name} takes {list(benchmark.quants)}, so it leaves out {left_out}.")

    for quant, cache_dtype in itertools.product(quants, cache_dtypes):
        # An op is not timed again for a choice that it does not have.
        chosen = [
            benchmark
            for benchmark in benchmarks
            if quant in benchmark.quants
            and (quant == quants[0] or benchmark.has_weights)
            and (cache_dtype == cache_dtypes[0] or benchmark.has_cache)
        ]
        made = _make_all(chosen, tokens, Setup(platform, quant, cache_dtype, context=context))
        print(f"Compiling for {len(made)} rows.", file=sys.stderr, flush=True)
        # All compile side by side, and none while another is timed.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            entries = [_enter(workload, with_xla, torch_timer, pool) for workload in made.values()]
        for ((benchmark, count), workload), entry in zip(made.items(), entries, strict=True):
            row: Row = {
                "op": benchmark.name,
                "quant": quant if benchmark.has_weights else None,
                "cache": str(cache_dtype) if benchmark.has_cache else None,
                "tokens": count,
                "floor_seconds": workload.roofline(hardware),
                "seconds": {who: spread._asdict() for who, spread in _time(entry).items()},
            }
            print(_format(row, columns), flush=True)
            yield row
    print(f"That took {time.perf_counter() - start:.0f} s.")


def _make_all(
    benchmarks: Sequence[Benchmark], tokens: Sequence[int] | None, setup: Setup
) -> dict[tuple[Benchmark, int], Workload]:
    """Making the inputs compiles many small programs, so each op has a thread."""

    def make(benchmark: Benchmark) -> dict[tuple[Benchmark, int], Workload]:
        counts = _token_counts(benchmark, tokens, setup.platform)
        return {(benchmark, count): benchmark.make(setup, count) for count in counts}

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {key: made for of_op in pool.map(make, benchmarks) for key, made in of_op.items()}


def _token_counts(
    benchmark: Benchmark, tokens: Sequence[int] | None, platform: str
) -> Sequence[int]:
    on_cpu = platform == "cpu"
    if benchmark.counts == "sequences":
        # Each sequence brings a whole context, so the sizes of a prefill would not fit.
        most = 8 if on_cpu else 128
        if too_many := [count for count in tokens or () if count > most]:
            limit = f"{benchmark.name} decodes at most {most} sequences here"
            print(f"{limit}, so it leaves out {too_many}.")
        return [count for count in tokens or (1, 8 if on_cpu else 64) if count <= most]
    if benchmark.counts == "prompt":
        return tokens or ((512,) if on_cpu else (4096,))
    return tokens or ((1, 8, 32, 512) if on_cpu else (1, 32, 512, 4096))


def _enter(
    workload: Workload, with_xla: bool, torch_timer: _TorchTimer | None, pool: ThreadPoolExecutor
) -> dict[str, Callable[[], timing.Timed]]:
    """Starts the compilations. Each contender's function then loads its arrays and warms up."""
    ours, base, layers = workload.ours, workload.plain, programs.count_layers(workload.floor_bytes)

    def compiled(call: Call, *first: libraries.Jax, **options: str) -> Callable[[], timing.Timed]:
        call = call._replace(function=functools.partial(call.function, *first, **options))
        program = pool.submit(programs.JaxProgram, call, layers)
        return lambda: program.result().timer()

    entry = {"ours": compiled(ours)}
    if base is not None:
        entry["plain"] = compiled(base, libraries.Jax(jax.default_backend()))
    if with_xla:
        entry["xla"] = compiled(ours, implementation="xla")
    if torch_timer is not None and base is not None and workload.is_portable:
        entry["torch"] = functools.partial(torch_timer, base, layers)
    return entry


def _time(entry: dict[str, Callable[[], timing.Timed]]) -> dict[str, timing.Spread]:
    timers = {}
    for who, make_timer in entry.items():
        try:
            timers[who] = make_timer()
        except (RuntimeError, NotImplementedError) as error:
            if who == "ours":
                raise
            # A peer may lack a product on this device, or run out of memory.
            print(f"{who} cannot run the next row: {str(error).splitlines()[0]}")
    return timing.interleaved(timers)


def _format(row: Row, columns: Sequence[str]) -> str:
    cells = f"{row['op']:17}{row['quant'] or '':16}{row['cache'] or '':14}{row['tokens']:6}"
    for who in columns:
        if (spread := row["seconds"].get(who)) is None:
            cells += f"{'-':>21}"
        else:
            deviation = (spread["high"] - spread["low"]) / 2
            cells += f"{spread['median'] * 1e6:12.1f} ±{deviation * 1e6:7.1f}"
    return f"{cells}{row['floor_seconds'] * 1e6:12.1f}"


def _find_torch(platform: str) -> _TorchTimer | None:
    if platform == "tpu" or importlib.util.find_spec("torch") is None:
        return None
    from mla_jax.tools.bench import torch_peer

    ops = torch_peer.for_platform(platform)
    return None if ops is None else ops.timer


def _measure_device() -> Hardware:
    """From a read that no cache can hold, and large matmuls."""
    on_cpu = jax.default_backend() == "cpu"
    size, kinds = (1024, (BF16, INT8)) if on_cpu else (8192, (BF16, INT8, FP8))
    values, ones = jax.random.normal(jax.random.key(0), (size, size)), jnp.ones(2**28, jnp.float32)
    calls = {"read": Call(jnp.sum, (ones,))}
    for kind in kinds:
        calls[str(kind)] = Call(lambda a: dot(a, a), ((values * 20).astype(kind),))
    with ThreadPoolExecutor() as pool:
        compiled = {name: pool.submit(programs.JaxProgram, call, 1) for name, call in calls.items()}
    times = timing.interleaved({name: job.result().timer() for name, job in compiled.items()})
    peak = {str(kind): 2 * size**3 / times[str(kind)].median for kind in kinds}
    return Hardware(ones.nbytes / times["read"].median, peak)


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    groups: dict[str, list[Row]] = {}
    for row in rows:
        title = ", ".join(filter(None, (row["op"], row["quant"], row["cache"])))
        groups.setdefault(title, []).append(row)
    figure = Figure(figsize=(3 * len(groups) + 1, 3.4), layout="constrained")
    panels = figure.subplots(1, len(groups), squeeze=False, sharey=True)[0]
    for panel, (name, own) in zip(panels, groups.items(), strict=True):
        tokens = [row["tokens"] for row in own]
        for who in (who for who in CONTENDERS if all(who in row["seconds"] for row in own)):
            panel.loglog(
                tokens, [row["seconds"][who]["median"] * 1e3 for row in own], "o-", label=who
            )
        panel.loglog(tokens, [row["floor_seconds"] * 1e3 for row in own], "k:", label="floor")
        panel.set(title=name, xlabel="tokens")
        panel.set_xticks(tokens, map(str, tokens))
        panel.set_xticks([], minor=True)
    panels[0].set_ylabel("ms, timed")
    panels[0].legend()
    figure.suptitle(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    figure.savefig(path, dpi=110)
