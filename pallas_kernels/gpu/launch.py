"""How a kernel is launched or interpreted."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.varying import result_type, varying_axes, varying_over

# The interpreter needs a CPU thread for each block of a cluster, and hangs if XLA has too few. So
# a cluster's blocks run one after another, twice: first to share their data, then to use it.
REPLAY_CLUSTERS = True


class Block(NamedTuple):
    at: list[Array]  # in the grid, whose last axis varies fastest
    part: Array  # in its cluster
    barrier: Any
    turn: Array | None  # 0 or 1, in a replay
    interpret: bool

    def swap(self, share: Callable[[], None], use: Callable[[], None]) -> None:
        """Runs `use` once all of the cluster has run `share`. Both must move data by TMA."""
        if self.turn is not None:
            return lax.cond(self.turn == 0, share, use)
        share()
        # A finished TMA store is visible only to the thread that issued it, and the barrier orders
        # memory only within a block. These fences release and acquire across the cluster, and the
        # last one hands what was acquired to the TMA load.
        self._fence("fence.acq_rel.cluster;")
        plgpu.barrier_arrive(self.barrier)
        plgpu.barrier_wait(self.barrier)
        self._fence("fence.acq_rel.cluster; fence.proxy.async.global;")
        use()

    def _fence(self, ptx: str) -> None:
        """The interpreter has no memory scopes, and cannot run PTX."""
        if self.interpret:
            return

        @plgpu.inline_mgpu()
        def emit(_: Any) -> None:
            void = ir.Type.parse("!llvm.void")
            llvm.inline_asm(void, [], ptx, "~{memory}", has_side_effects=True)

        emit()


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    interpret: bool,
    grid: tuple[int, ...],
    inputs: Any,
    outputs: Any = None,
    in_place: tuple[Array, ...] = (),
    cluster: int = 1,
) -> tuple[Any, tuple[Array, ...]]:
    """Runs `kernel(block, inputs, outputs, *in_place)` on pytrees of refs to global memory.

    `cluster` blocks run together at each point of the grid. Returns the outputs, and the arrays
    that were updated in place.
    """
    flat_inputs, input_tree = jax.tree.flatten(inputs)
    flat_outputs, output_tree = jax.tree.flatten(outputs)
    is_replayed = interpret and REPLAY_CLUSTERS and cluster > 1
    is_clustered = cluster > 1 and not is_replayed
    sizes = (*grid, 2, cluster) if is_replayed else (*grid, 1, 1)
    clustered: Any = {"cluster": (cluster,), "cluster_names": ("part",)} if is_clustered else {}

    def body(*refs: Any) -> None:
        # The hardware limits every axis of a grid but one to 65,535, so there is just that one.
        index = lax.axis_index("block")
        *at, turn, part = (
            lax.rem(lax.div(index, math.prod(sizes[axis + 1 :])), size)
            for axis, size in enumerate(sizes)
        )
        first_output = len(flat_inputs) + len(in_place)

        def run(barrier: Any) -> None:
            kernel(
                Block(
                    at,
                    lax.axis_index("part") if is_clustered else part,
                    barrier,
                    turn if is_replayed else None,
                    interpret,
                ),
                jax.tree.unflatten(input_tree, refs[: len(flat_inputs)]),
                jax.tree.unflatten(output_tree, refs[first_output:]),
                *refs[len(flat_inputs) : first_output],
            )

        pl.run_scoped(
            run, plgpu.ClusterBarrier(collective_axes=("part",)) if is_clustered else None
        )

    axes = varying_axes(inputs, in_place)
    flat_inputs = varying_over(axes, flat_inputs)
    updated = [jax.new_ref(array) for array in varying_over(axes, in_place)]
    with jax.enable_x64(False):  # or Python numbers would become 64-bit
        results = pl.kernel(
            body,
            out_type=tuple(result_type(out, axes) for out in flat_outputs),
            mesh=plgpu.Mesh(grid=(math.prod(sizes),), grid_names=("block",), **clustered),
            compiler_params=plgpu.CompilerParams(),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else False,
            name=name,
        )(*flat_inputs, *updated)
    return jax.tree.unflatten(output_tree, results), tuple(map(jax.freeze, updated))


def one_layer(refs: Any, layer: Any) -> Any:
    """Stacked refs at the layer that the ref `layer` holds, or the nearest. None is no stack."""
    if layer is None or not jax.tree.leaves(refs):
        return refs
    last = len(jax.tree.leaves(refs)[0]) - 1
    index = lax.clamp(0, layer[0], last)
    return jax.tree.map(lambda ref: ref.at[index], refs)
