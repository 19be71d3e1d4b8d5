"""The GPUs' sizes, and the rules that every GPU tiling keeps. This module needs no Mosaic GPU."""

import math

import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.clipped_rows import ClippedRow
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.scaled_rows import ScaledRow
from pallas_kernels.common.scaled_vectors import ScaledVector
from pallas_kernels.common.tiling import require, require_multiple

THREADS = 128
WGMMA_ROWS, TCGEN05_ROWS = 64, 128  # of a product, on Hopper and on Blackwell
WGMMA_MOST_COLUMNS = 256
LARGEST_CLUSTER = 8
TMA_MOST_ELEMENTS = 256  # along each axis of a box
# An SM has 512 registers for each thread of a warpgroup, here for a producer and two consumers.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240
MOST_CONSUMERS = 2
# From this many tokens, widening all 8-bit weights once costs less than doing so for each tile.
WIDEN_AHEAD_TOKENS = 384
# Every block's scan of all slots takes about 10 us here, and grows with the square.
MOST_SCANNED_SLOTS = 8192
_WIDEST_ROW, _WIDEST_ODD_ROW = 32_768, 1024


def enough_blocks(device: Device) -> int:
    """A launch on about three quarters of the SMs draws most of the memory's bandwidth."""
    return round(0.76 * device.cores)


def require_hopper(name: str, device: Device) -> None:
    require(not device.is_blackwell, f"{name} has no kernel for Blackwell")


def require_wgmma_dtypes(name: str, dtype: np.dtype, *others: np.dtype) -> None:
    """wgmma takes operands of one dtype, of 16 bits or fewer."""
    found = " by ".join(map(str, (dtype, *others)))
    require(
        dtype != jnp.float32 and all(other == dtype for other in others),
        f"{name} needs a float32 product ({found}), which wgmma does not have",
    )


def require_row(name: str, width: int) -> None:
    """A block keeps such a row in its registers."""
    require_multiple(name, width, 8 if width <= _WIDEST_ODD_ROW else THREADS)
    require(width <= _WIDEST_ROW, f"{name}, {width}, is over {_WIDEST_ROW}")


def table_strip(rope: Rope) -> int:
    """How many channels of the RoPE tables are copied at a time: at most 128 bytes a token."""
    return math.gcd(rope.cos.shape[1], 128 // max(table.dtype.itemsize for table in rope))


def inner_channels(cache: CacheArray) -> int:
    """How many of a token's channels lie side by side in memory."""
    return math.prod(cache.shape[cache.token_axes[-1] + 1 :])


def require_writable(cache: CacheArray) -> None:
    """What `row_writer` needs of a cache."""
    if cache.width == 1:
        return
    if inner_channels(cache) == 1:
        require_multiple("the row of a cache with tokens innermost", cache.width, THREADS)
    else:
        require_multiple("the cache's row width", inner_channels(cache), 8)


def require_encodable(write: CacheWrite) -> None:
    """What `row_encoder` needs of a write."""
    row = write.own_scales
    if isinstance(row, ScaledRow | ScaledVector):
        require(row.is_in_bytes, 'fp8_ds_mla is encoded in the layout "rows"')
    if isinstance(row, ScaledVector):
        require_multiple("a scaled vector's width", row.channels, THREADS)
    for cache in write.arrays:
        if isinstance(row, ScaledRow | ScaledVector | ClippedRow):
            require(inner_channels(cache) == cache.width, "a scaled row's bytes lie apart")
        else:
            require_writable(cache)
