"""What the compilers make of each op, for a chip that need not be here. Nothing is timed on it."""

import functools
import importlib.util
import itertools
import math
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mla_jax.bench import bundles, gpu_compiler, libraries, tpu_compiler, tpu_model, workloads
from mla_jax.bench.child import in_child
from mla_jax.bench.hardware import HARDWARE
from mla_jax.bench.workloads import Call, Workload
from pallas_kernels.operands import nbytes

# The model reads a program with one kernel.
NAMES = (*workloads.FRONTS, "matmul", *workloads.ATTENTIONS)
_DECODE_SEQUENCES = 64


def missing_compiler(target: str) -> str | None:
    module, extra = ("jax_cuda13_plugin", "gpu-compiler") if target == "h100" else ("libtpu", "tpu")
    if importlib.util.find_spec(module) is None:
        return f'a report for {target} needs its compiler: pip install "mla-jax[{extra}]"'
    return None


def run(
    target: str, names: Sequence[str], tokens: Sequence[int] | None, quant: str
) -> list[dict[str, Any]]:
    hardware = HARDWARE[target]
    print(f"Compiled for {target} by JAX {jax.__version__}. Pairs are ours / plain, in {quant}.")
    if target != "h100":
        clock, bandwidth = hardware.clock / 1e9, hardware.bandwidth / 1e9
        print(f"Times are modelled, at {clock} GHz and {bandwidth:.0f} GB/s.")
    rows = []
    for name in names:
        is_attention = name in workloads.ATTENTIONS
        for count in tokens or (
            (_DECODE_SEQUENCES,) if is_attention else (1, 8, 32, 128, 512, 4096)
        ):
            ours, theirs = (
                in_child(side, target, name, count, quant) for side in (measure, _plain)
            )
            rows.append({"op": name, "tokens": count, "ours": ours, "plain": theirs})
            print(f"\n{name}, {count} {'sequences' if is_attention else 'tokens'}")
            print("\n".join(f"  {line}" for line in _describe(ours, theirs)), flush=True)
    return rows


def measure(target: str, name: str, tokens: int, quant: str) -> dict[str, Any]:
    """Call it through `in_child`."""
    workload = _workload(target, name, tokens, quant)
    found = _on_h100(workload) if target == "h100" else _on_tpu(target, workload)
    roofline = workload.roofline(HARDWARE[target])
    return found | {"floor_bytes": workload.floor_bytes, "roofline_seconds": roofline}


def _workload(target: str, name: str, tokens: int, quant: str) -> Workload:
    return workloads.make(name, tokens, workloads.Setup(_platform(target), quant, has_data=False))


def _platform(target: str) -> str:
    return "gpu" if target == "h100" else "tpu"


def _plain(target: str, name: str, tokens: int, quant: str) -> dict[str, Any]:
    call = _workload(target, name, tokens, quant).plain
    call = call._replace(
        function=functools.partial(call.function, libraries.Jax(_platform(target)))
    )
    if target == "h100":
        return _compile_for_h100(call)[0]
    return _common(
        tpu_compiler.summarise(target, call.function, *call.arguments, donate=call.donate)
    )


def _common(compiled: Any, seconds: float | None = None) -> dict[str, Any]:
    return {
        "launches": compiled.launches,
        "temporary_bytes": compiled.temporary_bytes,
        "compile_seconds": compiled.seconds if seconds is None else seconds,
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


def _compile_for_h100(call: Call) -> tuple[dict[str, Any], gpu_compiler.Program]:
    start = time.perf_counter()
    program = gpu_compiler.compile_for_h100(call.function, *call.arguments, donate=call.donate)
    return _common(program, time.perf_counter() - start), program


def _on_h100(workload: Workload) -> dict[str, Any]:
    """Counts the floor, and a write and a read of each temporary. L2 serves what blocks share."""
    call = workload.ours
    found, program = _compile_for_h100(call)
    with jax.sharding.use_abstract_mesh(
        jax.sharding.Mesh([gpu_compiler.device()], ("gpu",)).abstract_mesh
    ):
        jaxpr = jax.make_jaxpr(call.function)(*call.arguments)
    launches = list(_launches(jaxpr.jaxpr))
    written = nbytes([var.aval for launch in launches for var in launch.outvars])
    results = jax.tree.leaves(jax.eval_shape(call.function, *call.arguments))
    returned = nbytes(results[: len(results) - len(call.donate)])
    grids = {launch.params["name"]: launch.params["meshes"][0] for launch in launches}
    return found | {
        "moved_bytes": workload.floor_bytes + 2 * max(written - returned, 0),
        "on_chip_bytes": max(kernel.shared_bytes for kernel in program.kernels),
        "spills": sum(kernel.spilled_bytes for kernel in program.kernels),
        "blocks": {name: math.prod((*mesh.grid, *mesh.cluster)) for name, mesh in grids.items()},
    }


def _launches(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if "meshes" in equation.params:
            yield equation
        elif "jaxpr" in equation.params:
            inner = equation.params["jaxpr"]
            yield from _launches(getattr(inner, "jaxpr", inner))


def _describe(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[str]:
    def pair(key: str, unit: float = 1, digits: int = 0) -> str:
        return " / ".join(f"{side[key] / unit:.{digits}f}" for side in (ours, theirs))

    moved, floor, roofline = ours["moved_bytes"], ours["floor_bytes"], ours["roofline_seconds"]
    yield (
        f"launches {pair('launches')}, temporaries {pair('temporary_bytes', 1e6, 1)} MB, "
        f"compile {pair('compile_seconds', 1, 1)} s"
    )
    yield (
        f"moves {moved / 1e6:.1f} MB, {moved / floor:.3f} x the floor; "
        f"on chip {ours['on_chip_bytes'] / 1024:,.0f} KiB; spills {ours['spills']}"
    )
    if "blocks" in ours:
        yield "blocks: " + ", ".join(f"{name} {count}" for name, count in ours["blocks"].items())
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
