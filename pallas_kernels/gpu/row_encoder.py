"""Takes one token's fields from a block's registers to its row of a cache, in any row format."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import scaled_rows
from pallas_kernels.common.branches import run_if
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.clipped_rows import ClippedRow
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.scaled_rows import FP8, TILE_CHANNELS, ScaledKey, ScaledRow
from pallas_kernels.common.scaled_vectors import SCALE_BYTES, VECTOR_TILE, ScaledVector
from pallas_kernels.common.tile_math import round_up, to_bits, to_codes
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu import blocks, row_writer, rows
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.launch import Block
from pallas_kernels.gpu.memory import iota, store, vector_layout
from pallas_kernels.gpu.row_writer import Slots


def write_row(
    fields: Sequence[Array],
    write: CacheWrite,
    caches: Sequence[Ref],
    slots: Slots[Ref],
    clip: Ref | None,
    layer: LayerIndex[Ref] | None,
    block: Block,
) -> None:
    """A block has one token, by the first axis of its grid. It writes unless a later one does."""
    writes, page, offset = row_writer.destination(write, slots, layer, block.at[0])
    run_if(writes, _Encoder(write, caches, clip, page, offset, block.interpret).store, fields)


class _Encoder(NamedTuple):
    write: CacheWrite  # It gives only shapes.
    caches: Sequence[Ref]  # a `row_writer.view` of each array
    clip: Ref | None
    page: Array
    offset: Array
    interpret: bool

    def store(self, fields: Sequence[Array]) -> None:
        """The fields have been through their codecs."""
        row = self.write.own_scales
        if isinstance(row, ScaledRow | ClippedRow):
            self._store_tiles(row, fields)
        elif isinstance(row, ScaledVector):
            self._store_vector(row, fields[0])
        elif isinstance(row, ScaledKey):
            self._store_key(fields[0])
        elif len(self.caches) == 1:
            self._copy(fields, 0)
        else:
            for array, field in enumerate(fields):
                self._copy([field], array)

    def _copy(self, fields: Sequence[Array], array: int) -> None:
        """Lays the row out in shared memory, padding included, and copies it from there."""

        def stage_and_copy(row: Ref) -> None:
            if sum(map(len, fields)) < len(row):
                rows.zero(row)
            start = 0
            for field in fields:
                store(row.at[pl.ds(start, len(field))], field)
                start += round_up(len(field), self.write.align)
            row_writer.copy_row(row, self.caches[array], self.page, self.offset)

        cache = self.write.arrays[array]
        pl.run_scoped(stage_and_copy, plgpu.SMEM((cache.width,), cache.array.dtype))

    def _store_tiles(self, row: ScaledRow | ClippedRow, fields: Sequence[Array]) -> None:
        tiles, target = blocks.cut(fields[0], TILE_CHANNELS), self._row(self.offset)
        if isinstance(row, ClippedRow):
            clip = None if self.clip is None else self.clip[0]
            scales = row.scales(jnp.abs(tiles).max(axis=1), clip)
            codes = row.codes(tiles, blocks.spread(scales, TILE_CHANNELS))
        else:
            codes, scales = _quantize(tiles, scaled_rows.LEAST_ROW_SCALE)
        by_channel, by_tile = self._indexed(TILE_CHANNELS)
        channel, tile = _channels(tiles), iota(scales.shape, 0, by_tile.layout)
        by_channel.put(target, channel, codes, channel < row.latent)
        by_tile.put(target, row.scales_start // 4 + tile, scales, tile < row.tiles)
        if row.rope:
            flat = Indexed(vector_layout(row.rope), self.interpret)
            channel, k_rope = iota((row.rope,), 0, flat.layout), fields[1].astype(jnp.bfloat16)
            flat.put(target, row.rope_start // 2 + channel, k_rope, channel < row.rope)

    def _store_vector(self, row: ScaledVector, vector: Array) -> None:
        assert row.pages is not None
        tiles, target = blocks.cut(vector, VECTOR_TILE), self._row(self.offset)
        codes, scales = _quantize(tiles, scaled_rows.LEAST_KEY_SCALE)
        by_channel, by_tile = self._indexed(VECTOR_TILE)
        channel, tile = _channels(tiles), iota(scales.shape, 0, by_tile.layout)
        by_channel.put(target, channel, codes, channel < row.plain)
        is_rope = (channel >= row.plain) & (channel < row.channels)
        by_channel.put(target, channel - row.plain // 2, tiles.astype(jnp.bfloat16), is_rope)

        exponents = jnp.where(tile < row.tiles, to_bits(scales) >> 23, 0).astype(jnp.uint8)
        target = self._row(self.write.page_size + lax.div(self.offset, row.pages.scales_a_row))
        first = lax.rem(self.offset, row.pages.scales_a_row) * SCALE_BYTES
        by_tile.put_among_others(target, first + tile, exponents, tile < SCALE_BYTES)

    def _store_key(self, key: Array) -> None:
        flat = Indexed(vector_layout(len(key)), self.interpret)
        # Mosaic cannot take the bits of a scalar, so each channel works the scale out.
        amax = plgpu.layout_cast(lax.broadcast(scaled_rows.amax_bits(key), key.shape), flat.layout)
        multiplier, scale = scaled_rows.tile_scaling(amax, scaled_rows.LEAST_KEY_SCALE)
        self._copy([to_codes(key * multiplier, FP8, via_fp16=False)], 0)
        channel = iota(key.shape, 0, flat.layout)
        flat.put(self.caches[1].at[self.page, 0, self.offset], channel, scale, channel == 0)

    def _row(self, number: Array) -> Ref:
        return self.caches[0].at[self.page, 0, number]

    def _indexed(self, tile: int) -> tuple[Indexed, Indexed]:
        """For a value of each channel, and for one of each tile."""
        layout = blocks.layout(tile)
        return Indexed(layout, self.interpret), Indexed(layout.reduce(1), self.interpret)


def _quantize(tiles: Array, least_scale: float) -> tuple[Array, Array]:
    multiplier, scales = scaled_rows.tile_scaling(scaled_rows.amax_bits(tiles), least_scale)
    return to_codes(tiles * blocks.spread(multiplier, tiles.shape[1]), FP8, via_fp16=False), scales


def _channels(tiles: Array) -> Array:
    """Each value's place in its row."""
    tile, within = (iota(tiles.shape, axis, blocks.layout(tiles.shape[1])) for axis in (0, 1))
    return tile * tiles.shape[1] + within
