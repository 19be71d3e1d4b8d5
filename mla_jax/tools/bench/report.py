"""What the compilers make of each op, for a chip that need not be here. Nothing is timed on it."""

import functools
import importlib.util
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mla_jax.runtime.types import BF16
from mla_jax.tools.bench import bundles, gpu_report, libraries, tpu_compiler, tpu_model, workloads
from mla_jax.tools.bench.child import in_child
from mla_jax.tools.bench.hardware import HARDWARE
from mla_jax.tools.bench.workloads import Workload
from mla_jax.tools.cases import CacheDtype
from mla_jax.tools.catalog import BENCHMARKS

_SIZES = {"tokens": (1, 8, 32, 128, 512, 4096), "sequences": (64,), "prompt": (4096,)}


def names_for(target: str) -> list[str]:
    return [name for name, b in BENCHMARKS.items() if b.is_modelled or target == "h100"]


def missing_compiler(target: str) -> str | None:
    module, extra = ("jax_cuda13_plugin", "gpu-compiler") if target == "h100" else ("libtpu", "tpu")
    if importlib.util.find_spec(module) is None:
        return f'a report for {target} needs its compiler: pip install "mla-jax[{extra}]"'
    return None


def run(
    target: str,
    names: Sequence[str],
    tokens: Sequence[int] | None,
    quant: str,
    cache_dtype: CacheDtype = BF16,
    context: int | None = None,
) -> list[dict[str, Any]]:
    hardware = HARDWARE[target]
    print(f"Compiled for {target} by JAX {jax.__version__}. Pairs are ours / plain, in {quant}.")
    if target == "h100":
        print(f"\nFor comparison, {gpu_report.YARDSTICK}")
        _print_indented(gpu_report.describe(in_child(gpu_report.measure_yardstick)))
    else:
        clock, bandwidth = hardware.clock / 1e9, hardware.bandwidth / 1e9
        print(f"Times are modelled, at {clock} GHz and {bandwidth:.0f} GB/s.")
    rows = []
    for name in names:
        counts = BENCHMARKS[name].counts
        for count in tokens or _SIZES[counts]:
            case = target, name, count, quant, cache_dtype, context
            ours = in_child(measure, *case)
            # Plain JAX attends to a prompt with cuDNN, which compiles only beside a device.
            theirs = None if counts == "prompt" else in_child(_plain, *case)
            rows.append({"op": name, "tokens": count, "ours": ours, "plain": theirs})
            print(f"\n{name}, {count} {'sequences' if counts == 'sequences' else 'tokens'}")
            _print_indented(_describe(ours, theirs))
    return rows


def _print_indented(lines: Iterator[str]) -> None:
    print("\n".join(f"  {line}" for line in lines), flush=True)


def measure(
    target: str,
    name: str,
    tokens: int,
    quant: str,
    cache_dtype: CacheDtype = BF16,
    context: int | None = None,
) -> dict[str, Any]:
    """Call it through `in_child`."""
    workload = _workload(target, name, tokens, quant, cache_dtype, context)
    if target == "h100":
        found = gpu_report.measure(workload, counts_traffic=BENCHMARKS[name].counts == "tokens")
    else:
        found = _on_tpu(target, workload)
    roofline = workload.roofline(HARDWARE[target])
    return found | {"floor_bytes": workload.floor_bytes, "roofline_seconds": roofline}


def _workload(
    target: str, name: str, tokens: int, quant: str, cache_dtype: CacheDtype, context: int | None
) -> Workload:
    setup = workloads.Setup(_platform(target), quant, cache_dtype, has_data=False, context=context)
    return BENCHMARKS[name].make(setup, tokens)


def _platform(target: str) -> str:
    return "gpu" if target == "h100" else "tpu"


def _plain(
    target: str, name: str, tokens: int, quant: str, cache_dtype: CacheDtype, context: int | None
) -> dict[str, Any]:
    call = _workload(target, name, tokens, quant, cache_dtype, context).plain
    assert call is not None
    call = call._replace(
        function=functools.partial(call.function, libraries.Jax(_platform(target)))
    )
    if target == "h100":
        return gpu_report.compile_call(call)[0]
    return _common(
        tpu_compiler.summarise(target, call.function, *call.arguments, donate=call.donate)
    )


def _common(compiled: Any) -> dict[str, Any]:
    return {
        "launches": compiled.launches,
        "temporary_bytes": compiled.temporary_bytes,
        "compile_seconds": compiled.seconds,
    }


def _on_tpu(chip: str, workload: Workload) -> dict[str, Any]:
    call, hardware = workload.ours, HARDWARE[chip]
    summary = tpu_compiler.summarise(
        chip, call.function, *call.arguments, donate=call.donate, dump=True
    )
    operands = sorted(map(int, re.findall(r"\[shape: s32\[\d*\], index: (\d+)", summary.listing)))
    listing = bundles.parse(summary.listing)
    model = tpu_model.model(listing, hardware, dict(zip(operands, workload.indices, strict=True)))
    # The other ops are copies into the temporaries, and do not overlap the kernel.
    copied = 2 * summary.temporary_bytes
    return _common(summary) | {
        "moved_bytes": model.hbm_bytes + copied,
        "on_chip_bytes": summary.vmem_bytes,
        "spills": listing.vector_spills,
        "step_bundles": [step.bundles for step in model.steps],
        "modelled_seconds": model.seconds + copied / hardware.bandwidth,
    }


def _describe(ours: dict[str, Any], theirs: dict[str, Any] | None) -> Iterator[str]:
    def pair(key: str, unit: float = 1, digits: int = 0) -> str:
        return " / ".join(f"{side[key] / unit:.{digits}f}" for side in (ours, theirs) if side)

    moved, floor, roofline = ours["moved_bytes"], ours["floor_bytes"], ours["roofline_seconds"]
    yield (
        f"launches {pair('launches')}, temporaries {pair('temporary_bytes', 1e6, 1)} MB, "
        f"compile {pair('compile_seconds', 1, 1)} s"
    )
    yield (
        f"moves {moved / 1e6:.1f} MB, {moved / floor:.3f} x the floor; "
        f"on chip {ours['on_chip_bytes'] / 1024:,.0f} KiB; spills {ours['spills']}"
    )
    if "kernels" in ours:
        yield from gpu_report.describe(ours["kernels"])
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
