"""The GPU matmul's tiles."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import MX_BLOCK
from pallas_kernels.common.tiling import Tiling, require_multiple
from pallas_kernels.gpu.gemm_planner import side_by_side
from pallas_kernels.gpu.gemm_tiling import LIGHT_EPILOGUE, Gemm, GemmTiling
from pallas_kernels.gpu.limits import WIDEN_AHEAD_TOKENS
from pallas_kernels.quant_matmul.operands import MatmulOperands


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[MatmulOperands]):
    gemm: GemmTiling

    @classmethod
    def default(cls, operands: MatmulOperands, device: Device) -> Self:
        return cls(*side_by_side([_checked_gemm(operands)], len(operands.x), device)[0])

    def check(self, operands: MatmulOperands, device: Device) -> None:
        self.gemm.check(_checked_gemm(operands), len(operands.x), operands.group_outputs, device)

    def neighbours(self, operands: MatmulOperands, device: Device) -> Iterator[Self]:
        yield from map(type(self), self.gemm.neighbours())
        for tilings in side_by_side([_checked_gemm(operands)], len(operands.x), device):
            yield type(self)(*tilings)

    def expected_loss(self, operands: MatmulOperands, device: Device) -> str | None:
        tokens, is_float = len(operands.x), operands.projection.weight.dtype.itemsize > 1
        # XLA may copy a layer out of a stack first, which only a long batch repays.
        if is_float and (operands.layer is None or tokens >= WIDEN_AHEAD_TOKENS):
            return "with float weights there is nothing to fuse, and it calls cuBLAS"
        return _checked_gemm(operands).expected_loss(tokens)


def _checked_gemm(operands: MatmulOperands) -> Gemm:
    gemm = Gemm(operands.projection, operands.dtype, LIGHT_EPILOGUE, operands.groups)
    gemm.check("the projection")
    narrowest = MX_BLOCK if operands.projection.has_microscales else 8
    require_multiple("a group's outputs", operands.group_outputs, narrowest)
    return gemm
