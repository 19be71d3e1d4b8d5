"""Fetches a block of a sequence's pages into VMEM, from inside a kernel."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.operands import Plane, Unsupported
from pallas_kernels.softmax import Keys
from pallas_kernels.tile_math import bits_dtype
from pallas_kernels.tpu.launch import LANES
from pallas_kernels.tpu.placement import Placement, place
from pallas_kernels.tpu.row_writer import to_words


@dataclasses.dataclass(frozen=True)
class PageShape:
    """One page of a plane, as a run of groups in its placement's view."""

    placement: Placement
    groups: int
    tokens: int

    def buffers(self, pages: int, dtype: Any) -> Any:
        """Two blocks of `pages`: one is filled while the other is read."""
        _, sublanes, lanes = self.placement.shape
        if self.placement.tokens_on_lanes:
            return pltpu.VMEM((2, self.groups, sublanes, pages * lanes), dtype)
        return pltpu.VMEM((2, pages * self.groups, sublanes, lanes), dtype)


def page_shape(plane: Plane) -> PageShape:
    placement, array = place(plane, 1), plane.array
    groups, rest = divmod(placement.shape[0], plane.num_layers * plane.shape[0])
    if rest or not placement.positions_are_slots or placement.shape[2] % LANES:
        raise Unsupported(
            f"a page of {array.dtype}{list(array.shape)} is not a run of whole tiles in memory; "
            'layout="packed" always is'
        )
    return PageShape(placement, groups, plane.page_size)


@dataclasses.dataclass(frozen=True)
class PageReader:
    shape: PageShape
    cache: Any
    buffers: Any
    semaphores: Any  # one for each buffer

    def copy(self, page: Array | int, buffer: Array, position: Array) -> Any:
        """The DMA of the cache's `page`, counted over all layers, to a position in a block."""
        source = self.cache.at[pl.ds(page * self.shape.groups, self.shape.groups)]
        return pltpu.make_async_copy(
            source, self._pages(buffer, position), self.semaphores.at[buffer]
        )

    def clear(self, buffer: Array, position: Array, keep: Array) -> None:
        """Zeroes all but a page's first `keep` tokens: a weight of zero would not hide a NaN."""
        page = self._pages(buffer, position)
        group, sublane, lane = (lax.broadcasted_iota(jnp.int32, page.shape, a) for a in range(3))
        token = lane if self.shape.placement.tokens_on_lanes else group * page.shape[1] + sublane
        words = jnp.where(token < keep, to_words(page[...]), 0)
        page[...] = lax.bitcast_convert_type(words.astype(bits_dtype(page.dtype)), page.dtype)

    def zero(self, buffer: Array, position: Array) -> None:
        page = self._pages(buffer, position)
        page[...] = jnp.zeros(page.shape, page.dtype)

    def keys(self, buffer: Array, position: Array | int, pages: int, channels: slice) -> Keys:
        block = self._pages(buffer, position, pages)
        flat = block[...].reshape(math.prod(block.shape[:2]), -1)
        if self.shape.placement.tokens_on_lanes:
            return Keys(flat[channels], token_axis=1)
        return Keys(flat[:, channels])

    def _pages(self, buffer: Array, position: Any, count: int = 1) -> Any:
        groups, tokens = self.shape.groups, self.shape.tokens
        if self.shape.placement.tokens_on_lanes:
            lanes = pl.ds(pl.multiple_of(position * tokens, tokens), count * tokens)
            return self.buffers.at[buffer, :, :, lanes]
        return self.buffers.at[buffer, pl.ds(position * groups, count * groups)]
