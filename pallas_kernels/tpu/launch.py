"""How a TPU kernel is launched or interpreted."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import jax
from jax import Array

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.common.varying import MeshAxes, result_type, varying_axes
from pallas_kernels.tpu.limits import SUBLANES


@dataclasses.dataclass(frozen=True)
class Blocked:
    """An operand or a result's shape, with the block of it that each grid step sees."""

    value: Array
    spec: pl.BlockSpec
    varying: MeshAxes | None = None  # a result's mesh axes, if not those of all operands


def in_hbm(value: Array) -> Blocked:
    """Leaves an array where it is, for the kernel's own DMAs."""
    return Blocked(value, pl.BlockSpec(memory_space=pltpu.HBM))


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    device: Device,
    grid: tuple[int, ...],
    inputs: Sequence[object],
    outputs: Sequence[object],
    scratch: Sequence[object] = (),
    layer: LayerIndex | None = None,
    scalars: Sequence[object] = (),
    in_place: Array | None = None,
    parallel_axes: int = 0,
    checks_bounds: bool = True,
) -> list[Array]:
    """Runs `kernel(layer, *scalars, *inputs, *outputs, *scratch)`. Returns the outputs' leaves.

    Each input and output is a pytree of `Blocked`, and the kernel gets the same of refs. Index maps
    get the grid indices, then `layer` (None if not given) and `scalars`, which lie in SMEM. The
    output that holds the array `in_place` aliases it. Write the others with `vmem.store`, since
    their refs may be regrouped. A kernel whose pace is set by issuing DMAs, all within bounds,
    turns `checks_bounds` off.
    """
    flat_inputs, input_tree = jax.tree.flatten(inputs)
    wanted, output_tree = jax.tree.flatten(outputs)
    flat_outputs = [out if out.value is in_place else _keep_short_tiles(out) for out in wanted]
    flat_scratch, scratch_tree = jax.tree.flatten(scratch)
    prefetched = (layer, *scalars)
    operands = [*prefetched, *(_operand(blocked, device) for blocked in flat_inputs)]
    aliases = {}
    if in_place is not None:
        target = next(i for i, out in enumerate(wanted) if out.value is in_place)
        aliases[len(jax.tree.leaves(prefetched)) + len(flat_inputs)] = target
        flat_inputs.append(in_hbm(in_place))
        operands.append(in_place)

    def body(*refs: Ref) -> None:
        first_output = len(operands)
        first_scratch = first_output + len(flat_outputs)
        kernel(
            *refs[: len(prefetched)],
            *jax.tree.unflatten(input_tree, refs[len(prefetched) : first_output - len(aliases)]),
            *jax.tree.unflatten(output_tree, refs[first_output:first_scratch]),
            *jax.tree.unflatten(scratch_tree, refs[first_scratch:]),
        )

    every_axis = varying_axes(operands)
    semantics = [pltpu.PARALLEL if i < parallel_axes else pltpu.ARBITRARY for i in range(len(grid))]
    # Mosaic has no 64-bit types, which Python numbers would become in x64 mode.
    with jax.enable_x64(False):
        results = pl.pallas_call(
            body,
            out_shape=[
                result_type(out.value, every_axis if given.varying is None else given.varying)
                for out, given in zip(flat_outputs, wanted, strict=True)
            ],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(prefetched),
                grid=grid,
                in_specs=[blocked.spec for blocked in flat_inputs],
                out_specs=[blocked.spec for blocked in flat_outputs],
                scratch_shapes=flat_scratch,
            ),
            input_output_aliases=aliases,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics,
                vmem_limit_bytes=device.on_chip_bytes,
                disable_bounds_checks=not checks_bounds,
            ),
            interpret=pltpu.InterpretParams(detect_races=True) if device.interpret else False,
            name=name,
        )(*operands)
    return [result.reshape(out.value.shape) for result, out in zip(results, wanted, strict=True)]


def _operand(blocked: Blocked, device: Device) -> Array:
    """Holds an operand in HBM. XLA would copy some weights to VMEM ahead of the kernel."""
    # v7x keeps single values in a memory of its own, and refuses to be told otherwise.
    if device.interpret or blocked.value.size == 1:
        return blocked.value
    return pltpu.with_memory_space_constraint(blocked.value, pltpu.HBM)


def _keep_short_tiles(out: Blocked) -> Blocked:
    """Splits the sublane axis into groups of 8, which holds a result's tiles to that height.

    XLA gives 8-bit results tiles of 32 rows, and on v7x it then gives the same kernel's 16-bit
    results 16. It would copy those back to 8, and a block of 8 heads would not fit either.
    """
    *major, rows, width = out.value.shape
    block, index_map = cast(tuple[int, ...], out.spec.block_shape), out.spec.index_map
    tall = 32 // out.value.dtype.itemsize
    if tall == SUBLANES or rows % tall or (tall == 32 and block[-2] % tall == 0):
        return out

    def grouped_index(*step: object) -> tuple[Array | int, ...]:
        assert index_map is not None
        *at, lane_block = index_map(*step)
        return *at, 0, lane_block

    return Blocked(
        placeholder((*major, rows // SUBLANES, SUBLANES, width), out.value.dtype),
        pl.BlockSpec((*block[:-2], block[-2] // SUBLANES, SUBLANES, block[-1]), grouped_index),
    )
