"""How a GPU kernel is launched or interpreted."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.types import Ref
from pallas_kernels.common.varying import result_type, varying_axes, varying_over, without_varying
from pallas_kernels.gpu import ptx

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
        ptx.emit("fence.acq_rel.cluster;", self.interpret)
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        ptx.emit("fence.acq_rel.cluster; fence.proxy.async.global;", self.interpret)

    def fence_loads(self) -> None:
        """Orders loads from shared memory before a later TMA into it, without a barrier."""
        if self.interpret:
            plgpu.commit_smem()
        ptx.emit("fence.proxy.async.shared::cta;", self.interpret)

    def end_basic_block(self) -> None:
        """ptxas does not reorder across this branch. It is never taken, since no grid is empty."""
        trap = "{ .reg .pred p; .reg .b32 n; mov.u32 n, %nctaid.x; setp.eq.u32 p, n, 0; @p trap; }"
        ptx.emit(trap, self.interpret)


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    interpret: bool,
    grid: tuple[int, ...],
    inputs: Sequence[object],
    outputs: Sequence[T] = (),
    in_place: tuple[Array, ...] = (),
    cluster: int = 1,
    warpgroups: int = 1,
    params: plgpu.CompilerParams | None = None,
    starts_early: bool = False,
    prefetch: Callable[..., None] | None = None,
) -> tuple[list[T], tuple[Array, ...]]:
    """Runs `kernel(block, *inputs, *outputs, *in_place)` on pytrees of refs to global memory.

    `cluster` blocks run together at each point of the grid. In a cluster, the last of several
    `warpgroups` does not meet the others. Returns the outputs, and the arrays that were updated in
    place.

    If it `starts_early`, its blocks are set up while the launch before it still runs, and then
    wait for that to end. Only `prefetch(block, *inputs)` comes before the wait, and it may not
    read or write.
    """
    flat_inputs, input_tree = jax.tree.flatten(inputs)
    flat_outputs, output_tree = jax.tree.flatten(list(outputs))
    is_replayed = interpret and REPLAY_THREADS and cluster > 1
    is_clustered = cluster > 1 and not is_replayed
    mesh = plgpu.Mesh(
        grid=(math.prod(grid),),
        grid_names=("block",),
        cluster=(cluster,) if is_clustered else (),
        cluster_names=("rank",) if is_clustered else (),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name=WARPGROUP_AXIS if warpgroups > 1 else None,
    )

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
                prefetch(block, *input_refs)
            if starts_early and not interpret:
                plgpu.griddepcontrol_wait()
                plgpu.griddepcontrol_launch_dependents()
            kernel(block, *input_refs, *output_refs, *refs[len(flat_inputs) : first_output])

        if is_clustered:
            count, threads = (warpgroups - 1, WARPGROUP_AXIS) if warpgroups > 1 else (1, ())
            barriers = plgpu.ClusterBarrier(collective_axes=("rank",), num_barriers=count)
            in_cluster = functools.partial(run, lax.axis_index("rank"))
            pl.run_scoped(in_cluster, barriers, collective_axes=threads)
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
            mesh=mesh,
            compiler_params=params or plgpu.CompilerParams(),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else False,
            name=name,
        )(*without_varying(flat_inputs), *updated)
    arrays = tuple(map(jax.freeze, updated))
    return varying_over(axes, (jax.tree.unflatten(output_tree, results), arrays))
