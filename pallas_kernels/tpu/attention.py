"""Paged attention over a ragged batch.

The grid walks tiles of tokens. A *piece* is the part of one sequence that lies in a tile. Its keys
stream past a block at a time, and each block is fetched once for all of the piece's tokens and
heads. The fetch of the next block, even the next piece's or the next tile's, is always in flight.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import softmax
from pallas_kernels.operands import Attention, Batch
from pallas_kernels.tpu import blocks
from pallas_kernels.tpu.attention_tiling import AttentionTiling, plan_attention
from pallas_kernels.tpu.launch import Chip, in_hbm, launch
from pallas_kernels.tpu.page_reader import PageReader
from pallas_kernels.tpu.pieces import in_vmem, load, store

_UNROLL = 8


class Piece(NamedTuple):
    """Rows `start` to `stop`, of which the last sees `keys`. Past the batch's end it has none."""

    sequence: Array
    start: Array
    stop: Array
    keys: Array


def paged_attention(job: Attention, chip: Chip) -> tuple[Array, Array | None]:
    tiling = plan_attention(job, chip)
    (tokens, heads, latent), tile = job.q[0].shape, tiling.tile

    def by_token(array: Any) -> Any:
        return blocks.along(array, 0, tile, lambda i, *_: i, rank=array.ndim)

    def kernel(layer: Any, *refs: Any) -> None:
        *batch, factors, (q, caches), out, (state, buffers, semaphores, cursor) = refs
        readers = list(map(PageReader, tiling.pages, caches, buffers, semaphores))
        plane = job.planes[0]
        index = jnp.clip(layer[0], 0, plane.num_layers - 1) if plane.stacked else 0
        first_page = index * plane.shape[0]
        scalars = [factors[i] for i in range(len(factors))]
        _Body(job, tiling, Batch(*batch), first_page, scalars, q, readers, state).run(cursor, *out)

    pages = list(zip(tiling.pages, job.planes, strict=True))
    return launch(
        kernel,
        name=f"mla_attention_t{tile}_k{tiling.block}",
        chip=chip,
        grid=(pl.cdiv(tokens, tile),),
        layer=job.layer,
        scalars=(job.batch.page_table.reshape(-1), *job.batch[1:], job.factors),
        inputs=(
            tuple(map(by_token, job.q)),
            [in_hbm(page.placement.view(plane.array)) for page, plane in pages],
        ),
        outputs=(
            by_token(job.q[0]),
            by_token(ShapeDtypeStruct((tokens, heads), jnp.float32)) if job.with_lse else None,
        ),
        scratch=(
            in_vmem(jax.eval_shape(lambda: softmax.start((tile, heads), latent))),
            [page.buffers(tiling.block_pages, plane.array.dtype) for page, plane in pages],
            [pltpu.SemaphoreType.DMA((2,)) for _ in pages],
            pltpu.SMEM((3,), jnp.int32),
        ),
    )


