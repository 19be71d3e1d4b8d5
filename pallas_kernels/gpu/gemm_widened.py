"""The main loop for 8-bit weights under 16-bit inputs. Its products are transposed.

Only wgmma's left operand may be in registers, where the weights are widened. So they lie along a
product's rows, and the tokens along its columns, of which it may have as few as eight.
"""

import dataclasses
import functools
import itertools

from jax import Array

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.operands import MX_BLOCK, SCALE_BLOCK
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu import mma
from pallas_kernels.gpu.gemm_tiling import GemmTiling
from pallas_kernels.gpu.launch import Block
from pallas_kernels.gpu.memory import full, load, operand, spread, store, through_shared
from pallas_kernels.gpu.ring import Operands, Ring
from pallas_kernels.gpu.tensor_cores import TensorCores
from pallas_kernels.gpu.widening import widen, widen_microscaled

_MOST_COLUMNS = 64  # The registers have no room for a wider product beside the sums.


@dataclasses.dataclass(frozen=True)
class WidenedLoop:
    """Its sums are a tile for each *run* of tokens and each slab of channels, in that order."""

    tiling: GemmTiling
    tokens: int  # that a tile has, rounded up to a product's columns
    cores: TensorCores

    def multiply(self, ring: Ring[Operands], block: Block, staged: Ref | None) -> list[Array]:
        """Through `staged`, where no operand may be in registers."""

        def add_step(slot: Operands, totals: list[Array]) -> list[Array]:
            totals, pieces = list(totals), list(itertools.product(self._spans, self._slabs))
            if staged is None and len(self._runs) == 1:
                # Each piece is widened while the one before it is multiplied.
                pairs = [functools.partial(self._pair, slot, *piece) for piece in pieces]
                products = self.cores.multiply_as_made(pairs, self.tokens)
                for (span, slab), product in zip(pieces, products, strict=True):
                    totals[slab] += self._scaled(product, slot, span, slab)
            else:
                for span, slab in pieces:
                    self._add_piece(totals, slot, span, slab, staged)
            block.fence_loads()
            return totals

        shapes = [(self.cores.ROWS, int(run.size)) for run in self._runs for _ in self._slabs]
        return ring.fold(add_step, [full(shape, 0, self.cores.TILE) for shape in shapes])

    def upright(self, totals: list[Array]) -> list[Array]:
        """Through shared memory, to slabs of tokens. Rows past the tokens may be anything."""
        rows, block_m, block_n = self.cores.ROWS, self.tiling.block_m, self.tiling.block_n

        def transpose(turned: Ref) -> list[Array]:
            places = itertools.product(self._runs, self._slabs)
            for (run, slab), total in zip(places, totals, strict=True):
                target = mma.transposed(turned.at[run, self._channels(slab)])
                store(target, plgpu.layout_cast(total, self.cores.TRANSPOSED))
            slabs = (turned.at[pl.ds(at, rows)] for at in range(0, block_m, rows))
            return [load(slab, self.cores.TILE)[:, :block_n] for slab in slabs]

        return through_shared(transpose, operand((block_m, round_up(block_n, rows)), F32))

    def _add_piece(
        self, totals: list[Array], slot: Operands, span: pl.Slice, slab: int, staged: Ref | None
    ) -> None:
        weights = self._widened(slot, span, slab)
        if staged is not None:
            store(staged, weights)
            plgpu.commit_smem()
        for i, run in enumerate(self._runs):
            right = mma.transposed(slot.values.at[run, span])
            (product,) = self.cores.multiply((weights if staged is None else staged, right))
            totals[i * len(self._slabs) + slab] += self._scaled(product, slot, span, slab)

    def _pair(self, slot: Operands, span: pl.Slice, slab: int) -> tuple[Array, Ref]:
        right = mma.transposed(slot.values.at[self._runs[0], span])
        return self._widened(slot, span, slab), right

    def _widened(self, slot: Operands, span: pl.Slice, slab: int) -> Array:
        layout, scales = self.cores.TILE, slot.weight_scales
        codes = load(slot.weights.at[self._channels(slab), span], layout)
        if scales is None or scales.dtype == F32:
            return widen(codes, slot.values.dtype)
        blocks = pl.ds(span.start // MX_BLOCK, span.size // MX_BLOCK)
        return widen_microscaled(codes, scales.at[blocks, self._channels(slab)], layout)

    def _scaled(self, product: Array, slot: Operands, span: pl.Slice, slab: int) -> Array:
        if slot.weight_scales is None or slot.weight_scales.dtype != F32:
            return product
        layout = self.cores.TILE
        scales = slot.weight_scales.at[span.start // SCALE_BLOCK, self._channels(slab)]
        return product * spread(load(scales, layout.reduce(1)), product.shape, 0, layout)

    def _channels(self, slab: int) -> pl.Slice:
        return pl.ds(slab * self.cores.ROWS, self.cores.ROWS)

    @property
    def _slabs(self) -> range:
        return range(pl.cdiv(self.tiling.block_n, self.cores.ROWS))

    @property
    def _spans(self) -> list[pl.Slice]:
        return [pl.ds(at, SCALE_BLOCK) for at in range(0, self.tiling.block_k, SCALE_BLOCK)]

    @property
    def _runs(self) -> list[pl.Slice]:
        starts = range(0, self.tokens, _MOST_COLUMNS)
        return [pl.ds(at, min(self.tokens - at, _MOST_COLUMNS)) for at in starts]
