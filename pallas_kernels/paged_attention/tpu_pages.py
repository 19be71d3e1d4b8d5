"""Fetches whole pages of one cache array into VMEM, where each is a run of tiles in HBM."""

import dataclasses
import math
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.tile_math import from_words, to_words
from pallas_kernels.common.tiling import require
from pallas_kernels.common.types import Dma, Ref
from pallas_kernels.paged_attention.block import KeyBlock
from pallas_kernels.tpu.limits import LANES
from pallas_kernels.tpu.placement import Placement, place
from pallas_kernels.tpu.vmem import wait_for_all


def keep_first(rows: Ref, token: Array, keep: Array) -> None:
    """Zeroes the elements whose `token` is `keep` or more."""
    rows[...] = from_words(jnp.where(token < keep, to_words(rows[...]), 0), rows.dtype)


@dataclasses.dataclass(frozen=True)
class WholePages:
    """How an array is read: a page is a run of `groups` in its placement's view."""

    placement: Placement
    groups: int
    cache: CacheArray

    @classmethod
    def of(cls, cache: CacheArray) -> "WholePages":
        placement, array = place(cache, 1), cache.array
        groups, rest = divmod(placement.shape[0], cache.num_layers * cache.num_pages)
        require(
            rest == 0 and placement.positions_are_slots and placement.shape[2] % LANES == 0,
            f"a page of {array.dtype}{list(array.shape)} is not a run of whole tiles in memory. "
            'Use layout="packed", with its default packing',
        )
        return cls(placement, groups, cache)

    def view(self) -> Array:
        return self.placement.view(self.cache.array)

    def buffers(self, pages: int) -> Ref:
        (_, sublanes, lanes), dtype = self.placement.shape, self.cache.array.dtype
        if self.placement.tokens_on_lanes:
            return pltpu.VMEM((2, self.groups, sublanes, pages * lanes), dtype)
        return pltpu.VMEM((2, pages * self.groups, sublanes, lanes), dtype)


@dataclasses.dataclass(frozen=True)
class PageReader:
    """Its methods take one of the two buffers, and a page's position in it."""

    pages: WholePages
    view: Ref
    buffers: Ref
    semaphores: Ref  # one for each buffer
    first_page: Array | int

    def start(self, page: Array, buffer: Array, position: Array) -> None:
        self._copy(self.first_page + page, buffer, position).start()

    def wait(self, buffer: Array, position: Array) -> None:
        self._copy(0, buffer, position).wait()

    def wait_for_block(self, buffer: Array) -> None:
        """One wait for all pages of a full buffer."""
        wait_for_all(self.buffers.at[buffer], self.semaphores.at[buffer])

    def clear(self, buffer: Array, position: Array, keep: Array) -> None:
        """Zeroes all but a page's first `keep` tokens."""
        page = self._at(buffer, position)
        group, sublane, lane = (lax.broadcasted_iota(jnp.int32, page.shape, a) for a in range(3))
        token = lane if self.pages.placement.tokens_on_lanes else group * page.shape[1] + sublane
        keep_first(page, token, keep)

    def zero(self, buffer: Array, position: Array) -> None:
        page = self._at(buffer, position)
        page[...] = jnp.zeros(page.shape, page.dtype)

    def keys(self, buffer: Array, position: Array | int, pages: int, channels: slice) -> KeyBlock:
        block = self._at(buffer, position, pages)
        flat = block[...].reshape(math.prod(block.shape[:2]), -1)
        if self.pages.placement.tokens_on_lanes:
            return KeyBlock(flat[channels], token_axis=1)
        return KeyBlock(flat[:, channels])

    def _copy(self, page: Array | int, buffer: Array, position: Array) -> Dma:
        source = self.view.at[pl.ds(page * self.pages.groups, self.pages.groups)]
        return pltpu.make_async_copy(source, self._at(buffer, position), self.semaphores.at[buffer])

    def _at(self, buffer: Array, position: Array | int, count: int = 1) -> Ref:
        groups, tokens = self.pages.groups, self.pages.cache.page_size
        if self.pages.placement.tokens_on_lanes:
            start = pl.multiple_of(cast(Array, position * tokens), tokens)
            return self.buffers.at[buffer, :, :, pl.ds(start, count * tokens)]
        return self.buffers.at[buffer, pl.ds(position * groups, count * groups)]
