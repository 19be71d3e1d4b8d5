"""The key source on a TPU: fetches a sequence's keys into VMEM, a block of pages at a time.

There are two buffers, so that one is filled while the other is read.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import Ref
from pallas_kernels.paged_attention import tpu_rows
from pallas_kernels.paged_attention.block import KeyBlock
from pallas_kernels.paged_attention.operands import PagedKeys
from pallas_kernels.paged_attention.tpu_pages import PageReader, WholePages
from pallas_kernels.paged_attention.tpu_rows import RowBuffers, RowReader, SingleRows
from pallas_kernels.paged_attention.tpu_table import PageTable

_UNROLL = 8


class Reader(Protocol):
    """It has the buffers of one of the cache's arrays."""

    def keys(
        self, buffer: Array, position: Array | int, pages: int, channels: slice, /
    ) -> KeyBlock: ...


OwnReader = TypeVar("OwnReader", bound=Reader, covariant=True)


class KeyScratch(NamedTuple):
    """Each list has an entry for each of the cache's arrays."""

    buffers: list[Ref | RowBuffers]
    semaphores: list[Ref]


def way_to_read(cache: CacheArray) -> WholePages | SingleRows:
    """Raises `Unsupported` if there is none."""
    return SingleRows.of(cache) if tpu_rows.has_pages_on_sublanes(cache) else WholePages.of(cache)


@dataclasses.dataclass(frozen=True)
class KeySource(abc.ABC, Generic[OwnReader]):
    """Its methods take the `length` of a sequence: how many of its keys are wanted."""

    keys: PagedKeys  # It gives only shapes.
    block_pages: int
    readers: Sequence[OwnReader]
    table: PageTable

    @abc.abstractmethod
    def fetch(self, first_entry: Array, length: Array, block: Array, buffer: Array) -> None:
        """Starts a block's DMAs. With a `length` of 0 there are none."""

    @abc.abstractmethod
    def wait(self, length: Array, block: Array, buffer: Array) -> None: ...

    @abc.abstractmethod
    def hide_unused(self, buffer: Array, keys: Array, pages: Array) -> None:
        """Zeroes the latents in the buffer's first `pages`, past its first `keys`.

        A weight of zero would not hide a NaN in them. A rope key's garbage ends only in a score,
        which is masked.
        """

    @property
    def page_size(self) -> int:
        return self.keys.page_size

    @property
    def block_keys(self) -> int:
        return self.block_pages * self.page_size

    def keys_in(self, length: Array, block: Array) -> Array:
        return jnp.minimum(length - block * self.block_keys, self.block_keys)

    def pages_in(self, length: Array, block: Array) -> Array:
        return lax.div(self.keys_in(length, block) + self.page_size - 1, self.page_size)

    def first_entry(self, sequence: Array, block: Array) -> Array:
        """Where a block's pages are listed in the flat table."""
        return sequence * self.keys.pages_per_sequence + block * self.block_pages

    def read(
        self, buffer: Array, position: Array | int, pages: int, dtype: np.dtype
    ) -> list[KeyBlock]:
        """The fields of some of a buffer's pages. Rows with their own scales become `dtype`."""
        fields, scaled_row = self.keys.fields, self.keys.scaled_row
        if scaled_row is None:
            return [self.readers[f.array].keys(buffer, position, pages, f.channels) for f in fields]
        rows = self.readers[0].keys(buffer, position, pages, slice(None)).values
        return [KeyBlock(field.astype(dtype)) for field in scaled_row.unpack(rows)[: len(fields)]]


@dataclasses.dataclass(frozen=True)
class PagedSource(KeySource[PageReader | RowReader]):
    """For a table that lists pages."""

    @staticmethod
    def inputs(keys: PagedKeys) -> list[Array]:
        return [way_to_read(cache).view() for cache in keys.arrays]

    @staticmethod
    def scratch(keys: PagedKeys, block_pages: int) -> KeyScratch:
        return KeyScratch(
            [way_to_read(cache).buffers(block_pages) for cache in keys.arrays],
            [pltpu.SemaphoreType.DMA((2,)) for _ in keys.arrays],
        )

    @classmethod
    def of(
        cls,
        keys: PagedKeys,
        block_pages: int,
        views: list[Ref],
        table: PageTable,
        layer: LayerIndex[Ref] | None,
        scratch: KeyScratch,
    ) -> Self:
        number = keys.arrays[0].layer_number(layer)
        readers: list[PageReader | RowReader] = []
        for cache, view, buffers, done in zip(
            keys.arrays, views, scratch.buffers, scratch.semaphores, strict=True
        ):
            if isinstance(buffers, RowBuffers):
                readers.append(RowReader(cache, view, buffers, done, number * cache.page_size))
            else:
                pages = WholePages.of(cache)
                readers.append(PageReader(pages, view, buffers, done, number * cache.num_pages))
        return cls(keys, block_pages, readers, table)

    def fetch(self, first_entry: Array, length: Array, block: Array, buffer: Array) -> None:
        entries, first = self.table.reach(first_entry, self.block_pages)

        def start(position: Array) -> None:
            self.start_page(self.keys.nearest_page(entries[first + position]), buffer, position)

        _for_each_page(self.pages_in(length, block), start)

    def wait(self, length: Array, block: Array, buffer: Array) -> None:
        _for_each_page(self.pages_in(length, block), lambda at: self.wait_for_page(buffer, at))

    def start_page(self, page: Array, buffer: Array, position: Array) -> None:
        for reader in self.readers:
            reader.start(page, buffer, position)

    def wait_for_page(self, buffer: Array, position: Array) -> None:
        for reader in self.readers:
            reader.wait(buffer, position)

    def hide_unused(self, buffer: Array, keys: Array, pages: Array) -> None:
        latents = self.readers[0]
        whole, rest = lax.div(keys, self.page_size), lax.rem(keys, self.page_size)
        run_if(rest > 0, latents.clear, buffer, whole, rest)
        pl.loop(whole + jnp.minimum(rest, 1), pages)(lambda at: latents.zero(buffer, at))


def _for_each_page(count: Array, action: Callable[[Array], None]) -> None:
    """The loop is mostly unrolled, since a branch costs as much as issuing a DMA."""
    rounds = lax.div(count, _UNROLL)

    @pl.loop(0, rounds)
    def _unrolled(index: Array) -> None:
        for offset in range(_UNROLL):
            action(index * _UNROLL + offset)

    pl.loop(rounds * _UNROLL, count)(action)
