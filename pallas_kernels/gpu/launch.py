"""How a kernel is launched or interpreted."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    interpret: bool,
    grid: tuple[int, ...],
    inputs: Any,
    outputs: Any = None,
    in_place: tuple[Array, ...] = (),
    cluster: int | None = None,
) -> tuple[Any, tuple[Array, ...]]:
    """Runs `kernel(block, inputs, outputs, *in_place)` on pytrees of refs to global memory.

    `block` has the grid's indices, the last varying fastest. With `cluster`, that many blocks run
    at each point of the grid, and a `Cluster` follows the indices. Returns the outputs and the
    arrays that were updated in place.
    """
    flat_inputs, input_tree = jax.tree.flatten(inputs)
    flat_outputs, output_tree = jax.tree.flatten(outputs)
    clustered = {"cluster": (cluster,), "cluster_names": ("part",)} if (cluster or 1) > 1 else {}

    def body(*refs: Any) -> None:
        # The hardware limits every axis of a grid but one to 65,535.
        index, block = lax.axis_index("block"), []
        for size in reversed(grid):
            block.insert(0, lax.rem(index, size))
            index = lax.div(index, size)
        first_output = len(flat_inputs) + len(in_place)
        operands = (
            jax.tree.unflatten(input_tree, refs[: len(flat_inputs)]),
            jax.tree.unflatten(output_tree, refs[first_output:]),
            *refs[len(flat_inputs) : first_output],
        )
        if not clustered:
            return kernel((*block, *[Cluster(None)] * (cluster is not None)), *operands)
        barrier = plgpu.ClusterBarrier(collective_axes=("part",))
        pl.run_scoped(lambda barrier: kernel((*block, Cluster(barrier)), *operands), barrier)

    updated = [jax.new_ref(array) for array in in_place]
    with jax.enable_x64(False):  # or Python numbers would become 64-bit
        results = pl.kernel(
            body,
            out_type=tuple(jax.ShapeDtypeStruct(out.shape, out.dtype) for out in flat_outputs),
            mesh=plgpu.Mesh(grid=(math.prod(grid),), grid_names=("block",), **clustered),
            compiler_params=plgpu.CompilerParams(),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else False,
            name=name,
        )(*flat_inputs, *updated)
    return jax.tree.unflatten(output_tree, results), tuple(map(jax.freeze, updated))


class Cluster:
    """Blocks that run at the same time, and so may wait for each other."""

    def __init__(self, barrier: Any) -> None:
        self._barrier = barrier
        self.part: Any = np.int32(0) if barrier is None else lax.axis_index("part")

    def meet(self) -> None:
        """What each block has finished storing by TMA, all may then load by TMA."""
        if self._barrier is not None:
            plgpu.barrier_arrive(self._barrier)
            plgpu.barrier_wait(self._barrier)


def one_layer(refs: Any, layer: Any) -> Any:
    """Stacked refs at the layer that the ref `layer` holds, or the nearest; as they are for None."""
    if layer is None or not jax.tree.leaves(refs):
        return refs
    last = len(jax.tree.leaves(refs)[0]) - 1
    index = lax.clamp(0, layer[0], last)
    return jax.tree.map(lambda ref: ref.at[index], refs)
