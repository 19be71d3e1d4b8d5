"""What the compilers make of each op, for a chip that need not be here. Nothing is timed on it."""

import argparse
import functools
import importlib.util
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, NotRequired, TypedDict

import jax
import numpy as np

from mla_jax.runtime.types import BF16
from mla_jax.tools.bench import bundles, gpu_compiler, libraries, tpu_compiler, tpu_model
from mla_jax.tools.bench.hardware import HARDWARE
from mla_jax.tools.bench.workloads import QUANTS, Benchmark, Call, Setup, Workload
from mla_jax.tools.cases import CacheDtype
from mla_jax.tools.catalog import BENCHMARKS
from mla_jax.tools.options import CACHE_DTYPES, add_workloads, how_to_install, save
from mla_jax.tools.workers import in_child

_SIZES = {"tokens": (1, 8, 32, 128, 512, 4096), "sequences": (64,), "prompt": (4096,)}
ALL_ON_XLA = "every stage is left to XLA, and `explain` says why"


class Row(NamedTuple):
    """One program to compile. It can be sent to another process."""

    target: str
    benchmark: Benchmark
    tokens: int
    quant: str = "int8"
    cache_dtype: CacheDtype = BF16
    context: int | None = None

    @property
    def platform(self) -> str:
        return "gpu" if self.target == "h100" else "tpu"

    def workload(self) -> Workload:
        setup = Setup(
            self.platform, self.quant, self.cache_dtype, has_data=False, context=self.context
        )
        return self.benchmark.make(setup, self.tokens)

    def show(self, lines: Iterable[str]) -> None:
        unit = "sequences" if self.benchmark.counts == "sequences" else "tokens"
        print(f"\n{self.benchmark.name}, {self.tokens} {unit}", *lines, sep="\n  ", flush=True)


class Compiled(TypedDict):
    """As `--json` saves a peer's figures."""

    launches: int
    temporary_bytes: int
    compile_seconds: float


class Figures(Compiled):
    """Ours. An H100 has `blocks`, and a TPU the last two."""

    moved_bytes: int
    on_chip_bytes: int
    spills: int
    floor_bytes: int
    roofline_seconds: float
    blocks: NotRequired[dict[str, int]]
    step_bundles: NotRequired[list[int]]
    modelled_seconds: NotRequired[float]


def configure(parser: argparse.ArgumentParser, known: Mapping[str, Benchmark] = BENCHMARKS) -> None:
    parser.set_defaults(run=functools.partial(_main, known))
    parser.add_argument("--target", required=True, choices=HARDWARE)
    add_rows(parser, known)


def add_rows(parser: argparse.ArgumentParser, known: Mapping[str, Benchmark]) -> None:
    add = parser.add_argument
    add("--quant", choices=QUANTS, default="int8", help="the kind of weights")
    add("--cache", choices=CACHE_DTYPES, default="bfloat16", help="the cache's dtype")
    add_workloads(parser, known)


def chosen_rows(
    known: Mapping[str, Benchmark], options: argparse.Namespace, parser: argparse.ArgumentParser
) -> list[Row]:
    """Exits if they cannot be compiled here."""
    target = options.target
    names = [name for name, benchmark in known.items() if benchmark.is_modelled or target == "h100"]
    if unknown := [name for name in options.ops or () if name not in names]:
        parser.error(
            f"--ops has {unknown[0]}, expected one of {', '.join(names)}: "
            "the TPU model reads programs of one kernel"
        )
    names = [name for name in names if options.quant in known[name].quants]
    if refused := [name for name in options.ops or () if name not in names]:
        taken = ", ".join(known[refused[0]].quants)
        parser.error(f"--quant is {options.quant}, expected one of {taken} for {refused[0]}")
    module, extra = ("jax_cuda13_plugin", "gpu-compiler") if target == "h100" else ("libtpu", "tpu")
    if importlib.util.find_spec(module) is None:
        parser.error(f"a report for {target} needs its compiler: {how_to_install(extra)}")
    return [
        Row(target, known[name], count, options.quant, CACHE_DTYPES[options.cache], options.context)
        for name in options.ops or names
        for count in options.tokens or _SIZES[known[name].counts]
    ]


def _main(
    known: Mapping[str, Benchmark], options: argparse.Namespace, parser: argparse.ArgumentParser
) -> bool:
    rows, target, quant = chosen_rows(known, options, parser), options.target, options.quant
    print(f"Compiled for {target} by JAX {jax.__version__}. Pairs are ours / plain, in {quant}.")
    if target != "h100":
        clock, bandwidth = HARDWARE[target].clock / 1e9, HARDWARE[target].bandwidth / 1e9
        print(f"Times are modelled, at {clock} GHz and {bandwidth:.0f} GB/s.")
    saved = []
    for row in rows:
        ours = in_child(measure, row)
        # Plain JAX attends to a prompt with cuDNN, which compiles only beside a device.
        theirs = None if row.benchmark.counts == "prompt" else in_child(_measure_plain, row)
        saved.append(dict(op=row.benchmark.name, tokens=row.tokens, ours=ours, plain=theirs))
        row.show(_describe(ours, theirs))
    save(saved, options.json)
    return True


