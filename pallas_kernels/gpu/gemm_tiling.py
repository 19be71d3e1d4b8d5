"""The tiles of one projection. Every GPU kernel with a matmul holds one of these."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import B300, Device
from pallas_kernels.common.operands import MX_BLOCK, SCALE_BLOCK, MxQuantizer, Projection, Quantizer
from pallas_kernels.common.tile_math import input_dtype, round_up
from pallas_kernels.common.tiling import require, require_multiple, require_within, resized
from pallas_kernels.common.types import Leaf, placeholder
from pallas_kernels.gpu import limits
from pallas_kernels.gpu.limits import MOST_CONSUMERS, TCGEN05_ROWS, WGMMA_ROWS

MOST_SPLITS = 8
TALLEST_BLOCK = 2 * WGMMA_ROWS
# A warpgroup can keep this many 32-bit sums in its registers through the main loop.
_LIVE_SUMS = 192 * 128
_WIDENED_CHANNELS = 128  # Or, where it widens weights, those of a slab of tokens by this many.
# Barriers, scales and a reduction's scratch take this much shared memory.
_SPARE_BYTES = 6 * 1024
# A warpgroup's results leave through two strips, each of this many bytes a token.
_STRIP_BYTES = 128


def tallest_tile(tokens: int) -> int:
    """The most tokens that a tile of this batch may have. Our own scales are padded to it."""
    return WGMMA_ROWS if tokens <= WGMMA_ROWS else MOST_CONSUMERS * TALLEST_BLOCK


def widens_input(quantizer: Quantizer[Leaf] | None, is_blackwell: bool) -> bool:
    """wgmma has no microscales, so MXFP8 becomes bfloat16 for it."""
    return isinstance(quantizer, MxQuantizer) and not is_blackwell


class Epilogue(NamedTuple):
    """What a kernel's own work after the main loop takes."""

    # The sums that a warpgroup can keep in its registers beside that work.
    most_acc: int = 128 * 128
    # The same through a main loop that sums by block, the products in flight included.
    most_live_by_block: int = _LIVE_SUMS
    # A tile cannot be narrower than this, so one of this width is taken even if it spills.
    least_block_n: int = 0
    # It may have a feed of its own, from the side, and scratch. Both may grow with the tokens.
    side_steps: int = 0
    side_bytes: int = 0
    side_bytes_a_token: int = 0
    scratch_bytes_a_token: int = 0
    # Where the blocks of a cluster swap their results, they gather them in shared memory.
    swapped_bytes_a_token: int = 0
    # Whether another product has blocks in its launch, which should find room on the same SMs.
    shares_launch: bool = False


# This one only scales and stores. With it, ptxas spills a full set of sums by block.
LIGHT_EPILOGUE = Epilogue(most_acc=_LIVE_SUMS, most_live_by_block=144 * 128)


