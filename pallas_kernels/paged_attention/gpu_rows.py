"""Fills the ring of keys a row at a time: gathered rows, and those with their own scales.

Hopper's TMA cannot gather, so each thread fetches runs of a few rows by their slots.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.scaled_rows import FP8, TILE_CHANNELS
from pallas_kernels.common.scaled_vectors import SCALE_BYTES, VECTOR_TILE, ScaledVector, ScalePages
from pallas_kernels.common.tile_math import F32, power_of_two
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.launch import Block
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import by_lines, full, store
from pallas_kernels.gpu.roles import Role, Stages, State
from pallas_kernels.gpu.widening import widen
from pallas_kernels.paged_attention.gpu_keys import KeySource, tile_channels
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS
from pallas_kernels.paged_attention.gpu_tiling import STAGES

_RUN = 8  # the channels that a thread holds side by side
_PIECE = 64  # The registers have room to widen this many channels at a time.


@dataclasses.dataclass(frozen=True)
class _RowLoader(Role[State]):
    source: KeySource
    ring: Stages
    block: Block

    @property
    def _by_channel(self) -> Indexed:
        """A line is one tile of the ring's channels."""
        columns = tile_channels(self.source.keys, self.source.keys.fields[0])
        return Indexed(by_lines(THREADS * _RUN // columns, columns), self.block.interpret)

    @property
    def _by_key(self) -> Indexed:
        return Indexed(self._by_channel.layout.reduce(1), self.block.interpret)

    def _look_up(self, step: Array | int) -> Callable[[], Array]:
        return self.source.look_up(jnp.int32(step), self._by_key)

    def _spread(self, by_key: Array, width: int) -> Array:
        tile = lax.broadcast_in_dim(by_key, (BLOCK_KEYS, width), [0])
        return plgpu.layout_cast(tile, self._by_channel.layout)


@dataclasses.dataclass(frozen=True)
class CopyRows(_RowLoader[None]):
    """Copies 16-bit rows past the registers. A block is published after a step in flight."""

    def begin(self) -> None:
        steps, first, second = self.source.segment.steps, self._look_up(0), self._look_up(1)

        @pl.when(steps > 0)
        def _start_first() -> None:
            self._start(jnp.int32(0), first())

        @pl.when(steps > 0)
        def _publish_first() -> None:
            self._publish(jnp.int32(0))

        @pl.when(steps > 1)
        def _start_second() -> None:
            self._start(jnp.int32(1), second())

    def step(self, step: Array, state: None, masked: bool) -> None:
        steps, slots = self.source.segment.steps, self._look_up(step + STAGES)

        @pl.when(step + 1 < steps)
        def _publish_next() -> None:
            self._publish(step + 1)

        self.ring.await_release(step)

        @pl.when(step + STAGES < steps)
        def _refill() -> None:
            self._start(step + STAGES, slots())

    def _start(self, step: Array, slots: Array) -> None:
        # Unlike a store, these copies get no barrier from Mosaic, and another warp of this
        # warpgroup may still be multiplying the stage.
        plgpu.commit_smem()
        keys = self.source.keys
        for field, target in zip(keys.fields, self.ring.slot(step), strict=True):
            size, rows = target.dtype.itemsize, self._spread(slots, field.width)
            view, swizzle = self.source.views[field.array], tile_channels(keys, field) * size
            self._by_channel.start_copy(view, rows, field.start * size, target, swizzle)

    def _publish(self, step: Array) -> None:
        self._by_channel.await_copies()
        self.ring.publish(step)


class _Stored(NamedTuple):
    """A block of keys as it was loaded."""

    latent: list[Array]  # in pieces of channels
    scales: list[Array]  # A `ScaledRow` has one for each tile, and a `ScaledVector` two words.
    rope: Array | None


@dataclasses.dataclass(frozen=True)
class WidenRows(_RowLoader[_Stored]):
    """Takes 8-bit rows through registers. Its state is the next block, in flight for a step."""

    def begin(self) -> _Stored:
        first_steps = jnp.minimum(self.source.segment.steps, STAGES)
        return lax.fori_loop(0, first_steps, self._fill, self._load(self._look_up(0)()))

    def step(self, step: Array, state: _Stored, masked: bool) -> _Stored:
        self.ring.await_release(step)
        return self._fill(step + STAGES, state)

    def _fill(self, step: Array, stored: _Stored) -> _Stored:
        exists, targets, rope = step < self.source.segment.steps, self.ring.slot(step), stored.rope
        # The rope key goes first, to free registers for the slots. Their wait then passes during
        # the latent's widening.
        if rope is not None:
            end = targets[-1].at[:, pl.ds(targets[-1].shape[1] - rope.shape[1], rope.shape[1])]

            @pl.when(exists)
            def _store_rope() -> None:
                store(end, widen(rope, end.dtype))

        following = self._look_up(step + 1)

        @pl.when(exists)
        def _store_latent() -> None:
            for at, piece in zip(itertools.count(0, _PIECE), stored.latent):
                if stored.scales:
                    piece = piece.astype(F32) * self._spread(self._scale(stored, at), _PIECE)
                store(targets[0].at[:, pl.ds(at, _PIECE)], widen(piece, targets[0].dtype))
                # ptxas would otherwise widen all of the pieces first, and spill them.
                self.block.end_basic_block()
            self.ring.publish(step)

        return self._load(following())

    def _scale(self, stored: _Stored, channel: int) -> Array:
        if self.source.keys.scale_pages is None:
            return stored.scales[channel // TILE_CHANNELS]
        word, byte = divmod(channel // VECTOR_TILE, 4)
        return power_of_two(stored.scales[word] >> 8 * byte & 0xFF)

    def _take(self, view: Ref, rows: Array, start: int, width: int, dtype: DTypeLike) -> Array:
        return self._by_channel.take_columns(
            view, self._spread(rows, width), start, jnp.dtype(dtype)
        )

    def _load_vectors(self, slots: Array, row: ScaledVector, pages: ScalePages) -> _Stored:
        (view,), size = self.source.views, self.source.keys.stored_page_size
        first, offset = lax.div(slots, size) * pages.rows(size), lax.rem(slots, size)
        rows, scale_rows = first + offset, first + size + lax.div(offset, pages.scales_a_row)
        words = lax.rem(offset, pages.scales_a_row) * (SCALE_BYTES // 4)
        return _Stored(
            latent=[self._take(view, rows, at, _PIECE, FP8) for at in range(0, row.plain, _PIECE)],
            scales=[
                self._by_key.take(view, (scale_rows, words + i), jnp.int32)
                for i in range(pl.cdiv(row.tiles, 4))
            ],
            rope=self._take(view, rows, row.plain, row.rope, jnp.bfloat16) if row.rope else None,
        )

    def _load(self, slots: Array) -> _Stored:
        keys, views, row = self.source.keys, self.source.views, self.source.keys.scaled_row
        if isinstance(row, ScaledVector):
            assert row.pages is not None
            return self._load_vectors(slots, row, row.pages)

        def take(view: Ref, start: int, width: int, dtype: DTypeLike) -> Array:
            return self._take(view, slots, start, width, dtype)

        codes = views[0].dtype if row is None else FP8
        starts = range(0, keys.fields[0].width, _PIECE)
        pieces = [take(views[0], start, _PIECE, codes) for start in starts]
        if row is None:
            view, rest = views[-1], keys.fields[1:]
            rope = [take(view, f.start * view.dtype.itemsize, f.width, view.dtype) for f in rest]
            return _Stored(pieces, [], rope[0] if rope else None)
        words = range(row.scales_start // 4, row.scales_start // 4 + row.tiles)
        columns = [full(slots.shape, word, self._by_key.layout, jnp.int32) for word in words]
        return _Stored(
            latent=pieces,
            scales=[self._by_key.take(views[0], (slots, at), F32) for at in columns],
            rope=take(views[0], row.rope_start, row.rope, jnp.bfloat16) if row.rope else None,
        )
