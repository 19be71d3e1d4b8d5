"""The walk over a ragged batch on a TPU.

The grid walks tiles of tokens. A *piece* is the part of one sequence that lies in a tile. Its keys
stream past a block at a time, and each block is fetched once for all of the piece's tokens and
heads. The fetch of the next block, even the next piece's or the next tile's, is always in flight.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.types import Ref
from pallas_kernels.paged_attention.tpu_keys import KeySource, Reader
from pallas_kernels.paged_attention.tpu_table import WindowScratch


class Piece(NamedTuple):
    """Tokens `start` to `stop`, of which the last sees `keys`. Past the batch's end it has none."""

    sequence: Array
    start: Array
    stop: Array
    keys: Array
    first_page: Array | None = None  # Under a sliding window, its keys count from this page.

    def rows_in_tile(self, block_q: int) -> tuple[Array, Array]:
        tile_start = pl.program_id(0) * block_q
        return self.start - tile_start, self.stop - tile_start


# It takes a piece, the number of a block of its keys, and the buffer that the block has arrived in.
Visit = Callable[[Piece, Array, Array], None]


class WalkScratch(NamedTuple):
    table_window: WindowScratch | None
    # It carries the next piece's sequence and start, and its buffer, from one tile to the next.
    cursor: Ref

    @classmethod
    def of(cls, window: int | None) -> "WalkScratch":
        table_window = None
        if window is not None:
            entries, start = pltpu.SMEM((window,), jnp.int32), pltpu.SMEM((1,), jnp.int32)
            table_window = WindowScratch(entries, start, pltpu.SemaphoreType.DMA(()))
        return cls(table_window, pltpu.SMEM((3,), jnp.int32))


@dataclasses.dataclass(frozen=True)
class Walk:
    block_q: int
    source: KeySource[Reader]
    mask: RaggedMask[Ref]
    cursor: Ref

    def run_tile(self, prepare: Callable[[], None], visit: Visit) -> None:
        """`prepare` runs first, while the tile's first block is on its way."""
        tile_stop, cursor = (pl.program_id(0) + 1) * self.block_q, self.cursor

        @pl.when(pl.program_id(0) == 0)
        def _start_first_fetch() -> None:
            cursor[0] = cursor[1] = cursor[2] = zero = jnp.int32(0)
            self.source.table.begin()
            first = self._piece_from(zero, zero)
            self._fetch(first, block=zero, buffer=zero)

        prepare()
        piece, cursor[2] = lax.while_loop(
            lambda at: (at[0].keys > 0) & (at[0].start < tile_stop),
            lambda at: self._run_piece(visit, *at),
            (self._piece_from(cursor[0], cursor[1]), cursor[2]),
        )
        cursor[0], cursor[1] = piece.sequence, piece.start

    def _run_piece(self, visit: Visit, piece: Piece, buffer: Array) -> tuple[Piece, Array]:
        """Returns the following piece, and the buffer that its first block is arriving in."""
        following = self._piece_from(piece.sequence, piece.stop)
        last = lax.div(piece.keys - 1, self.source.block_keys)

        def run_block(block: Array, buffer: Array) -> Array:
            ahead = jax.tree.map(functools.partial(jnp.where, block == last), following, piece)
            next_block = jnp.where(block == last, 0, block + 1)
            self._fetch(ahead, next_block, 1 - buffer)
            self.source.wait(piece.keys, block, buffer)
            visit(piece, block, buffer)
            return 1 - buffer

        return following, lax.fori_loop(0, last + 1, run_block, buffer)

    def _fetch(self, piece: Piece, block: Array, buffer: Array) -> None:
        first_entry = self.source.first_entry(piece.sequence, block)
        if piece.first_page is not None:
            first_entry += piece.first_page
        self.source.fetch(first_entry, piece.keys, block, buffer)

    def _piece_from(self, sequence: Array, row: Array) -> Piece:
        """The first piece that starts at or after `row`, which lies in `sequence` or later."""
        kv_lens, cu_q_lens = self.mask.kv_lens, self.mask.cu_q_lens
        last, block_q = len(kv_lens) - 1, self.block_q

        def is_spent(sequence: Array) -> Array:
            return (kv_lens[sequence] == 0) | (cu_q_lens[sequence + 1] <= row)

        sequence = lax.while_loop(lambda s: (s < last) & is_spent(s), lambda s: s + 1, sequence)
        start, end = jnp.maximum(row, cu_q_lens[sequence]), cu_q_lens[sequence + 1]
        stop = jnp.minimum(end, (lax.div(start, block_q) + 1) * block_q)
        keys = jnp.where(is_spent(sequence), 0, self.mask.visible_keys(sequence, stop))
        if self.mask.sliding_window is None:
            return Piece(sequence, start, stop, keys)
        page_size = self.source.page_size
        skipped = self.mask.skipped_keys(keys, jnp.maximum(stop - start, 1), page_size)
        return Piece(sequence, start, stop, keys - skipped, lax.div(skipped, page_size))