class Gemm(NamedTuple):
    """The shapes of a product: a projection, and the dtype of the hidden states."""

    projection: Projection
    x_dtype: np.dtype
    epilogue: Epilogue = Epilogue()
    groups: int = 1  # A tile lies within one group of the outputs.
    is_blackwell: bool = False

    @property
    def slab(self) -> int:
        """The rows of one product."""
        return TCGEN05_ROWS if self.is_blackwell else WGMMA_ROWS

    @property
    def input_dtype(self) -> np.dtype:
        """As the tensor cores get it."""
        if widens_input(self.projection.quantizer, self.is_blackwell):
            return jnp.dtype(jnp.bfloat16)
        return input_dtype(self.projection.quantizer, self.x_dtype)

    @property
    def widens(self) -> bool:
        """Whether 8-bit weights must become 16-bit, in registers, ahead of each product."""
        return self.projection.weight.dtype != self.input_dtype

    @property
    def sums_by_block(self) -> bool:
        """Whether each block of 128 inputs is summed apart, and added outside the tensor cores.

        Block scales need that, but for Blackwell's microscales. So does fp8, which Hopper sums in
        about 14 bits. The loop for weights that must be widened does so too.
        """
        if self.widens or self.projection.has_microscales:
            return self.widens
        is_fp8 = self.projection.weight.dtype == jnp.float8_e4m3fn
        return self.projection.block_scale is not None or is_fp8

    @property
    def most_consumers(self) -> int:
        """Two would each widen the same weights, and have no room to gather a cluster's results."""
        is_alone = self.widens or self.epilogue.swapped_bytes_a_token or self.is_blackwell
        return 1 if is_alone else MOST_CONSUMERS

    @property
    def block_ks(self) -> list[int]:
        """The depths that a step may have, deepest first. The least is one swizzle of 128 bytes."""
        least = 128 // self.projection.weight.dtype.itemsize
        return [n * least for n in (4, 3, 2, 1) if (n - 1) * least < self.projection.fan_in]

    @property
    def narrowest_product(self) -> int:
        return 16 if self.is_blackwell else 8

    @property
    def narrowest_tile(self) -> int:
        """TMA reads a tile's microscales from a multiple of 16 bytes."""
        return 16 if self.projection.has_microscales else self.narrowest_product

    def widens_ahead(self, tokens: int) -> bool:
        return self.widens and tokens >= limits.WIDEN_AHEAD_TOKENS

    def as_launched(self, tokens: int, device: Device) -> "Gemm":
        """For many tokens, XLA has widened the weights."""
        gemm = self._replace(is_blackwell=device.is_blackwell)
        if not gemm.widens_ahead(tokens):
            return gemm
        weight = placeholder(self.projection.weight.shape, gemm.input_dtype)
        widened = dataclasses.replace(self.projection, weight=weight, block_scale=None)
        return gemm._replace(projection=widened)

    def stored_channels(self, block_n: int) -> int:
        """The rows of a step's weights in shared memory. Widened ones are read a slab at a time."""
        return round_up(block_n, self.slab) if self.widens else block_n

    def scaled_channels(self, block_n: int) -> int:
        """The same for their block scales. Blackwell takes microscales a slab at a time too."""
        is_padded = self.widens or self.projection.has_microscales
        return round_up(block_n, self.slab) if is_padded else block_n

    def takes_width(self, block_n: int) -> bool:
        """Whether a product has that many columns. Past 32, integers come in multiples of 16."""
        multiple = 16 if self.input_dtype == jnp.int8 and block_n > 32 else self.narrowest_tile
        most = TCGEN05_ROWS if self.is_blackwell else limits.WGMMA_MOST_COLUMNS
        return 0 < block_n <= most and block_n % multiple == 0

    def fits_registers(self, block_m: int, block_n: int, block_k: int = SCALE_BLOCK) -> bool:
        """In summing by block, a step has all its products for a slab in flight together."""
        acc, live, most_live = block_m * block_n, block_m * block_n, _LIVE_SUMS
        if self.widens:  # A step's weights are in the registers too.
            live = max(block_m, block_k * self.slab // SCALE_BLOCK) * self.stored_channels(block_n)
            most_live = self.slab * _WIDENED_CHANNELS
        elif self.sums_by_block:
            live += self.slab * block_n * pl.cdiv(block_k, SCALE_BLOCK)
            most_live = self.epilogue.most_live_by_block
        is_smallest = acc == self.slab * self.epilogue.least_block_n and block_k <= SCALE_BLOCK
        has_room = acc <= self.epilogue.most_acc and live <= most_live
        return has_room or is_smallest

    def check(self, name: str) -> None:
        inputs, weights = self.input_dtype, self.projection.weight.dtype
        # 8-bit weights are widened to the inputs' dtype.
        stored_floats = () if weights.itemsize == 1 else (weights,)
        limits.require_wgmma_dtypes(f"{name}'s input", inputs, *stored_floats)
        is_summable = self.projection.block_scale is None or inputs != jnp.int8
        require(is_summable, f"{name} has block scales on int8 products")
        narrowest = min(inputs.itemsize, weights.itemsize)
        require_multiple(f"{name}'s input width", self.projection.fan_in, 32 // narrowest)
        if self.projection.has_block_inputs:
            require_multiple(f"{name}'s input width", self.projection.fan_in, SCALE_BLOCK)
        if self.projection.has_microscales:
            can_hold = inputs == jnp.bfloat16 or not self.widens
            require(can_hold, f"{name} has microscales, which {inputs} cannot hold")
        require_multiple(f"{name}'s output width", self.projection.fan_out, self.narrowest_tile)
        limits.require_row(f"{name}'s input width", self.projection.fan_in)


@dataclasses.dataclass(frozen=True)
class GemmTiling:
    block_m: int  # tokens of a warpgroup
    block_n: int  # output channels
    block_k: int  # inputs of a step
    stages: int  # steps whose operands shared memory holds at once
    side_stages: int = 0  # the same for the epilogue's feed
    consumers: int = 1  # warpgroups that multiply. Two get a third, which copies for them.
    splits: int = 1  # tasks that share the inputs of a tile, and whose sums a later launch adds

    @property
    def tile_tokens(self) -> int:
        return self.consumers * self.block_m

    def scale_rows(self, projection: Projection) -> int:
        """The blocks of scales that a step copies. Its slot must be a multiple of 128 bytes."""
        if projection.has_microscales:
            return round_up(self.block_k // MX_BLOCK, 4)
        return round_up(pl.cdiv(self.block_k, SCALE_BLOCK), 32 // math.gcd(self.block_n, 32))

    def count_steps(self, projection: Projection) -> int:
        return pl.cdiv(projection.fan_in // self.splits, self.block_k)

    def shared_bytes(self, gemm: Gemm) -> int:
        """An upper estimate."""
        epilogue, tokens = gemm.epilogue, self.tile_tokens
        input_size, weight_size = gemm.input_dtype.itemsize, gemm.projection.weight.dtype.itemsize
        channels, scaled = gemm.stored_channels(self.block_n), gemm.scaled_channels(self.block_n)
        slot = (tokens * input_size + channels * weight_size) * self.block_k
        if gemm.projection.has_microscales:
            slot += self.scale_rows(gemm.projection) * (scaled + tokens)
        elif gemm.projection.block_scale is not None:
            slot += 4 * self.scale_rows(gemm.projection) * (scaled + tokens)
        ring = self.stages * slot
        if gemm.widens:  # Blackwell stages the weights. The sums are transposed in these bytes.
            staged = gemm.slab * SCALE_BLOCK * input_size if gemm.is_blackwell else 0
            ring = max(ring + staged, 4 * tokens * channels)
        side = self.side_stages * (epilogue.side_bytes + epilogue.side_bytes_a_token * tokens)
        strips = 2 * gemm.slab * _STRIP_BYTES
        scratch = self.consumers * strips + epilogue.scratch_bytes_a_token * tokens
        if self.consumers > 1:
            return ring + scratch + side + _SPARE_BYTES
        # A lone warpgroup's epilogue reuses the bytes of the ring.
        scratch += epilogue.swapped_bytes_a_token * tokens
        return max(ring, scratch) + side + _SPARE_BYTES

    def check(
        self, gemm: Gemm, tokens: int, width: int, device: Device, *, may_split: bool = False
    ) -> None:
        """The tiles must cover `tokens` by `width` output channels."""
        has_dtype = gemm.input_dtype != jnp.int8 or device.capability != B300
        require(has_dtype, f"{device.kind} has no int8 product")
        heights = sorted({gemm.slab, TALLEST_BLOCK})
        require(self.block_m in heights, f"block_m, {self.block_m}, is not in {heights}")
        takes_width = gemm.takes_width(self.block_n)
        require(takes_width, f"there is no {gemm.input_dtype} product {self.block_n} columns wide")
        require_multiple("the output width", width, self.block_n)
        require(
            self.block_k in gemm.block_ks, f"block_k, {self.block_k}, is not in {gemm.block_ks}"
        )
        require_within("consumers", self.consumers, 1, gemm.most_consumers)
        tallest = max(tallest_tile(tokens), gemm.slab)
        require_within("a tile's tokens", self.tile_tokens, gemm.slab, tallest)
        require_within("splits", self.splits, 1, MOST_SPLITS if may_split else 1)
        if self.splits > 1:
            require_multiple("the input width", gemm.projection.fan_in, self.splits * SCALE_BLOCK)
            require_multiple("a split", gemm.projection.fan_in // self.splits, self.block_k)
        steps, side_steps = self.count_steps(gemm.projection), gemm.epilogue.side_steps
        require_within("stages", self.stages, min(steps, 2), min(steps, 8))
        require_within("side_stages", self.side_stages, min(side_steps, 1), min(side_steps, 8))
        fits = gemm.fits_registers(self.block_m, self.block_n, self.block_k)
        require(
            fits, f"the sums of a {self.block_m} x {self.block_n} tile do not fit the registers"
        )
        needed = self.shared_bytes(gemm)
        require(needed <= device.on_chip_bytes, f"{needed} bytes do not fit shared memory")

    def neighbours(self) -> Iterator["GemmTiling"]:
        """`consumers` is left alone, since the products of a launch must agree on it."""
        yield from resized(self, "block_m", "block_n", "block_k", "splits")
        for change in (-1, 1):
            yield dataclasses.replace(self, stages=self.stages + change)
            yield dataclasses.replace(self, side_stages=self.side_stages + change)
