"""Tile sizes for paged attention."""

import dataclasses
import math

from jax.experimental import pallas as pl

from pallas_kernels.gpu.tiling import SHARED_BYTES, SMS, WGMMA_ROWS, check_floats, check_width
from pallas_kernels.operands import Attention, Unsupported
from pallas_kernels.tile_math import round_up

KEYS = 64  # of a step
_MOST_COLUMNS = 256
_FEWEST_KEYS_A_SPLIT = 4 * KEYS


@dataclasses.dataclass(frozen=True)
class AttentionTiling:
    heads: int  # of a block
    padded_heads: int  # of q: TMA takes whole tiles of 8 rows, or a single shorter one
    columns: int  # of the result, for a block
    splits: int
    swizzle_widths: list[int]  # in channels, for each part of a key

    @property
    def tokens(self) -> int:
        return WGMMA_ROWS // self.heads


def plan_attention(job: Attention) -> AttentionTiling:
    (tokens, heads, latent), dtype, plane = job.q[0].shape, job.q[0].dtype, job.planes[0]
    stored = [job.planes[part.plane].array.dtype for part in job.parts]
    check_floats("attention", dtype, *(kind for kind in stored if kind.itemsize > 1))
    if plane.channel_axes != (len(plane.shape) - 1,):
        raise Unsupported('attention reads the layouts "rows", "packed" and "split"')
    check_width("the page size", plane.page_size, 8)
    check_width("the latent width", latent, 64)
    check_width("the rope width", job.parts[1].width, 32)
    # q, the softmax's weights, and two blocks of keys, or two 8-bit ones and one that is widened.
    shared = 2 * (WGMMA_ROWS * KEYS + sum(p.width for p in job.parts) * (WGMMA_ROWS + 2 * KEYS))
    if shared > SHARED_BYTES - 1024:
        raise Unsupported(f"keys of {latent} + {job.parts[1].width} do not fit shared memory")

    block_heads = min(max(pl.next_power_of_2(heads), 8), WGMMA_ROWS)
    columns = math.gcd(latent, _MOST_COLUMNS)
    # Decode has a group for each token. Splits make about two blocks for each SM.
    groups = min(tokens, len(job.batch.kv_lens) + tokens * block_heads // WGMMA_ROWS)
    blocks = groups * pl.cdiv(heads, block_heads) * (latent // columns)
    longest = job.batch.page_table.shape[1] * plane.page_size
    splits = max(min(2 * SMS // blocks, longest // _FEWEST_KEYS_A_SPLIT), 1)
    widths = [math.gcd(part.width, job.planes[part.plane].width, 64) for part in job.parts]
    return AttentionTiling(
        block_heads, heads if heads < 8 else round_up(heads, 8), columns, splits, widths
    )
