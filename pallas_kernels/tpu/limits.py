"""The sizes of a TPU's tiles, and the rules that every TPU tiling keeps."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.tiling import require

LANES = 128
SUBLANES = 8
MIB = 2**20

# A tile of q in HBM spans eight heads.
BLOCK_HEADS = SUBLANES
# Eight heads of any multiple of this fill whole lane tiles.
WIDTH_MULTIPLE = LANES // BLOCK_HEADS
# This is big enough to hide a grid step's overhead, and small enough to start computing early.
WEIGHT_BLOCK_BYTES = 9 * MIB // 4
# Small operands and the compiler's own values take this much VMEM.
SPARE_BYTES = 2 * MIB
# These are powers of two, so that a tile's slots never straddle two blocks of SMEM.
_TOKEN_TILES = (256, 128, 64, 32, 16, 8)


def token_tiles(tokens: int) -> Iterator[int]:
    """The usual heights for a tile of tokens, tallest first."""
    if tokens < _TOKEN_TILES[0]:
        yield round_up(tokens, SUBLANES)
    yield from (tile for tile in _TOKEN_TILES if tile <= tokens)


def require_token_tile(block_m: int, tokens: int) -> None:
    is_whole = block_m == round_up(tokens, SUBLANES)
    divides = SUBLANES <= block_m <= tokens and block_m.bit_count() == 1
    require(
        (is_whole or divides) and block_m <= 1024,
        f"block_m, {block_m}, is neither all {tokens} tokens nor a power of two within them",
    )


def require_vmem(needed: int, device: Device) -> None:
    require(
        needed + SPARE_BYTES <= device.on_chip_bytes,
        f"{needed / MIB:.0f} MiB do not fit the VMEM of a {device.kind}",
    )


def refuse_other_blocks(*projections: Projection) -> None:
    """Only weights are scaled by block, and only by 128 inputs."""
    require(
        not any(projection.has_microscales for projection in projections),
        "the TPU kernels do not take MXFP8, whose blocks are a quarter of a lane tile",
    )
    require(
        not any(projection.has_block_inputs for projection in projections),
        'the TPU kernels do not scale inputs by block ("fp8_block" takes the same weights)',
    )


def refuse_float16(*operands: object) -> None:
    nodes = jax.tree.leaves(operands, is_leaf=lambda node: hasattr(node, "dtype"))
    require(all(node.dtype != jnp.float16 for node in nodes), "Mosaic takes no float16 arguments")
