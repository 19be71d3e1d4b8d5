"""Partition specs for the record of an op's results, in which they take the arrays' places."""

from typing import cast

from jax import Array, P

from mla_jax.runtime.partitioning import specs_of
from mla_jax.runtime.types import MeshAxis


def spec_field(*axes: MeshAxis) -> Array:
    """`P(*axes)`, with the type of the field that it stands for."""
    return cast(Array, P(*axes))


def leading_spec(array: Array, axes: int = 1) -> Array:
    """For a result whose first `axes` are split as those of `array` are."""
    return spec_field(*specs_of(array)[:axes])