@dataclasses.dataclass(frozen=True)
class _Body:
    """One tile. `job` gives shapes alone."""

    job: Attention
    tiling: AttentionTiling
    batch: Batch
    first_page: Array | int
    factors: list[Array]
    q: tuple[Any, Any]
    readers: list[PageReader]
    state: softmax.Softmax

    def run(self, cursor: Any, out: Any, lse: Any) -> None:
        """`cursor` carries the next piece, and the buffer that it is being fetched into."""
        tile_stop = (pl.program_id(0) + 1) * self.tiling.tile

        @pl.when(pl.program_id(0) == 0)
        def _() -> None:
            cursor[0] = cursor[1] = cursor[2] = zero = jnp.int32(0)
            self.fetch(self.piece_from(zero, zero), zero, zero)

        store(self.state, softmax.start(self.state.sums.shape[:2], self.state.sums.shape[2]))
        piece, cursor[2] = lax.while_loop(
            lambda at: (at[0].keys > 0) & (at[0].start < tile_stop),
            lambda at: self.run_piece(*at),
            (self.piece_from(cursor[0], cursor[1]), cursor[2]),
        )
        cursor[0], cursor[1] = piece.sequence, piece.start

        state = load(self.state)
        store(out, softmax.result(state, self.factors).astype(out.dtype))
        if lse is not None:
            lse[...] = softmax.log_sum_exp(state).max(axis=2)

    def run_piece(self, piece: Piece, buffer: Array) -> tuple[Piece, Array]:
        following = self.piece_from(piece.sequence, piece.stop)
        last = lax.div(piece.keys - 1, self.tiling.block)

        def run_block(block: Array, buffer: Array) -> Array:
            ahead = jax.tree.map(functools.partial(jnp.where, block == last), following, piece)
            self.fetch(ahead, jnp.where(block == last, 0, block + 1), 1 - buffer)
            self.wait(piece, block, buffer)
            self.attend(piece, block, buffer)
            return 1 - buffer

        return following, lax.fori_loop(0, last + 1, run_block, buffer)

    def piece_from(self, sequence: Array, row: Array) -> Piece:
        """The first piece that starts at or after `row`, which lies in `sequence` or later."""
        _, kv_lens, cu_q_lens = self.batch
        last, tile = len(kv_lens) - 1, self.tiling.tile

        def is_spent(sequence: Array) -> Array:
            return (kv_lens[sequence] == 0) | (cu_q_lens[sequence + 1] <= row)

        sequence = lax.while_loop(lambda s: (s < last) & is_spent(s), lambda s: s + 1, sequence)
        start, end = jnp.maximum(row, cu_q_lens[sequence]), cu_q_lens[sequence + 1]
        stop = jnp.minimum(end, (lax.div(start, tile) + 1) * tile)
        keys = jnp.where(is_spent(sequence), 0, kv_lens[sequence] - (end - stop))
        return Piece(sequence, start, stop, keys)

    def fetch(self, piece: Piece, block: Array, buffer: Array) -> None:
        row = piece.sequence * self.job.batch.page_table.shape[1] + block * self.tiling.block_pages

        @_for_each_page(self._pages_in(piece, block))
        def _(position: Array) -> None:
            page = self.batch.page_table[row + position]
            page = self.first_page + jnp.clip(page, 0, self.job.planes[0].shape[0] - 1)
            for reader in self.readers:
                reader.copy(page, buffer, position).start()

    def wait(self, piece: Piece, block: Array, buffer: Array) -> None:
        @_for_each_page(self._pages_in(piece, block))
        def _(position: Array) -> None:
            for reader in self.readers:
                reader.copy(0, buffer, position).wait()

    def attend(self, piece: Piece, block: Array, buffer: Array) -> None:
        """A lone token takes products of its own size. Longer pieces go a strip at a time."""
        tiling, tile_start = self.tiling, pl.program_id(0) * self.tiling.tile
        start, stop = piece.start - tile_start, piece.stop - tile_start
        keys, used = self._keys_in(piece, block), self._pages_in(piece, block)

        def update(
            first: Array, count: int, position: Any, pages: int, masked: bool = True
        ) -> None:
            rows = pl.ds(first, count)
            token = first + lax.broadcasted_iota(jnp.int32, (count, self.q[0].shape[1], 1), 0)
            token, q, old = jax.tree.map(
                lambda a: a.reshape(-1, a.shape[2]), (token, *load((self.q, self.state), rows))
            )
            parts = [
                self.readers[part.plane].keys(buffer, position, pages, part.channels)
                for part in self.job.parts
            ]
            behind = block * tiling.block + position * tiling.page_size + (stop - 1 - token)
            new = softmax.attend(
                old, q, parts, piece.keys - behind if masked else None, self.factors
            )
            for ref, before, after in zip(self.state, old, new, strict=True):
                if count > 1:  # a strip may hold tokens of other sequences
                    after = jnp.where((token >= start) & (token < stop), after, before)
                ref[rows] = after.reshape(count, *ref.shape[1:])

        def run(count: int, pages: int) -> None:
            products = lax.div(used + pages - 1, pages)
            self._hide_unused(buffer, keys, products * pages)

            @pl.loop(lax.div(start, count), lax.div(stop - 1, count) + 1)
            def _(strip: Array) -> None:
                pl.loop(0, products)(lambda i: update(strip * count, count, i * pages, pages))

        is_lone = stop - start == 1
        is_full = is_lone & (keys == tiling.block)
        pl.when(is_full)(lambda: update(start, 1, 0, tiling.block_pages, masked=False))
        pl.when(is_lone & ~is_full)(lambda: run(1, tiling.lone_pages))
        if len(self.job.q[0]) > 1:
            pl.when(~is_lone)(lambda: run(tiling.strip, tiling.strip_pages))

    def _hide_unused(self, buffer: Array, keys: Array, pages: Array) -> None:
        """Only latents are summed. A rope key's garbage ends in a score, which is masked."""
        size, latents = self.tiling.page_size, self.readers[0]
        whole, rest = lax.div(keys, size), lax.rem(keys, size)
        pl.when(rest > 0)(lambda: latents.clear(buffer, whole, rest))
        pl.loop(whole + jnp.minimum(rest, 1), pages)(lambda at: latents.zero(buffer, at))

    def _keys_in(self, piece: Piece, block: Array) -> Array:
        return jnp.minimum(piece.keys - block * self.tiling.block, self.tiling.block)

    def _pages_in(self, piece: Piece, block: Array) -> Array:
        size = self.tiling.page_size
        return lax.div(self._keys_in(piece, block) + size - 1, size)


def _for_each_page(count: Array) -> Callable[[Callable[[Array], None]], None]:
    """A loop, mostly unrolled: a branch costs as much as issuing a DMA."""

    def run(action: Callable[[Array], None]) -> None:
        rounds = lax.div(count, _UNROLL)

        @pl.loop(0, rounds)
        def _(index: Array) -> None:
            for offset in range(_UNROLL):
                action(index * _UNROLL + offset)

        pl.loop(rounds * _UNROLL, count)(action)

    return run
