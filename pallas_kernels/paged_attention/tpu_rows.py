"""Fetches the rows of one cache array one by one, where its pages are too small to be tiles.

XLA then lays the pages along the sublanes, so that narrow rows of neighbouring pages share 32-bit
words. A DMA cannot take less than a row of words. So each key arrives with its neighbours, and is
shifted out of its words as it is read.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.tile_math import bits_dtype
from pallas_kernels.common.tiling import require
from pallas_kernels.common.types import Dma, Ref
from pallas_kernels.paged_attention.block import KeyBlock
from pallas_kernels.tpu.limits import LANES, refuse_float16
from pallas_kernels.tpu.placement import physical_order
from pallas_kernels.tpu.vmem import wait_for_all

# A page is fetched by a DMA for each token, and those are unrolled.
_LARGEST_PAGE = 16


class RowBuffers(NamedTuple):
    words: Ref  # [2, keys, width]
    shifts: Ref  # [2, keys, LANES]: the bit at which each key starts in its words


def as_words(view: Ref) -> Ref:
    return view if view.dtype == jnp.int32 else view.bitcast(jnp.int32)  # type: ignore[attr-defined]


def has_pages_on_sublanes(cache: CacheArray) -> bool:
    """Whether the array lies as `[layers and a page's tokens, pages, row]`."""
    *_, sublanes, lanes = physical_order(cache.array.shape, cache.array.dtype)
    has_row_on_lanes = cache.channel_axes == (lanes - cache.layer_axes,)
    is_small = cache.page_size <= _LARGEST_PAGE and cache.width % LANES == 0
    return sublanes == cache.layer_axes and has_row_on_lanes and is_small


@dataclasses.dataclass(frozen=True)
class SingleRows:
    """How an array that `has_pages_on_sublanes` is read. Its methods are those of `WholePages`."""

    cache: CacheArray

    @classmethod
    def of(cls, cache: CacheArray) -> "SingleRows":
        refuse_float16(cache)
        rows = cls(cache)
        require(
            cache.num_pages % rows.rows_per_word == 0,
            f"with pages of {cache.page_size}, {cache.array.dtype} needs a multiple of "
            f"{rows.rows_per_word} pages, not {cache.num_pages}",
        )
        return rows

    @property
    def rows_per_word(self) -> int:
        return 4 // self.cache.array.dtype.itemsize

    def view(self, interpret: bool) -> Array:
        array = self.cache.array
        in_order = array.transpose(physical_order(array.shape, array.dtype))
        view = in_order.reshape(-1, self.cache.num_pages, self.cache.width)
        # The interpreter cannot take a ref as words, so it is given the words themselves.
        return pltpu.bitcast(view, jnp.int32) if interpret else view

    def buffers(self, pages: int) -> RowBuffers:
        keys = pages * self.cache.page_size
        return RowBuffers(
            pltpu.VMEM((2, keys, self.cache.width), jnp.int32),
            pltpu.VMEM((2, keys, LANES), jnp.int32),
        )

    def reader(
        self, view: Ref, buffers: RowBuffers, semaphores: Ref, layer: Array | int
    ) -> "RowReader":
        return RowReader(self, as_words(view), buffers, semaphores, layer * self.cache.page_size)


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Its methods are those of `PageReader`."""

    rows: SingleRows
    words: Ref  # the view, as 32-bit words
    buffers: RowBuffers
    semaphores: Ref
    first_token: Array | int  # where the layer starts along the view's first axis

    def start(self, page: Array, buffer: Array, position: Array) -> None:
        word, part = lax.div(page, self.rows.rows_per_word), lax.rem(page, self.rows.rows_per_word)
        shift = jnp.full((1, LANES), part * (32 // self.rows.rows_per_word))
        for token in range(self._page_size):
            key = position * self._page_size + token
            self.buffers.shifts[buffer, pl.ds(key, 1)] = shift
            self._copy(self.first_token + token, word, buffer, key).start()

    def wait(self, buffer: Array, position: Array) -> None:
        for token in range(self._page_size):
            self._copy(0, 0, buffer, position * self._page_size + token).wait()

    def wait_for_block(self, buffer: Array) -> None:
        wait_for_all(self.buffers.words.at[buffer], self.semaphores.at[buffer])

    def clear(self, buffer: Array, position: Array, keep: Array | int) -> None:
        """Zeroes all but a page's first `keep` tokens."""
        zeros = jnp.zeros((1, self.rows.cache.width), jnp.int32)

        @pl.loop(position * self._page_size + keep, (position + 1) * self._page_size)
        def _for_each_key(key: Array) -> None:
            self.buffers.words[buffer, pl.ds(key, 1)] = zeros

    def zero(self, buffer: Array, position: Array) -> None:
        self.clear(buffer, position, keep=0)

    def keys(self, buffer: Array, position: Array | int, pages: int, channels: slice) -> KeyBlock:
        first, dtype = jnp.int32(position * self._page_size), self.rows.cache.array.dtype
        keys = pl.ds(pl.multiple_of(first, LANES), pages * self._page_size)
        words = self.buffers.words[buffer, keys] >> self.buffers.shifts[buffer, keys][:, :1]
        values = lax.bitcast_convert_type(words.astype(bits_dtype(dtype)), dtype)
        return KeyBlock(values[:, channels])

    @property
    def _page_size(self) -> int:
        return self.rows.cache.page_size

    def _copy(self, token: Array | int, word: Array | int, buffer: Array, key: Array) -> Dma:
        return pltpu.make_async_copy(
            self.words.at[token, pl.ds(word, 1)],
            self.buffers.words.at[buffer, pl.ds(key, 1)],
            self.semaphores.at[buffer],
        )
