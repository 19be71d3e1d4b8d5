"""One array of a paged cache, in any layout."""

import math
from typing import NamedTuple

import chex
from jax import Array

from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf


@record
class CacheArray:
    """An array, and where a slot's channels lie in it.

    Axes are numbered within one layer. Axis 0 counts pages and `token_axes` a page's tokens. The
    other axes, in order, spell out a token's row.
    """

    array: Array
    token_axes: tuple[int, ...] = static()
    stacked: bool = static(default=False)

    @property
    def layer_axes(self) -> int:
        """How many axes come ahead of one layer's."""
        return 1 if self.stacked else 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one layer."""
        return self.array.shape[self.layer_axes :]

    @property
    def slot_axes(self) -> tuple[int, ...]:
        return (0, *self.token_axes)

    @property
    def channel_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.slot_axes)

    def sizes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    @property
    def num_layers(self) -> int:
        return self.array.shape[0] if self.stacked else 1

    @property
    def num_pages(self) -> int:
        return self.shape[0]

    @property
    def num_slots(self) -> int:
        return math.prod(self.sizes(self.slot_axes))

    @property
    def page_size(self) -> int:
        return math.prod(self.sizes(self.token_axes))

    @property
    def width(self) -> int:
        return math.prod(self.sizes(self.channel_axes))

    def coordinates(self, slots: Array) -> dict[int, Array]:
        """Each slot's index along each slot axis."""
        found = {}
        for axis in reversed(self.token_axes):
            slots, found[axis] = slots // self.shape[axis], slots % self.shape[axis]
        return {0: slots, **found}

    def holds(self, slots: Array, layer: LayerIndex[Leaf] | None) -> Array:
        """Which slots exist. None does in a missing layer, even if only the weights are stacked."""
        inside = (slots >= 0) & (slots < self.num_slots)
        return inside if layer is None else inside & layer.exists()

    def layer_number(self, layer: LayerIndex[Leaf] | None) -> Array | int:
        """Which of this array's layers a call is for."""
        return layer.nearest() if self.stacked and layer is not None else 0

    def check(self, layer: LayerIndex[Leaf] | None) -> None:
        if layer is not None:
            layer.check()
        if self.stacked:
            assert layer is not None
            chex.assert_axis_dimension(self.array, 0, layer.num_layers)


class FieldPlace(NamedTuple):
    """Where one field of a row, such as the latent, lies among a cache's arrays."""

    array: int
    start: int
    width: int

    @property
    def channels(self) -> slice:
        return slice(self.start, self.start + self.width)
