"""Partition specs for a projection. Axes count from the end, since layers may be stacked."""

import dataclasses
from typing import TypeVar, cast

import jax
from jax import Array, P

from mla_jax.quant.codes import host_x_scale
from mla_jax.runtime.mesh import MeshAxes, Split, by_token, divide, whole
from mla_jax.runtime.types import MeshAxis, Scale, Tensor
from pallas_kernels.common.operands import Projection

# Specs keep the type of the tree that they are for, with a `PartitionSpec` in each array's place.
Tree = TypeVar("Tree")


def replicated(arrays: Tree) -> Tree:
    return jax.tree.map(lambda _: P(), arrays)


def along(arrays: Tree, axis: int, mesh_axis: MeshAxis) -> Tree:
    """Splits one axis of each array. `axis` is negative."""
    return jax.tree.map(lambda array: P(*[None] * (array.ndim + axis), mesh_axis), arrays)


def by_output(projection: Projection, mesh_axis: MeshAxis) -> Projection:
    return dataclasses.replace(
        along(projection.vectors, -1, mesh_axis),
        weight=along(projection.weight, -2, mesh_axis),
        quantizer=replicated(projection.quantizer),
    )


def by_input(projection: Projection, mesh_axis: MeshAxis) -> Projection:
    return dataclasses.replace(
        replicated(projection),
        weight=along(projection.weight, -1, mesh_axis),
        block_scale=along(projection.block_scale, -2, mesh_axis),
    )


def like_matrix(projection: Projection, spec: P) -> Projection:
    """The matrix has `spec`, and the vectors follow its outputs."""
    return dataclasses.replace(by_output(projection, spec[0]), weight=cast(Array, spec))


def split_projection(axes: MeshAxes, projection: Projection) -> Split:
    """Splits the output channels along `heads`."""
    divide(axes, axes.heads, projection.fan_out, f"projection has {projection.fan_out} outputs")
    return Split("projection", projection, by_output(projection, axes.heads))


def split_x(axes: MeshAxes, x: Tensor, x_scale: Scale | None) -> list[Split]:
    """A projection's input, and the scales of its codes if it has any."""
    scale = host_x_scale(x, x_scale)
    is_one = scale is None or scale.ndim == 0
    scales = whole("x_scale", scale) if is_one else by_token(axes, "x_scale", scale)
    return [by_token(axes, "x", x), scales]
