"""The tiles of GPU attention."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

import numpy as np

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within, resized
from pallas_kernels.gpu.limits import (
    THREADS,
    WGMMA_MOST_COLUMNS,
    WGMMA_ROWS,
    require_hopper,
    require_wgmma_dtypes,
)
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS, GROUP_COST, Cut
from pallas_kernels.paged_attention.operands import AttentionOperands, PagedKeys

STAGES = 2
_MOST_NARROW_ROWS = 32
_MOST_SUMS = 128 * THREADS  # A warpgroup has registers for this many.
_SMALL_BUFFER_BYTES = 3072  # the barriers, the rows' vectors, and a reduction's scratch


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[AttentionOperands]):
    """A block's rows are some heads of a few tokens. It is *wide* with 64, and else *narrow*."""

    block_heads: int
    block_q: int  # tokens
    num_parts: int  # blocks that share the batch's keys, for each `block_heads`

    @property
    def rows(self) -> int:
        return self.block_heads * self.block_q

    @property
    def is_wide(self) -> bool:
        return self.rows == WGMMA_ROWS

    def cut(self, operands: AttentionOperands) -> Cut:
        return Cut(self.block_q, self.num_parts, run_keys(operands.keys))

    @classmethod
    def default(cls, operands: AttentionOperands, device: Device) -> Self:
        _check_operands(operands, device)
        tokens, heads, latent = operands.q_nope.shape
        most_rows = min(_MOST_NARROW_ROWS, _MOST_SUMS // latent // 8 * 8)
        block_heads, block_q = round_up(heads, 8), operands.mask.mean_tokens(tokens)
        if block_heads * block_q > most_rows and _can_be_wide(latent):
            block_heads = min(pl.next_power_of_2(block_heads), WGMMA_ROWS)
            block_q = WGMMA_ROWS // block_heads
        else:
            block_heads = max(min(block_heads, most_rows), 8)
            block_q = max(min(block_q, most_rows // block_heads), 1)
        return cls._filling(block_heads, block_q, operands, device).checked(operands, device)

    def check(self, operands: AttentionOperands, device: Device) -> None:
        _check_operands(operands, device)
        (_, heads, latent), rope = operands.q_nope.shape, operands.q_rope.shape[2]
        require_within("block_heads", self.block_heads, 8, max(pl.next_power_of_2(heads), 8))
        require_multiple("block_heads", self.block_heads, 8)
        if self.is_wide:
            require(_can_be_wide(latent), f"two warpgroups cannot share a latent of {latent}")
        else:
            require_within("a narrow block's rows", self.rows, 8, _MOST_NARROW_ROWS)
            require(self.rows * latent <= _MOST_SUMS, f"sums of {latent} do not fit the registers")
        require_within("num_parts", self.num_parts, 1, 2 * device.cores)
        # It holds q, the blocks of keys in q's dtype, and the softmax's weights.
        elements = (latent + rope) * (self.rows + STAGES * BLOCK_KEYS) + self.rows * BLOCK_KEYS
        require(
            2 * elements <= device.on_chip_bytes - _SMALL_BUFFER_BYTES,
            f"keys of {latent} + {rope} do not fit shared memory",
        )

    def neighbours(self, operands: AttentionOperands, device: Device) -> Iterator[Self]:
        for other in resized(self, "block_heads"):
            block_q = max(self.rows // other.block_heads, 1)
            yield self._filling(other.block_heads, block_q, operands, device)
        yield from resized(self, "block_q")
        yield dataclasses.replace(self, block_q=WGMMA_ROWS // self.block_heads)
        yield from resized(self, "num_parts")

    @classmethod
    def _filling(
        cls, block_heads: int, block_q: int, operands: AttentionOperands, device: Device
    ) -> Self:
        """With a block for each SM."""
        for_each_sm = device.cores // pl.cdiv(operands.q_nope.shape[1], block_heads)
        parts = useful_parts(for_each_sm, len(operands.q_nope), operands.keys)
        return cls(block_heads, block_q, parts)


def _can_be_wide(latent: int) -> bool:
    return 2 * 64 <= latent <= 2 * WGMMA_MOST_COLUMNS


def run_keys(keys: PagedKeys) -> int:
    """How many of a block's keys surely lie together in one page."""
    return math.gcd(keys.page_size, BLOCK_KEYS)


def useful_parts(most: int, tokens: int, keys: PagedKeys) -> int:
    """That many, unless the page table has too few keys for them."""
    return max(min(most, _most_cost(tokens, keys) // (2 * GROUP_COST)), 1)


def _most_cost(tokens: int, keys: PagedKeys) -> int:
    """The blocks of keys, if each token were a group that sees a full row of the page table."""
    return tokens * (GROUP_COST + pl.cdiv(keys.capacity, BLOCK_KEYS))


def check_keys(name: str, keys: PagedKeys, tokens: int, dtype: np.dtype, device: Device) -> None:
    """What the key source and the plan need. `dtype` is q's, to which 8-bit keys are widened."""
    require_hopper(name, device)
    cache = keys.arrays[0]
    require(
        keys.scaled_row is None or keys.scaled_row.is_in_bytes,
        f'{name} reads fp8_ds_mla in the layout "rows"',
    )
    stored = [keys.arrays[field.array].array.dtype for field in keys.fields]
    require_wgmma_dtypes(name, dtype, *(kind for kind in stored if kind.itemsize > 1))
    require(
        cache.channel_axes == (len(cache.shape) - 1,),
        f'{name} reads the layouts "rows", "packed" and "split"',
    )
    require(
        _most_cost(tokens, keys) < 2**30,
        f"{tokens:,} tokens may see more blocks of keys than 32 bits can count",
    )


def _check_operands(operands: AttentionOperands, device: Device) -> None:
    check_keys("attention", operands.keys, len(operands.q_nope), operands.dtype, device)
    require_multiple("the latent width", operands.q_nope.shape[2], 64)
    require_multiple("the rope width", operands.q_rope.shape[2], 32)
