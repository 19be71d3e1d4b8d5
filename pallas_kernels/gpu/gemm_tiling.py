"""The tiles of one projection on Hopper. Every GPU kernel with a matmul holds one of these."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import MX_BLOCK, SCALE_BLOCK, MxQuantizer, Projection, Quantizer
from pallas_kernels.common.tile_math import input_dtype, round_up
from pallas_kernels.common.tiling import require, require_multiple, require_within, resized
from pallas_kernels.common.types import placeholder
from pallas_kernels.gpu import limits
from pallas_kernels.gpu.limits import MOST_CONSUMERS, WGMMA_ROWS

MOST_SPLITS = 8
TALLEST_BLOCK = 2 * WGMMA_ROWS
# A warpgroup can keep this many 32-bit sums in its registers through the main loop.
_LIVE_SUMS, _LIVE_SUMS_WIDENING = 192 * 128, 64 * 128
# Barriers, scales and a reduction's scratch take this much shared memory.
_SPARE_BYTES = 6 * 1024
# A warpgroup's results leave through two strips of 64 rows.
_STAGING_BYTES = 2 * WGMMA_ROWS * 128


def tallest_tile(tokens: int) -> int:
    """The most tokens that a tile of this batch may have. Our own scales are padded to it."""
    return WGMMA_ROWS if tokens <= WGMMA_ROWS else MOST_CONSUMERS * TALLEST_BLOCK


def operand_dtype(quantizer: Quantizer | None, dtype: np.dtype) -> np.dtype:
    """What wgmma gets of a projection's input. It has no microscales, so MXFP8 is widened."""
    is_widened = isinstance(quantizer, MxQuantizer)
    return jnp.dtype(jnp.bfloat16) if is_widened else input_dtype(quantizer, dtype)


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

    @property
    def input_dtype(self) -> np.dtype:
        return operand_dtype(self.projection.quantizer, self.x_dtype)

    @property
    def scales_input_blocks(self) -> bool:
        """Whether the main loop applies the inputs' scales."""
        return self.projection.has_block_inputs and self.input_dtype.itemsize == 1

    @property
    def widens(self) -> bool:
        """Whether 8-bit weights must become 16-bit, in registers, ahead of each product."""
        return self.projection.weight.dtype != self.input_dtype

    @property
    def sums_by_block(self) -> bool:
        """Whether each block of 128 inputs is summed apart, and added outside the tensor cores.

        Block scales need that. So does fp8, which they sum in about 14 bits. The loop for weights
        that must be widened does so too.
        """
        is_scaled = self.projection.block_scale is not None
        return is_scaled or self.projection.weight.dtype == jnp.float8_e4m3fn or self.widens

    @property
    def most_consumers(self) -> int:
        """Two would each widen the same weights, and have no room to gather a cluster's results."""
        return 1 if self.widens or self.epilogue.swapped_bytes_a_token else MOST_CONSUMERS

    @property
    def block_ks(self) -> list[int]:
        """The depths that a step may have, deepest first. The least is one swizzle of 128 bytes."""
        least = 128 // self.projection.weight.dtype.itemsize
        unit = SCALE_BLOCK if self.sums_by_block else least
        depths = dict.fromkeys([4 * unit, 3 * unit, 2 * unit, unit, least])
        return [k for k in depths if k <= unit or k < self.projection.fan_in + unit]

    @property
    def narrowest_tile(self) -> int:
        """TMA reads a tile's scales from a multiple of 16 bytes."""
        return 16 if self.projection.has_microscales else 8

    def widens_ahead(self, tokens: int) -> bool:
        return self.widens and tokens >= limits.WIDEN_AHEAD_TOKENS

    def for_tokens(self, tokens: int) -> "Gemm":
        """As it is launched. For many tokens, XLA has widened the weights."""
        if not self.widens_ahead(tokens):
            return self
        weight = placeholder(self.projection.weight.shape, self.input_dtype)
        return self._replace(
            projection=dataclasses.replace(self.projection, weight=weight, block_scale=None)
        )

    def stored_channels(self, block_n: int) -> int:
        """The rows of a step's weights in shared memory. Widened ones are read 64 at a time."""
        return round_up(block_n, WGMMA_ROWS) if self.widens else block_n

    def takes_width(self, block_n: int) -> bool:
        """Whether wgmma has that many columns. Past 32, integers come only in multiples of 16."""
        multiple = 16 if self.input_dtype == jnp.int8 and block_n > 32 else 8
        multiple = max(multiple, self.narrowest_tile)
        return 0 < block_n <= limits.WGMMA_MOST_COLUMNS and block_n % multiple == 0

    def fits_registers(self, block_m: int, block_n: int, block_k: int = SCALE_BLOCK) -> bool:
        """In summing by block, a step's products for 64 tokens are all in flight together."""
        acc, live, most_live = block_m * block_n, block_m * block_n, _LIVE_SUMS
        if self.widens:  # A step's weights are in the registers too.
            channels = self.stored_channels(block_n)
            live, most_live = max(block_m, block_k // 2) * channels, _LIVE_SUMS_WIDENING
        elif self.sums_by_block:
            live += WGMMA_ROWS * block_n * pl.cdiv(block_k, SCALE_BLOCK)
            most_live = self.epilogue.most_live_by_block
        is_smallest = acc == WGMMA_ROWS * self.epilogue.least_block_n and block_k <= SCALE_BLOCK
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
            require(inputs == jnp.bfloat16, f"{name} has microscales, which {inputs} cannot hold")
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
        channels = gemm.stored_channels(self.block_n)
        slot = (tokens * input_size + channels * weight_size) * self.block_k
        if gemm.projection.has_microscales:
            slot += self.scale_rows(gemm.projection) * channels
        elif gemm.projection.block_scale is not None:
            slot += 4 * self.scale_rows(gemm.projection) * (channels + tokens)
        # Sums of widened weights are transposed in the ring's bytes.
        ring = max(self.stages * slot, 4 * tokens * channels if gemm.widens else 0)
        side = self.side_stages * (epilogue.side_bytes + epilogue.side_bytes_a_token * tokens)
        scratch = self.consumers * _STAGING_BYTES + epilogue.scratch_bytes_a_token * tokens
        if self.consumers > 1:
            return ring + scratch + side + _SPARE_BYTES
        # A lone warpgroup's epilogue reuses the bytes of the ring.
        scratch += epilogue.swapped_bytes_a_token * tokens
        return max(ring, scratch) + side + _SPARE_BYTES

    def check(
        self, gemm: Gemm, tokens: int, width: int, device: Device, *, may_split: bool = False
    ) -> None:
        """The tiles must cover `tokens` by `width` output channels."""
        is_whole = self.block_m in (WGMMA_ROWS, TALLEST_BLOCK)
        require(is_whole, f"block_m, {self.block_m}, is not 64 or 128")
        takes_width = gemm.takes_width(self.block_n)
        require(takes_width, f"wgmma has no {gemm.input_dtype} product {self.block_n} columns wide")
        require_multiple("the output width", width, self.block_n)
        require(
            self.block_k in gemm.block_ks, f"block_k, {self.block_k}, is not in {gemm.block_ks}"
        )
        require_within("consumers", self.consumers, 1, gemm.most_consumers)
        require_within("a tile's tokens", self.tile_tokens, WGMMA_ROWS, tallest_tile(tokens))
        require_within("splits", self.splits, 1, MOST_SPLITS if may_split else 1)
        if self.splits > 1:
            whole_steps = self.splits * round_up(self.block_k, SCALE_BLOCK)
            require_multiple("the input width", gemm.projection.fan_in, whole_steps)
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
