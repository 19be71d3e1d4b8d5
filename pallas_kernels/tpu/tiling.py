"""Tile sizes: the largest that fit the chip's VMEM. Planning raises `Unsupported` if none does."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.operands import Job, Plane, Projection, Unsupported, Write
from pallas_kernels.tile_math import input_dtype, round_up
from pallas_kernels.tpu.launch import LANES, MIB, SUBLANES, Chip
from pallas_kernels.tpu.placement import Placement, place
from pallas_kernels.tpu.row_writer import writer_bytes

# Powers of two, so that a tile's slots never straddle two SMEM blocks.
_TOKEN_TILES = (256, 128, 64, 32, 16, 8)
_TALL_TILE = 512
# Tokens whose q latent stays in VMEM while the up projection streams past once.
_CHUNKS = (4096, 2048, 1024, 512, 0)
# Big enough to hide a step's overhead, small enough to start computing early.
_WEIGHT_BLOCK_BYTES = 9 * MIB // 4
# A tile of q in HBM spans eight heads.
_HEAD_BLOCK = SUBLANES
# Eight heads of any multiple of this fill whole lane tiles.
_WIDTH_MULTIPLE = LANES // _HEAD_BLOCK
_SPARE = 2 * MIB  # for small operands and the compiler's own use
_LARGEST_DECODE_BATCH = 128
_PREFILL_UNIT_ROWS = 16


class Step(NamedTuple):
    """Where a fused kernel is. The phase that is not running rests on its nearest step."""

    is_down: Array
    is_live: Array  # false for the last chunk's tiles that lie past the tokens
    tile: Array
    tile_in_chunk: Array
    down_tile: Array
    up_tile: Array
    chunk: Array
    head_group: Array


@dataclasses.dataclass(frozen=True)
class FusedTiling:
    """For each chunk of tokens: a down step for each tile, then up steps (heads x tiles)."""

    tile: int
    tiles: int
    tiles_per_chunk: int
    k_block: int
    k_steps: int
    down_slots: int  # of K blocks; with one for each, the down projections stay in VMEM
    head_block: int
    head_groups: int
    placement: Placement | None

    @property
    def grid(self) -> tuple[int, int]:
        steps = self.tiles_per_chunk * (1 + self.head_groups)
        return pl.cdiv(self.tiles, self.tiles_per_chunk), steps

    @property
    def label(self) -> str:
        return f"t{self.tile}x{self.tiles_per_chunk}_k{self.k_block}_h{self.head_block}"

    def locate(self, chunk: Array, step: Array) -> Step:
        down_steps = self.tiles_per_chunk
        down_tile, up = jnp.minimum(step, down_steps - 1), jnp.maximum(step - down_steps, 0)
        up_tile = lax.rem(up, self.tiles_per_chunk)
        in_chunk = jnp.where(step < down_steps, down_tile, up_tile)

        def overall(tile: Array) -> Array:
            return jnp.minimum(chunk * self.tiles_per_chunk + tile, self.tiles - 1)

        return Step(
            is_down=step < down_steps,
            is_live=chunk * self.tiles_per_chunk + in_chunk < self.tiles,
            tile=overall(in_chunk),
            tile_in_chunk=in_chunk,
            down_tile=overall(down_tile),
            up_tile=overall(up_tile),
            chunk=chunk,
            head_group=lax.div(up, self.tiles_per_chunk),
        )


def plan_fused(job: Job, write: Write | None, chip: Chip) -> FusedTiling:
    refuse_float16(job.x, job.weights, job.rope, job.kv_formats)
    _refuse_odd_widths(job)
    tokens, hidden = job.x.shape
    placement = None if write is None else place(write.planes[0], _unit_rows(tokens))
    down_bytes = _weight_bytes(job.weights.q_down, job.weights.kv_down)
    k_block = _lane_divisor(hidden, _WEIGHT_BLOCK_BYTES * hidden // down_bytes)
    head_block = min(job.heads, _HEAD_BLOCK)
    for tile in _token_tiles(tokens):
        tiles = pl.cdiv(tokens, tile)
        for chunk in _CHUNKS:
            chunks = pl.cdiv(tiles, max(chunk // tile, 1))
            for down_slots in (hidden // k_block, min(hidden // k_block, 2)):
                tiling = FusedTiling(
                    tile=tile,
                    tiles=tiles,
                    tiles_per_chunk=pl.cdiv(tiles, chunks),
                    k_block=k_block,
                    k_steps=hidden // k_block,
                    down_slots=down_slots,
                    head_block=head_block,
                    head_groups=pl.cdiv(job.heads, head_block),
                    placement=placement,
                )
                if _fused_bytes(job, write, tiling) <= chip.vmem_limit:
                    return tiling
    raise Unsupported(f"no tiling of these weights fits the VMEM of a {chip.kind}")


def _fused_bytes(job: Job, write: Write | None, tiling: FusedTiling) -> int:
    """An upper estimate: blocks are double-buffered, and a step's values are kept in float32."""
    weights, tile, hidden = job.weights, tiling.tile, job.x.shape[1]
    down = [p for p in (weights.q_down, weights.kv_down) if p is not None]
    up = [p for p in (weights.q_up, weights.q_rope_up) if p is not None]
    share = tiling.head_block / job.heads

    down_weights = _weight_bytes(*down) * tiling.down_slots / tiling.k_steps
    up_weights = _weight_bytes(*up) * share
    q_widths = [p.weight.shape[-2] // job.heads for p in up]
    if weights.absorb is not None:
        up_weights += math.prod(weights.absorb.shape[-3:]) * weights.absorb.dtype.itemsize * share
        q_widths[0] = max(weights.absorb.shape[-2:])
    q_block = tile * _HEAD_BLOCK * sum(round_up(width, LANES) for width in q_widths)
    down_width = sum(round_up(p.weight.shape[-2], LANES) for p in down)

    def input_bytes(projection: Projection) -> int:
        item = job.x.dtype.itemsize if projection.quantizer is None else 1
        return tile * (projection.weight.shape[-1] * item + LANES * 4)

    total = down_weights + 2 * up_weights
    total += 2 * (tile * hidden + q_block) * job.x.dtype.itemsize
    total += sum(map(input_bytes, down)) + tiling.tiles_per_chunk * input_bytes(weights.q_up)
    total += 4 * (3 * tile * down_width + 2 * q_block)
    if any(p.weight.dtype != input_dtype(p.quantizer, job.x.dtype) for p in (*down, *up)):
        total += 4 * max(up_weights, _WEIGHT_BLOCK_BYTES)  # weights widened for the matmul
    if job.x.dtype == jnp.float32:
        total += 3 * up_weights  # a float32 matmul splits its operands
    if write is not None and tiling.placement is not None:
        total += writer_bytes(tiling.placement, tile, write.planes[0].array.dtype)
    return int(total) + _SPARE


def can_fuse(write: Write, tokens: int) -> bool:
    """Whether a fused kernel can do the write: whole rows of one array, that lie on sublanes."""
    if len(write.planes) > 1:
        return False
    placement = place(write.planes[0], _unit_rows(tokens))
    small_units = placement.unit_length <= 2 * _PREFILL_UNIT_ROWS
    return placement.positions_are_slots and not placement.tokens_on_lanes and small_units


def plan_write(plane: Plane, tokens: int, chip: Chip) -> tuple[Placement, int]:
    placement = place(plane, _unit_rows(tokens))
    if math.prod(placement.shape) // placement.width >= 2**31:
        raise Unsupported("the cache has more rows than an int32 can count")
    for tile in _token_tiles(tokens * plane.width // placement.width):
        rows = 2 * tile * round_up(placement.width, LANES) * plane.array.dtype.itemsize
        if writer_bytes(placement, tile, plane.array.dtype) + rows + _SPARE <= chip.vmem_limit:
            return placement, tile
    raise Unsupported(f"a row of {plane.width} channels is too wide for VMEM")


def plan_matmul(x: Array, projection: Projection, chip: Chip) -> tuple[int, int, int]:
    """The token tile, the tiles of a chunk, and the output channels of a step."""
    refuse_float16(x, projection)
    (tokens, fan_in), fan_out = x.shape, projection.weight.shape[-2]
    if fan_in % _WIDTH_MULTIPLE:
        raise Unsupported(f"the input width, {fan_in}, is not a multiple of {_WIDTH_MULTIPLE}")
    row_bytes = fan_in * projection.weight.dtype.itemsize
    widest = max(_WEIGHT_BLOCK_BYTES // row_bytes // (2 * LANES), 1) * 2 * LANES
    size = input_dtype(projection.quantizer, x.dtype).itemsize
    # Taller tiles load each weight into the matrix unit less often. Block scales unroll too far.
    tall = [_TALL_TILE] * (tokens >= _TALL_TILE and projection.block_scale is None and size == 1)
    for tile in (*tall, *_token_tiles(tokens)):
        for block in (min(2 * widest, 16 * LANES),) * (tile == _TALL_TILE) + (
            min(widest, 8 * LANES),
            LANES,
        ):
            block = min(block, round_up(fan_out, LANES))
            inputs = tile * fan_in * 2 * x.dtype.itemsize + min(tile, 32) * fan_in * 12
            weights = block * (2 * row_bytes + fan_in * 2 * x.dtype.itemsize)
            room = chip.vmem_limit - inputs - weights - tile * block * 16 - _SPARE
            if (most := room // (tile * (fan_in * size + 4 * LANES)) - 1) > 0:
                tiles = pl.cdiv(tokens, tile)
                return tile, pl.cdiv(tiles, pl.cdiv(tiles, most)), block
    raise Unsupported(f"an input width of {fan_in} is too wide for the VMEM of a {chip.kind}")


def plan_values(latents: Array, value_up: Array) -> tuple[int, int]:
    """The token tile, and the heads of a step."""
    refuse_float16(latents, value_up)
    heads, width, _ = value_up.shape[-3:]
    if heads > _HEAD_BLOCK and width % _WIDTH_MULTIPLE:
        raise Unsupported(f"the value width, {width}, is not a multiple of {_WIDTH_MULTIPLE}")
    return next(_token_tiles(len(latents))), min(heads, _HEAD_BLOCK)


def _token_tiles(tokens: int) -> Iterator[int]:
    if tokens < _TOKEN_TILES[0]:
        yield round_up(tokens, SUBLANES)
    yield from (tile for tile in _TOKEN_TILES if tile <= tokens)


def _unit_rows(tokens: int) -> int:
    """Decode touches one row a unit, so it moves the least it can; prefill saves on DMAs."""
    return 1 if tokens <= _LARGEST_DECODE_BATCH else _PREFILL_UNIT_ROWS


def _lane_divisor(size: int, most: int) -> int:
    """The largest block of whole lane tiles, about `most` at most, that divides `size`."""
    blocks = range(LANES, max(most, LANES) + 1, LANES)
    return max((block for block in blocks if size % block == 0), default=size)


def _weight_bytes(*projections: Projection | None) -> int:
    weights = [p.weight for p in projections if p is not None]
    return sum(math.prod(w.shape[-2:]) * w.dtype.itemsize for w in weights)


def refuse_float16(*operands: Any) -> None:
    nodes = jax.tree.leaves(operands, is_leaf=lambda node: hasattr(node, "dtype"))
    if any(node.dtype == jnp.float16 for node in nodes):
        raise Unsupported("Mosaic takes no float16 arguments")


def _refuse_odd_widths(job: Job) -> None:
    weights = job.weights
    widths = {
        "hidden size": job.x.shape[1],
        "q rank": weights.q_up.weight.shape[-1],
        "kv row": weights.kv_down.weight.shape[-2],
        "head width": weights.q_up.weight.shape[-2] // job.heads,
        "rope width": 0 if job.rope is None else job.rope.cos.shape[1],
    }
    if weights.q_rope_up is not None:
        widths["rope width"] = weights.q_rope_up.weight.shape[-2] // job.heads
    for name, width in widths.items():
        if width % _WIDTH_MULTIPLE:
            raise Unsupported(f"the {name}, {width}, is not a multiple of {_WIDTH_MULTIPLE}")
