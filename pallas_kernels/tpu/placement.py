"""How a cache array lies in HBM, and a view of it that a kernel can update in place.

XLA picks an array's physical axis order from its shape, and copies the whole array for a kernel
that wants another. So the kernels take the order as they find it, through a transpose and a
reshape that cost nothing, and meet just two cases: tokens on sublanes, or tokens on lanes.
"""

import dataclasses
import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Unsupported
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.tpu.limits import LANES, SUBLANES


def rows_per_word(dtype: np.dtype) -> int:
    """A TPU packs neighbouring rows of a narrow type into 32-bit words."""
    return 4 // dtype.itemsize


def physical_order(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """XLA's axis order, major to minor: the two tiled axes are those that waste least padding."""

    def padded_size(tiled: tuple[int, ...]) -> int:
        lanes, sublanes = (shape[axis] for axis in tiled)
        tile_rows = min(max(pl.next_power_of_2(sublanes), rows_per_word(dtype)), SUBLANES)
        others = math.prod(shape) // (lanes * sublanes)
        return others * round_up(lanes, LANES) * round_up(sublanes, tile_rows)

    later_axes_first = itertools.permutations(reversed(range(len(shape))), 2)
    minor, second = min(later_axes_first, key=padded_size)
    return (*(axis for axis in range(len(shape)) if axis not in (minor, second)), second, minor)


def by_tiles(array: Array, height: int) -> Array:
    """`[..., rows, width]` as `[..., rows / height, width / LANES, height, LANES]`.

    That is the order in memory of an array whose tiles have this height.
    """
    *major, rows, width = array.shape
    return array.reshape(*major, rows // height, height, width // LANES, LANES).swapaxes(-3, -2)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A cache array seen as `[groups, sublanes, lanes]`, and the unit of it that one DMA moves.

    A *position* counts along the token direction of that view, over all layers.
    """

    order: tuple[int, ...]  # the physical order of all axes, the layer axis included
    shape: tuple[int, int, int]
    unit: tuple[int, int, int]
    tokens_on_lanes: bool
    # These channel axes lie outside the lanes, so a token's row takes several positions.
    outer_channel_axes: tuple[int, ...] = ()
    positions_are_slots: bool = True

    @property
    def unit_length(self) -> int:
        """The number of positions in a unit."""
        return self.unit[2] if self.tokens_on_lanes else self.unit[0] * self.unit[1]

    @property
    def width(self) -> int:
        """The number of channels at a position."""
        return math.prod(self.unit) // self.unit_length

    def view(self, array: Array) -> Array:
        return array.transpose(self.order).reshape(self.shape)

    def restore(self, view: Array, shape: tuple[int, ...]) -> Array:
        return view.reshape([shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


def place(cache: CacheArray, unit_rows: int) -> Placement:
    """Units hold about `unit_rows` positions where tokens are on sublanes, else 128."""
    array = cache.array
    if array.dtype == jnp.float16:
        raise Unsupported("Mosaic takes no float16 cache")
    order = physical_order(array.shape, array.dtype)
    *major, sublanes, lanes = (array.shape[axis] for axis in order)
    shape = (math.prod(major), sublanes, lanes)
    lane_axis = order[-1] - cache.layer_axes
    # Axes of size one lie anywhere, and the layer axis is -1.
    axes = [axis - cache.layer_axes for axis in order if array.shape[axis] > 1]

    def lie_as(*expected: int) -> bool:
        return axes == [axis for axis in (-1, *expected) if axis in axes]

    if lane_axis in cache.channel_axes and -1 not in axes[1:]:
        unit = _row_unit(shape, unit_rows)
        outer = tuple(axis for axis in cache.channel_axes if axis != lane_axis)
        if unit is not None:
            return Placement(order, shape, unit, False, outer, lie_as(*cache.slot_axes, lane_axis))
    if cache.token_axes == (lane_axis,) and lie_as(0, *cache.channel_axes, lane_axis):
        whole_tiles = lanes % LANES == 0 or lanes < LANES
        if whole_tiles and sublanes % SUBLANES == 0 and cache.width % sublanes == 0:
            unit = (cache.width // sublanes, sublanes, min(lanes, LANES))
            return Placement(order, shape, unit, True)
    raise Unsupported(
        f"XLA lays {array.dtype}{list(array.shape)} out in axis order {list(order)}, "
        "where one token cannot be updated in place"
    )


def _row_unit(shape: tuple[int, int, int], rows: int) -> tuple[int, int, int] | None:
    groups, sublanes, lanes = shape
    if sublanes <= rows:
        return math.gcd(groups, rows // sublanes), sublanes, lanes
    if sublanes % SUBLANES == 0 and lanes % LANES == 0:
        return 1, math.gcd(sublanes, round_up(rows, SUBLANES)), lanes
    # A DMA cannot take part of a group that is not made of whole tiles.
    return (1, sublanes, lanes) if sublanes <= LANES else None


def to_positions(
    cache: CacheArray, placement: Placement, rows: Array, slots: Array
) -> tuple[Array, Array]:
    """Cuts each row into the pieces that lie on lanes, with each piece's position in its layer."""
    if placement.positions_are_slots:
        return rows, slots
    outer = placement.outer_channel_axes
    *counted, lane_axis = (axis - cache.layer_axes for axis in placement.order)
    pieces = np.indices(cache.sizes(outer), np.int32).reshape(len(outer), -1 if outer else 1)
    index = {axis: at[None, :] for axis, at in cache.coordinates(slots).items()}
    index |= {axis: jnp.asarray(at[:, None]) for axis, at in zip(outer, pieces, strict=True)}
    positions = jnp.zeros((1, 1), jnp.int32)
    for axis in counted:
        if axis >= 0:
            positions = positions * cache.shape[axis] + index[axis]
    positions = jnp.where((slots >= 0) & (slots < cache.num_slots), positions, -1)

    rows = rows.reshape(len(rows), *cache.sizes(cache.channel_axes))
    axes = [1 + cache.channel_axes.index(axis) for axis in (*outer, lane_axis)]
    # The pieces go in physical order, so that consecutive positions stay next to each other.
    if len(outer) == 1 and counted[-1] == outer[0]:
        return rows.transpose(0, *axes).reshape(-1, placement.width), positions.T.reshape(-1)
    rows = rows.transpose(*axes[:-1], 0, axes[-1])
    return rows.reshape(-1, placement.width), positions.reshape(-1)
