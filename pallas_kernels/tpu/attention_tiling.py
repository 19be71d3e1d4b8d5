"""Tile sizes for paged attention."""

import dataclasses
import math

from jax.experimental import pallas as pl

from pallas_kernels.operands import Attention, Unsupported
from pallas_kernels.tile_math import round_up
from pallas_kernels.tpu.launch import LANES, MIB, SUBLANES, Chip
from pallas_kernels.tpu.page_reader import PageShape, page_shape
from pallas_kernels.tpu.tiling import refuse_float16

_BLOCK_KEYS = 2048
# Keys of a product, for a lone token whose block is not full, and for a strip of tokens.
_LONE_KEYS, _STRIP_KEYS = 512, 1024
# Rows, or heads of tokens. A strip fills the matrix unit; a tile makes prefill compute-bound.
_STRIP_ROWS, _TILE_ROWS = 256, 1024
# The batch's description is kept in scalar memory, of which every chip has 1 MiB.
_MOST_SCALARS = 240_000


@dataclasses.dataclass(frozen=True)
class AttentionTiling:
    tile: int  # tokens of a grid step
    strip: int  # tokens of a product
    block_pages: int
    lone_pages: int  # of a product; this and the next divide a block
    strip_pages: int
    pages: tuple[PageShape, ...]

    @property
    def page_size(self) -> int:
        return self.pages[0].tokens

    @property
    def block(self) -> int:
        return self.block_pages * self.page_size


def plan_attention(job: Attention, chip: Chip) -> AttentionTiling:
    refuse_float16(job.q)
    pages = tuple(map(page_shape, job.planes))
    (tokens, heads, _), table = job.q[0].shape, job.batch.page_table
    if sum(array.size for array in job.batch) > _MOST_SCALARS:
        raise Unsupported(
            f"the page table, {list(table.shape)}, does not fit scalar memory: "
            f"with the lengths it may have {_MOST_SCALARS:,} entries"
        )
    strip = min(pl.next_power_of_2(pl.cdiv(_STRIP_ROWS, heads)), pl.next_power_of_2(tokens))
    tile = round_up(min(_TILE_ROWS // round_up(heads, SUBLANES) or 1, tokens), max(strip, SUBLANES))
    size = pages[0].tokens
    whole_lanes = LANES // math.gcd(size, LANES)
    most = round_up(table.shape[1], whole_lanes)
    lone = min(round_up(pl.cdiv(_LONE_KEYS, size), whole_lanes), most)
    for_strips = min(round_up(pl.cdiv(_STRIP_KEYS, size), lone), round_up(most, lone))
    block = min(round_up(pl.cdiv(_BLOCK_KEYS, size), for_strips), round_up(most, for_strips))
    tiling = AttentionTiling(tile, strip, block, lone, for_strips, pages)
    if _vmem_bytes(job, tiling) > chip.vmem_limit:
        raise Unsupported(f"{heads} heads and pages of {size} do not fit the VMEM of a {chip.kind}")
    return tiling


def _vmem_bytes(job: Attention, tiling: AttentionTiling) -> int:
    """An upper estimate, with everything in float32."""
    heads = round_up(job.q[0].shape[1], SUBLANES)
    width = sum(round_up(part.width, LANES) for part in job.parts)
    keys = tiling.block * width
    scores = heads * max(tiling.strip * tiling.strip_pages * tiling.page_size, tiling.block)
    return 4 * (6 * tiling.tile * heads * width + 4 * keys + 4 * scores) + 2 * MIB
