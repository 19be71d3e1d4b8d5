"""The static figures of a program on an H100. Call these through `in_child`."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from mla_jax.models.weights import Weights
from mla_jax.runtime.programs import Call
from mla_jax.tools.bench import gpu_compiler, sass
from mla_jax.tools.bench.gpu_traffic import count_traffic
from mla_jax.tools.bench.workloads import Workload
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.types import placeholder
from pallas_kernels.expanded_attention.gpu_tiling import CONSUMERS

YARDSTICK = "JAX's Hopper matmul, bfloat16 [4096, 1536] by [1536, 24576]"


def compile_call(call: Call) -> tuple[dict[str, Any], gpu_compiler.Program]:
    start = time.perf_counter()
    program = gpu_compiler.compile_for_h100(call.function, *call.arguments, donate=call.donate)
    return {
        "launches": program.launches,
        "temporary_bytes": program.temporary_bytes,
        "compile_seconds": time.perf_counter() - start,
    }, program


def measure(workload: Workload, *, counts_traffic: bool) -> dict[str, Any]:
    """DRAM moves the floor, and writes and reads the temporaries. L2 serves what blocks share."""
    found, program = compile_call(workload.ours)
    return found | {
        "moved_bytes": workload.floor_bytes + 2 * program.temporary_bytes,
        "on_chip_bytes": max((kernel.shared_bytes for kernel in program.kernels), default=0),
        "spills": sum(kernel.spilled_bytes for kernel in program.kernels),
        "kernels": _kernels(workload.ours, program, counts_traffic=counts_traffic),
    }


def measure_yardstick() -> list[dict[str, Any]]:
    """It has two consumers, a producer, and multicast across a cluster of two."""
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as theirs

    across = theirs.MatmulDimension.M
    config = theirs.TuningConfig(128, 128, 64, 4, grid_tile_width=8, cluster_dimension=across)
    x, w = placeholder((4096, 1536), jnp.bfloat16), placeholder((1536, 24576), jnp.bfloat16)
    call = Call(lambda x, w: theirs.matmul(x, w.weight, None, config), (x, Projection(w)))
    with mock.patch.object(theirs, "get_num_sms", return_value=gpu_compiler.device().core_count):
        return _kernels(call, compile_call(call)[1], counts_traffic=True)


def _kernels(
    call: Call, program: gpu_compiler.Program, *, counts_traffic: bool
) -> list[dict[str, Any]]:
    """A row for each Pallas kernel. With their traffic, they are in the order of their launches."""
    rows: dict[str, dict[str, Any]] = {}
    for kernel in program.kernels:
        name = kernel.name.removesuffix("_mosaic_gpu_kernel")
        loops = [loop._asdict() for loop in sass.product_loops(kernel.sass)]
        rows[name] = {"name": name, "loops": loops}
        if "top_k" in name:
            rows[name]["tile_cycles"] = sum(
                loop.stall_cycles for loop in sass.load_loops(kernel.sass)
            )
    if not counts_traffic:
        return list(rows.values())
    mesh = jax.sharding.Mesh([gpu_compiler.device()], ("gpu",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jaxpr = jax.make_jaxpr(call.function)(*call.arguments).jaxpr
    are_weights = [
        isinstance(argument, Weights | Projection)
        for argument in call.arguments
        for _ in jax.tree.leaves(argument)
    ]
    return [rows[t.name] | dataclasses.asdict(t) for t in count_traffic(jaxpr, are_weights)]


def describe(kernels: list[dict[str, Any]]) -> Iterator[str]:
    if not kernels:
        yield "every stage is left to XLA, and `explain` says why"
    for kernel in kernels:
        yield kernel["name"] + (f": {_traffic([kernel])}" if "blocks" in kernel else "")
        loops = [sass.Loop(**fields) for fields in kernel["loops"]]
        for loop in loops:
            yield (
                f"  {'loop with stores' if loop.stores else 'main loop'}: "
                f"{loop.instructions_a_cycle:.2f} instructions a tensor cycle, "
                f"{loop.barriers} barriers, {loop.fences} fences"
            )
        if "attention" in kernel["name"]:
            cycles, ceiling = attention_step(kernel["name"], loops)
            yield f"  a block of keys: {cycles} cycles; tensor ceiling {ceiling:.0%}"
        if "index_scores" in kernel["name"]:
            (loop,) = loops
            tensor, stalls = loop.tensor_cycles, loop.stall_cycles
            yield f"  a block of keys: {tensor} tensor cycles, and {stalls} of stalls"
        if "tile_cycles" in kernel:
            yield f"  a tile of scores, in all five passes: {kernel['tile_cycles']} cycles"
    if len(kernels) > 1 and "blocks" in kernels[0]:
        yield f"all: {_traffic(kernels)}"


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


def _traffic(kernels: list[dict[str, Any]]) -> str:
    def total(key: str) -> int:
        return sum(kernel[key] for kernel in kernels)

    return (
        f"{total('blocks')} blocks; from L2, {total('weight_bytes') / 1e6:,.1f} MB of weights and "
        f"{total('other_bytes') / 1e6:,.1f} of the rest; zero fill "
        f"{total('zero_fill_bytes') / 1e6:,.1f} MB; {total('exposed_loads')} exposed loads"
    )
