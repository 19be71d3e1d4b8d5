"""What the wide and the narrow form share: a segment's q, its scores, and where its results go."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import HAS_COMMON_REF_UNION, pl, plgpu
from pallas_kernels.common.masks import RaggedMask, hide_keys
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Leaf, Ref, Span
from pallas_kernels.gpu import memory, mma
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.memory import (
    BY_COLUMN,
    BY_ROW,
    barrier,
    by_lines,
    iota,
    smem,
    spread,
    store,
)
from pallas_kernels.gpu.roles import Stages
from pallas_kernels.gpu.staging import await_stores
from pallas_kernels.gpu.widening import widen
from pallas_kernels.paged_attention.gpu_keys import (
    field_buffer,
    key_ring,
    load_by_lines,
    tile_channels,
)
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS, Segment
from pallas_kernels.paged_attention.gpu_selection import hide_unselected, load_words
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from pallas_kernels.paged_attention.operands import AttentionOperands, PagedKeys, Scales

STRIP = 64  # the channels of a strip of the latent


class Results(NamedTuple, Generic[Leaf]):
    out: Leaf  # [tokens, heads, latent]
    lse: Leaf  # [tokens, heads], with the heads rounded up to whole blocks
    partial_out: Leaf  # float32 [parts, 2, blocks of heads, rows, latent]
    partial_lse: Leaf  # [parts, 2, blocks of heads, rows]


class _QBuffers(NamedTuple):
    """A union, by field: q's bytes, as wgmma reads them, also serve as strips for TMA."""

    tiled: list[Ref]
    strips: list[list[Ref]]


class Scratch(NamedTuple):
    q_union: Iterable[object]  # It arrives as the members of `_QBuffers`.
    q_arrived: Ref
    ring: Stages
    weights: Ref  # [rows, keys]
    lse: Ref
    # The wide form's two warpgroups pass `weights` and `factors` with these barriers.
    factors: Ref
    offered: Ref
    taken: Ref


def scratch(operands: AttentionOperands, tiling: GpuTiling) -> Scratch:
    keys, rows, dtype = operands.keys, tiling.rows, operands.dtype
    q = [field_buffer(keys, field, (rows, field.width), dtype) for field in keys.fields]
    strips = [memory.strips(rows, field.width, dtype) for field in keys.fields]
    copies = sum(map(len, strips)) if operands.q_nope.shape[1] % 8 else len(q)
    return Scratch(
        q_union=(pl if HAS_COMMON_REF_UNION else plgpu).RefUnion(q, strips),
        q_arrived=barrier(copies * tiling.block_q),
        ring=key_ring(keys, dtype),
        weights=field_buffer(keys, keys.fields[0], (rows, BLOCK_KEYS), dtype),
        lse=smem((rows,), F32),
        factors=smem((rows,), F32),
        offered=barrier(),
        taken=barrier(),
    )


