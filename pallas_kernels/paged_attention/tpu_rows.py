"""Fetches the rows of one cache array one by one, where its pages are too small to be tiles.

XLA then lays the pages along the sublanes, so that narrow rows of neighbouring pages share 32-bit
words. A DMA cannot take less than a row of words. So each key arrives with its neighbours, and is
shifted out of its words as it is read.

Nor can a DMA cut a row out of tiles that lie side by side. So the kernel gets a view of the same
bytes in which each row of words has leading axes of its own.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.tile_math import from_words
from pallas_kernels.common.tiling import require
from pallas_kernels.common.types import Dma, Ref, Span
from pallas_kernels.paged_attention.block import KeyBlock
from pallas_kernels.tpu.limits import LANES, SUBLANES, refuse_float16
from pallas_kernels.tpu.placement import by_tiles, physical_order, rows_per_word
from pallas_kernels.tpu.scalars import divide
from pallas_kernels.tpu.vmem import wait_for_all

# A page is fetched by a DMA for each token, and those are unrolled.
_LARGEST_PAGE = 16


class RowBuffers(NamedTuple):
    words: Ref  # from `word_buffers`
    shifts: Ref  # [2, keys, LANES]: the bit at which each key starts in its words


def by_word_rows(view: Array) -> Array:
    """`[groups, sublanes, width]` by its tiles, each of them cut into its rows of words."""
    tiles = by_tiles(view, SUBLANES)
    return tiles.reshape(*tiles.shape[:-2], -1, rows_per_word(view.dtype), LANES)


def word_row(view: Ref, group: Array | int, sublane: Array) -> Ref:
    """The words that hold a row, in a view `by_word_rows`."""
    tile, row = divide(sublane, SUBLANES)
    word, _ = divide(row, view.shape[-2])
    return view.at[group, tile, :, word]


def word_shift(sublane: Array, dtype: np.dtype) -> Array:
    """The bit at which a row starts in its words."""
    _, part = divide(sublane, rows_per_word(dtype))
    return part * (8 * dtype.itemsize)


def word_buffers(cache: CacheArray, keys: int) -> Ref:
    """Two buffers, with room for a `word_row` for each key."""
    dtype = cache.array.dtype
    return pltpu.VMEM((2, keys, cache.width // LANES, rows_per_word(dtype), LANES), dtype)


def load_words(buffers: Ref, buffer: Array, keys: Span) -> Array:
    """int32 `[keys, width]`, from `word_buffers`."""
    parts = (buffers[buffer, keys, tile].reshape(-1, LANES) for tile in range(buffers.shape[2]))
    return jnp.concatenate([pltpu.bitcast(part, jnp.int32) for part in parts], axis=1)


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
        require(
            cache.num_pages % SUBLANES == 0,
            f"with pages of {cache.page_size}, {cache.array.dtype} needs a multiple of "
            f"{SUBLANES} pages, not {cache.num_pages}",
        )
        return cls(cache)

    def view(self) -> Array:
        array = self.cache.array
        in_order = array.transpose(physical_order(array.shape, array.dtype))
        return by_word_rows(in_order.reshape(-1, self.cache.num_pages, self.cache.width))

    def buffers(self, pages: int) -> RowBuffers:
        keys = pages * self.cache.page_size
        return RowBuffers(word_buffers(self.cache, keys), pltpu.VMEM((2, keys, LANES), jnp.int32))


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Its methods are those of `PageReader`."""

    cache: CacheArray  # It gives only shapes.
    view: Ref
    buffers: RowBuffers
    semaphores: Ref
    first_token: Array | int  # where the layer starts along the view's first axis

    def start(self, page: Array, buffer: Array, position: Array) -> None:
        shift = jnp.full((1, LANES), word_shift(page, self.cache.array.dtype))
        for token in range(self.cache.page_size):
            key = position * self.cache.page_size + token
            self.buffers.shifts[buffer, pl.ds(key, 1)] = shift
            self._copy(self.first_token + token, page, buffer, key).start()

    def wait(self, buffer: Array, position: Array) -> None:
        for token in range(self.cache.page_size):
            self._copy(0, jnp.int32(0), buffer, position * self.cache.page_size + token).wait()

    def wait_for_block(self, buffer: Array) -> None:
        wait_for_all(self.buffers.words.at[buffer], self.semaphores.at[buffer])

    def clear(self, buffer: Array, position: Array, keep: Array | int) -> None:
        """Zeroes all but a page's first `keep` tokens."""
        words = self.buffers.words

        @pl.loop(position * self.cache.page_size + keep, (position + 1) * self.cache.page_size)
        def _for_each_key(key: Array) -> None:
            words[buffer, key] = jnp.zeros(words.shape[2:], words.dtype)

    def zero(self, buffer: Array, position: Array) -> None:
        self.clear(buffer, position, keep=0)

    def keys(self, buffer: Array, position: Array | int, pages: int, channels: slice) -> KeyBlock:
        first, dtype = jnp.int32(position * self.cache.page_size), self.cache.array.dtype
        keys = pl.ds(pl.multiple_of(first, LANES), pages * self.cache.page_size)
        words = load_words(self.buffers.words, buffer, keys)
        words >>= self.buffers.shifts[buffer, keys][:, :1]
        return KeyBlock(from_words(words, dtype)[:, channels])

    def _copy(self, token: Array | int, page: Array, buffer: Array, key: Array) -> Dma:
        return pltpu.make_async_copy(
            word_row(self.view, token, page),
            self.buffers.words.at[buffer, key],
            self.semaphores.at[buffer],
        )