def measure(row: Row) -> Figures:
    """Call it through `in_child`."""
    workload = row.workload()
    return on_h100(workload)[0] if row.target == "h100" else _on_tpu(row.target, workload)


def _measure_plain(row: Row) -> Compiled | None:
    if (call := row.workload().plain) is None:
        return None
    call = call._replace(function=functools.partial(call.function, libraries.Jax(row.platform)))
    if row.target == "h100":
        return compile_on_h100(call)[0]
    return _compile_on_tpu(row.target, call, dump=False)[0]


def compile_on_h100(call: Call) -> tuple[Compiled, gpu_compiler.Program]:
    start = time.perf_counter()
    program = gpu_compiler.compile_for_gpu(call.function, *call.arguments, donate=call.donate)
    return _compiled(program, time.perf_counter() - start), program


def _compile_on_tpu(chip: str, call: Call, *, dump: bool) -> tuple[Compiled, tpu_compiler.Summary]:
    summary = tpu_compiler.summarise(
        chip, call.function, *call.arguments, donate=call.donate, dump=dump
    )
    return _compiled(summary, summary.seconds), summary


def _compiled(program: gpu_compiler.Program | tpu_compiler.Summary, seconds: float) -> Compiled:
    return Compiled(
        launches=program.launches, temporary_bytes=program.temporary_bytes, compile_seconds=seconds
    )


def on_h100(workload: Workload) -> tuple[Figures, gpu_compiler.Program]:
    """DRAM moves the floor, and writes and reads the temporaries. L2 serves what blocks share."""
    call = workload.ours
    compiled, program = compile_on_h100(call)
    jaxpr = gpu_compiler.trace(call.function, *call.arguments)
    return {
        **compiled,
        "moved_bytes": workload.floor_bytes + 2 * program.temporary_bytes,
        "on_chip_bytes": max((kernel.shared_bytes for kernel in program.kernels), default=0),
        "spills": sum(kernel.spilled_bytes for kernel in program.kernels),
        "blocks": dict(gpu_compiler.count_blocks(jaxpr)),
        "floor_bytes": workload.floor_bytes,
        "roofline_seconds": workload.roofline(HARDWARE["h100"]),
    }, program


def _on_tpu(chip: str, workload: Workload) -> Figures:
    compiled, summary = _compile_on_tpu(chip, workload.ours, dump=True)
    operands = sorted(map(int, re.findall(r"\[shape: s32\[\d*\], index: (\d+)", summary.listing)))
    listing, hardware = bundles.parse(summary.listing), HARDWARE[chip]
    model = tpu_model.model(listing, hardware, dict(zip(operands, workload.indices, strict=True)))
    # The other ops are copies into the temporaries, and do not overlap the kernel.
    copied = 2 * summary.temporary_bytes
    return {
        **compiled,
        "moved_bytes": model.hbm_bytes + copied,
        "on_chip_bytes": summary.vmem_bytes,
        "spills": listing.vector_spills,
        "step_bundles": [step.bundles for step in model.steps],
        "modelled_seconds": model.seconds + copied / hardware.bandwidth,
        "floor_bytes": workload.floor_bytes,
        "roofline_seconds": workload.roofline(hardware),
    }


def _describe(ours: Figures, theirs: Compiled | None) -> Iterator[str]:
    sides = [ours] if theirs is None else [ours, theirs]
    launches = " / ".join(str(side["launches"]) for side in sides)
    temporaries = " / ".join(f"{side['temporary_bytes'] / 1e6:.1f}" for side in sides)
    compiling = " / ".join(f"{side['compile_seconds']:.1f}" for side in sides)
    yield f"launches {launches}, temporaries {temporaries} MB, compile {compiling} s"
    moved, floor, roofline = ours["moved_bytes"], ours["floor_bytes"], ours["roofline_seconds"]
    yield (
        f"moves {moved / 1e6:.1f} MB, {moved / floor:.3f} x the floor; "
        f"on chip {ours['on_chip_bytes'] / 1024:,.0f} KiB; spills {ours['spills']}"
    )
    if "blocks" in ours:
        blocks = ", ".join(f"{name} {count}" for name, count in ours["blocks"].items())
        yield f"blocks: {blocks}" if blocks else ALL_ON_XLA
        return
    alike = (
        list(run)
        for _, run in itertools.groupby(ours["step_bundles"], lambda n: round(math.log(n), 1))
    )
    yield "bundles a step: " + ", ".join(f"{len(run)} x {np.mean(run):.0f}" for run in alike)
    seconds = ours["modelled_seconds"]
    yield (
        f"modelled {seconds * 1e6:.1f} us, "
        f"{seconds / roofline:.2f} x the roofline of {roofline * 1e6:.1f} us"
    )
