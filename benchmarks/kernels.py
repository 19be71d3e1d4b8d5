"""What each kernel asks of an H100's L2 and tensor cores, from its compiled code."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks import sass
from benchmarks.gpu_traffic import Traffic, count_traffic
from mla_jax.models.weights import Weights
from mla_jax.tools.bench import gpu_compiler, report
from mla_jax.tools.bench.workloads import Benchmark, Call
from mla_jax.tools.options import save
from mla_jax.tools.workers import in_child
from pallas_kernels.common.compat import load_hopper_matmul
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.types import placeholder
from pallas_kernels.expanded_attention.gpu_tiling import CONSUMERS

_YARDSTICK = "JAX's Hopper matmul, bfloat16 [4096, 1536] by [1536, 24576]"


@dataclasses.dataclass
class Kernel:
    name: str
    loops: list[sass.Loop]  # those with products
    tile_cycles: int | None  # of top-k
    traffic: Traffic | None = None  # It cannot be counted where data steer the kernel.


def configure(parser: argparse.ArgumentParser, known: Mapping[str, Benchmark]) -> None:
    parser.set_defaults(run=functools.partial(_main, known), target="h100")
    report.add_rows(parser, known)


def _main(
    known: Mapping[str, Benchmark], options: argparse.Namespace, parser: argparse.ArgumentParser
) -> bool:
    rows, saved = report.chosen_rows(known, options, parser), []
    print(f"Compiled for h100 by JAX {jax.__version__}, in {options.quant}.")
    print(f"\nFor comparison, {_YARDSTICK}", *describe(in_child(measure_yardstick)), sep="\n  ")
    for row in rows:
        _, kernels = in_child(measure, row)
        found = [
            dataclasses.asdict(kernel) | {"loops": [loop._asdict() for loop in kernel.loops]}
            for kernel in kernels
        ]
        saved.append(dict(op=row.benchmark.name, tokens=row.tokens, kernels=found))
        row.show(describe(kernels))
    save(saved, options.json)
    return True


def measure(row: report.Row) -> tuple[report.Figures, list[Kernel]]:
    """Call it through `in_child`."""
    workload = row.workload()
    figures, program = report.on_h100(workload)
    if row.benchmark.counts == "tokens":
        return figures, _with_traffic(workload.ours, program)
    return figures, list(_read_kernels(program).values())


def measure_yardstick() -> list[Kernel]:
    """It has two consumers, a producer, and multicast across a cluster of two."""
    theirs = load_hopper_matmul()
    across = theirs.MatmulDimension.M
    config = theirs.TuningConfig(128, 128, 64, 4, grid_tile_width=8, cluster_dimension=across)
    x, w = placeholder((4096, 1536), jnp.bfloat16), placeholder((1536, 24576), jnp.bfloat16)
    call = Call(lambda x, w: theirs.matmul(x, w.weight, None, config), (x, Projection(w)))
    with mock.patch.object(theirs, "get_num_sms", return_value=gpu_compiler.device().core_count):
        return _with_traffic(call, report.compile_on_h100(call)[1])


def _read_kernels(program: gpu_compiler.Program) -> dict[str, Kernel]:
    kernels = {}
    for compiled in program.kernels:
        name, tile_cycles = compiled.name.removesuffix("_mosaic_gpu_kernel"), None
        if "top_k" in name:
            tile_cycles = sum(loop.stall_cycles for loop in sass.load_loops(compiled.sass))
        kernels[name] = Kernel(name, sass.product_loops(compiled.sass), tile_cycles)
    return kernels


def _with_traffic(call: Call, program: gpu_compiler.Program) -> list[Kernel]:
    """In the order of their launches."""
    are_weights = [
        isinstance(argument, Weights | Projection)
        for argument in call.arguments
        for _ in jax.tree.leaves(argument)
    ]
    launches = count_traffic(gpu_compiler.trace(call.function, *call.arguments), are_weights)
    kernels = _read_kernels(program)
    return [dataclasses.replace(kernels[launch.name], traffic=launch) for launch in launches]


def describe(kernels: Sequence[Kernel]) -> Iterator[str]:
    if not kernels:
        yield report.ALL_ON_XLA
    for kernel in kernels:
        yield kernel.name + (f": {_traffic([kernel.traffic])}" if kernel.traffic else "")
        for loop in kernel.loops:
            yield (
                f"  {'loop with stores' if loop.stores else 'main loop'}: "
                f"{loop.instructions_a_cycle:.2f} instructions a tensor cycle, "
                f"{loop.barriers} barriers, {loop.fences} fences"
            )
        if "attention" in kernel.name:
            cycles, ceiling = attention_step(kernel.name, kernel.loops)
            yield f"  a block of keys: {cycles} cycles; tensor ceiling {ceiling:.0%}"
        if "index_scores" in kernel.name:
            (loop,) = kernel.loops
            tensor, stalls = loop.tensor_cycles, loop.stall_cycles
            yield f"  a block of keys: {tensor} tensor cycles, and {stalls} of stalls"
        if kernel.tile_cycles is not None:
            yield f"  a tile of scores, in all five passes: {kernel.tile_cycles} cycles"
    if len(launches := [kernel.traffic for kernel in kernels if kernel.traffic]) > 1:
        yield f"all: {_traffic(launches)}"


def attention_step(name: str, loops: Sequence[sass.Loop]) -> tuple[int, float]:
    """The least cycles of a step without a mask, and the share of them that has tensor work.

    A warpgroup waits for each of its products, so its own step takes its tensor cycles and its
    stalls. The warpgroups run side by side, and share the tensor cores.
    """
    # Each role has two loops with the same products, of which the one with the mask is slower.
    slowest_first = sorted(loops, key=lambda loop: -loop.stall_cycles)
    roles = list({loop.tensor_cycles: loop for loop in slowest_first}.values())
    tensor = sum(loop.tensor_cycles for loop in roles) * (CONSUMERS if "expanded" in name else 1)
    cycles = max(tensor, *(loop.tensor_cycles + loop.stall_cycles for loop in roles))
    return cycles, tensor / cycles


def _traffic(launches: Sequence[Traffic]) -> str:
    def total(field: str) -> int:
        return sum(getattr(launch, field) for launch in launches)

    return (
        f"{total('blocks')} blocks; from L2, {total('weight_bytes') / 1e6:,.1f} MB of weights and "
        f"{total('other_bytes') / 1e6:,.1f} of the rest; zero fill "
        f"{total('zero_fill_bytes') / 1e6:,.1f} MB; {total('exposed_loads')} exposed loads"
    )