@dataclasses.dataclass(frozen=True)
class Task:
    """One segment, for one block of heads. A wide tile is `[rows, n]`, and a narrow `[n, rows]`."""

    tiling: GpuTiling
    segment: Segment
    head_block: Array
    q: list[Ref]
    q_scale: Ref | None  # [tokens * heads]
    keys: PagedKeys  # It gives only shapes.
    mask: RaggedMask  # It gives only the rule.
    selection: Ref | None  # from `selection_bits`
    scales: Scales
    has_one_scale: bool
    scratch: Scratch
    results: Results[Ref]
    interpret: bool

    @property
    def row_axis(self) -> int:
        return 0 if self.tiling.is_wide else 1

    def spread_rows(self, vector: Array, shape: tuple[int, ...]) -> Array:
        return spread(vector, shape, self.row_axis)

    def count_unmasked(self) -> Array:
        """The steps in which every row sees every key."""
        segment, group = self.segment, self.segment.group
        if self.mask.sliding_window is not None:
            return jnp.int32(0)
        seen_by_all = lax.div(self.mask.keys_ahead(group.keys, group.size - 1), BLOCK_KEYS)
        return lax.clamp(0, seen_by_all - segment.first_block, segment.steps)

    def fetch_q(self) -> None:
        """Rows past the group's end get some token's q, and their results are dropped."""
        tiled, strips = self._q
        plgpu.commit_smem()
        if self.q[0].dtype.itemsize == 1:
            self._widen_q(tiled)
            return
        if self.q[0].shape[1] % 8 == 0:
            self._copy_q([[buffer] for buffer in tiled])
            return
        # TMA cuts a tiled buffer's source into eights of rows, so these heads go through strips.
        self._copy_q(strips)
        pieces = [[load_by_lines(self.keys, strip) for strip in field] for field in strips]
        plgpu.commit_smem()
        for buffer, field in zip(tiled, pieces, strict=True):
            for i, piece in enumerate(field):
                store(buffer.at[:, pl.ds(i * piece.shape[1], piece.shape[1])], piece)
        plgpu.commit_smem()

    def scores(self, keys: list[Ref], step: Array, masked: bool) -> Array:
        """In base 2."""
        words = self._selection_words(step)  # The product hides the wait for them.
        scales, q = self.scales, [mma.anew_at(step, q) for q in self._q.tiled]
        sides = zip(q, keys, strict=True) if self.tiling.is_wide else zip(keys, q, strict=True)
        pairs = [(left, mma.transposed(right)) for left, right in sides]
        if self.has_one_scale:
            scores = mma.multiply_and_add(*pairs)
        else:
            # Both parts of the score go into one accumulator, since a second would spill.
            scores = mma.multiply_and_add(pairs[1]) * (scales.rope / scales.latent)
            scores = mma.multiply_onto(scores, *pairs[0], self.interpret)
        scores *= scales.latent
        if words is not None:  # A selection has only keys that the mask shows.
            return hide_unselected(scores, words, self.row_axis)
        if not masked:
            return scores
        group = self.segment.group
        token = lax.div(iota(scores.shape, self.row_axis), self.tiling.block_heads)
        keys_left = group.keys - self.segment.position(step)
        visible = self.mask.keys_ahead(keys_left, group.size - 1 - token)
        key = iota(scores.shape, 1 - self.row_axis)
        return hide_keys(scores, key, visible, self.mask.sliding_window)

    def store_out(self, result: Array, first_channel: int) -> None:
        """Some channels of the result. No product may still be reading q."""
        segment, width = self.segment, result.shape[1 - self.row_axis]

        def whole() -> None:
            strips = self._q.strips[0][first_channel // STRIP :][: width // STRIP]
            plgpu.commit_smem()
            for i, strip in enumerate(strips):
                span = slice(i * STRIP, (i + 1) * STRIP)
                piece = result[:, span] if self.tiling.is_wide else result[span]
                self.store_tile(strip, piece.astype(strip.dtype))
            plgpu.commit_smem()

            @self._for_each_token
            def _send(token: Array, rows: Span) -> None:
                for i, strip in enumerate(strips):
                    channels = pl.ds(first_channel + i * STRIP, STRIP)
                    target = self.results.out.at[token, self._heads, channels]
                    plgpu.copy_smem_to_gmem(strip.at[rows], target)

            await_stores(only_reads=True)

        def partial() -> None:
            target = self.results.partial_out.at[segment.part, segment.slot, self.head_block]
            self.store_tile(target.at[:, pl.ds(first_channel, width)], result)

        lax.cond(segment.is_whole, whole, partial)

    def store_lse(self, lse: Array) -> None:
        segment = self.segment

        def whole() -> None:
            store(self.scratch.lse, lse)

            @self._for_each_token
            def _store(token: Array, rows: Span) -> None:
                values = memory.load_vector(self.scratch.lse.at[rows])
                store(self.results.lse.at[token, self._heads], values)

        def partial() -> None:
            store(self.results.partial_lse.at[segment.part, segment.slot, self.head_block], lse)

        lax.cond(segment.is_whole, whole, partial)

    def store_tile(self, target: Ref, tile: Array) -> None:
        """`target` is `[rows, n]`."""
        if self.tiling.is_wide:
            store(target, tile)
        else:
            store(mma.transposed(target), plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED))

    def _selection_words(self, step: Array) -> list[Array] | None:
        if self.selection is None:
            return None
        by_row = Indexed(BY_ROW if self.tiling.is_wide else BY_COLUMN, self.interpret)
        token = lax.div(iota((self.tiling.rows,), 0, by_row.layout), self.tiling.block_heads)
        position = self.segment.position(step)
        return load_words(self.selection, self.segment.token + token, position, by_row)

    @property
    def _q(self) -> _QBuffers:
        return _QBuffers._make(self.scratch.q_union)

    @property
    def _heads(self) -> Span:
        return pl.ds(self.head_block * self.tiling.block_heads, self.tiling.block_heads)

    def _copy_q(self, fields: Sequence[Sequence[Ref]]) -> None:
        """Each field's channels go to its buffers, which lie side by side."""
        height = self.tiling.block_heads
        for part, buffers in zip(self.q, fields, strict=True):
            for i in range(self.tiling.block_q):
                token = jnp.minimum(self.segment.token + i, len(part) - 1)
                for n, buffer in enumerate(buffers):
                    channels = pl.ds(n * buffer.shape[1], buffer.shape[1])
                    source = part.at[token, self._heads, channels]
                    target = buffer.at[pl.ds(i * height, height)]
                    plgpu.copy_gmem_to_smem(source, target, self.scratch.q_arrived)
        plgpu.barrier_wait(self.scratch.q_arrived)

    def _widen_q(self, buffers: Sequence[Ref]) -> None:
        """Codes come through the registers. All loads are in flight before the first store."""
        (tokens, heads, _), rows = self.q[0].shape, self.tiling.rows
        columns = min(tile_channels(self.keys, field) for field in self.keys.fields)
        by_channel = Indexed(by_lines(math.gcd(rows, 16), columns), self.interpret)
        by_row = Indexed(by_channel.layout.reduce(1), self.interpret)

        def across(vector: Array, width: int) -> Array:
            tile = lax.broadcast_in_dim(vector, (rows, width), [0])
            return plgpu.layout_cast(tile, by_channel.layout)

        # Unless the rows seem to depend on the segment, what follows from them stays in registers
        # for the whole kernel, and others spill.
        row = iota((rows,), 0, by_row.layout) + (self.segment.token >> 30)
        height = self.tiling.block_heads
        token = jnp.minimum(self.segment.token + lax.div(row, height), tokens - 1)
        head = jnp.minimum(self.head_block * height + lax.rem(row, height), heads - 1)
        at = token * heads + head
        parts = [by_channel.take_columns(q, across(at, q.shape[2]), 0, q.dtype) for q in self.q]
        scale = None if self.q_scale is None else by_row.take(self.q_scale, (at,))
        for buffer, part, own in zip(buffers, parts, (scale, None), strict=False):
            for start in range(0, part.shape[1], columns):
                piece = part[:, start : start + columns]
                if own is not None:
                    piece = piece.astype(F32) * across(own, columns)
                store(buffer.at[:, pl.ds(start, columns)], widen(piece, buffer.dtype))
        plgpu.commit_smem()

    def _for_each_token(self, action: Callable[[Array, Span], None]) -> None:
        """`action` takes each of the group's tokens, and its rows in the block."""
        height = self.tiling.block_heads

        @pl.loop(0, self.segment.group.size)
        def _visit(i: Array) -> None:
            action(self.segment.token + i, pl.ds(pl.multiple_of(i * height, height), height))
