"""How a GPU kernel is launched or interpreted."""

# Mosaic GPU annotates refs with private classes, which our `Ref` is not one of.
# mypy: disable-error-code="arg-type"

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array, lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import PyTree, Ref
from pallas_kernels.common.varying import result_type, varying_axes, varying_over, without_varying

T = TypeVar("T")

# The interpreter needs a CPU thread for each warpgroup of a cluster, and hangs if XLA has too few.
# So each consumer becomes a block of its own, and a cluster's blocks run one after another, twice.
# In the second turn, each finds what the others shared in the first.
REPLAY_THREADS = True
WARPGROUP_AXIS = "warpgroup"
# With these, an exponential is one instruction, and off by about 2 ** -22.
FAST_EXPONENTIALS = plgpu.CompilerParams(approx_math=True)


class Block(NamedTuple):
    """What a kernel knows of the block that runs it."""

    at: list[Array]  # its place in the grid, whose last axis varies fastest
    cluster: int
    rank: Array | int  # its place in its cluster
    warpgroup: Array | int  # the one that runs this code
    barriers: Ref | None  # one for each consumer, across the cluster
    interpret: bool

    def meet_cluster(self) -> None:
        """After this, a TMA load sees the TMA stores that the cluster's blocks have waited for.

        A consumer meets only the same consumer of the other blocks.
        """
        if self.barriers is None:
            return
        barrier = self.barriers.at[self.warpgroup]
        # A finished TMA store is visible only to the thread that issued it, and the barrier orders
        # memory only within a block. These fences release and acquire across the cluster, and the
        # last one hands what was acquired to the TMA load.
        self._emit("fence.acq_rel.cluster;")
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        self._emit("fence.acq_rel.cluster; fence.proxy.async.global;")

    def fence_loads(self) -> None:
        """Orders loads from shared memory before a later TMA into it, without a barrier."""
        if self.interpret:
            plgpu.commit_smem()
        self._emit("fence.proxy.async.shared::cta;")

    def end_basic_block(self) -> None:
        """ptxas does not reorder across this branch. It is never taken, since no grid is empty."""
        self._emit(
            "{ .reg .pred p; .reg .b32 n; mov.u32 n, %nctaid.x; setp.eq.u32 p, n, 0; @p trap; }"
        )

    def _emit(self, ptx: str) -> None:
        """The interpreter has no memory scopes, and cannot run PTX."""
        if self.interpret:
            return

        @plgpu.inline_mgpu()
        def emit(_: object) -> None:
            void = ir.Type.parse("!llvm.void")
            llvm.inline_asm(void, [], ptx, "~{memory}", has_side_effects=True)

        emit()


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    interpret: bool,
    grid: tuple[int, ...],
    inputs: PyTree,
    outputs: PyTree = None,
    in_place: tuple[Array, ...] = (),
    cluster: int = 1,
    warpgroups: int = 1,
    params: plgpu.CompilerParams | None = None,
    starts_early: bool = False,
    prefetch: Callable[[Block, PyTree], None] | None = None,
) -> tuple[PyTree, tuple[Array, ...]]:
    """Runs `kernel(block, inputs, outputs, *in_place)` on pytrees of refs to global memory.

    `cluster` blocks run together at each point of the grid. In a cluster, the last of several
    `warpgroups` does not meet the others. Returns the outputs, and the arrays that were updated in
    place.

    If it `starts_early`, its blocks are set up while the launch before it still runs, and then
    wait for that to end. Only `prefetch` comes before the wait, and it may not read or write.
    """
    flat_inputs, input_tree = jax.tree.flatten(inputs)
    flat_outputs, output_tree = jax.tree.flatten(outputs)
    is_replayed = interpret and REPLAY_THREADS and cluster > 1
    is_clustered = cluster > 1 and not is_replayed
    axes_of_mesh: dict[str, Any] = {"grid": (math.prod(grid),), "grid_names": ("block",)}
    if is_clustered:
        axes_of_mesh |= {"cluster": (cluster,), "cluster_names": ("rank",)}
    if warpgroups > 1:
        axes_of_mesh |= {"num_threads": warpgroups, "thread_name": WARPGROUP_AXIS}

    def body(*refs: Ref) -> None:
        # The hardware limits every axis of a grid but one to 65,535, so there is just that one.
        index = lax.axis_index("block")
        at = [lax.rem(lax.div(index, math.prod(grid[i + 1 :])), n) for i, n in enumerate(grid)]
        warpgroup = lax.axis_index(WARPGROUP_AXIS) if warpgroups > 1 else 0
        first_output = len(flat_inputs) + len(in_place)
        input_refs = jax.tree.unflatten(input_tree, refs[: len(flat_inputs)])
        output_refs = jax.tree.unflatten(output_tree, refs[first_output:])

        def run(rank: Array | int, barriers: Ref | None) -> None:
            block = Block(at, cluster, rank, warpgroup, barriers, interpret)
            if prefetch is not None:
                prefetch(block, input_refs)
            if starts_early and not interpret:
                plgpu.griddepcontrol_wait()
                plgpu.griddepcontrol_launch_dependents()
            kernel(block, input_refs, output_refs, *refs[len(flat_inputs) : first_output])

        if is_clustered:
            pl.run_scoped(
                functools.partial(run, lax.axis_index("rank")),
                plgpu.ClusterBarrier(
                    collective_axes=("rank",), num_barriers=max(warpgroups - 1, 1)
                ),
                collective_axes=WARPGROUP_AXIS if warpgroups > 1 else (),
            )
        elif is_replayed:
            pl.loop(0, 2 * cluster)(lambda turn: run(lax.rem(turn, cluster), None))
        else:
            run(0, None)

    # In a `shard_map`, `pl.kernel` refuses a ref that differs between devices. So that is hidden
    # from it, and declared again for the results.
    axes = varying_axes(inputs, in_place)
    updated = [jax.new_ref(array) for array in without_varying(in_place)]
    with jax.enable_x64(False):  # Python numbers would otherwise become 64-bit.
        results = pl.kernel(
            body,
            out_type=tuple(result_type(out, frozenset()) for out in flat_outputs),
            mesh=plgpu.Mesh(**axes_of_mesh),
            compiler_params=params or plgpu.CompilerParams(),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else False,
            name=name,
        )(*without_varying(flat_inputs), *updated)
    return varying_over(
        axes, (jax.tree.unflatten(output_tree, results), tuple(map(jax.freeze, updated)))
    )


def one_layer(refs: T, layer: LayerIndex | None) -> T:
    """Stacked refs at `layer`. With None, they are no stack."""
    if layer is None or not jax.tree.leaves(refs):
        return refs
    index = layer.nearest()
    return jax.tree.map(lambda ref: ref.at[index], refs)
