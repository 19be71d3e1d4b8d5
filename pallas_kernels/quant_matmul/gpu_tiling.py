"""The GPU matmul's tiles."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling, require_multiple
from pallas_kernels.gpu.gemm_planner import side_by_side
from pallas_kernels.gpu.gemm_tiling import LIGHT_EPILOGUE, TALLEST_BLOCK, Gemm, GemmTiling
from pallas_kernels.gpu.limits import WIDEN_AHEAD_TOKENS
from pallas_kernels.quant_matmul.operands import MatmulOperands


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[MatmulOperands]):
    gemm: GemmTiling

    @classmethod
    def default(cls, operands: MatmulOperands, device: Device) -> Self:
        return cls(*_plans(operands, device)[0]).checked(operands, device)

    def check(self, operands: MatmulOperands, device: Device) -> None:
        gemm, may_split = _checked_gemm(operands, device), _may_split(operands, device)
        self.gemm.check(gemm, len(operands.x), operands.group_outputs, device, may_split=may_split)

    def neighbours(self, operands: MatmulOperands, device: Device) -> Iterator[Self]:
        yield from map(type(self), self.gemm.neighbours())
        for tilings in _plans(operands, device):
            yield type(self)(*tilings)

    def expected_loss(self, operands: MatmulOperands, device: Device) -> str | None:
        tokens, gemm = len(operands.x), _gemm(operands, device)
        if gemm.widens_ahead(tokens):
            return "it too widens the weights once for so many tokens, and then calls cuBLAS"
        # XLA may copy a layer out of a stack first, which only a long batch repays.
        is_float = operands.projection.weight.dtype.itemsize > 1
        if is_float and (operands.layer is None or tokens >= WIDEN_AHEAD_TOKENS):
            return "with float weights there is nothing to fuse, and it calls cuBLAS"
        return None


def _may_split(operands: MatmulOperands, device: Device) -> bool:
    """XLA adds the shares up, as a part of whatever it does next. A kernel follows the groups."""
    is_decode = len(operands.x) <= TALLEST_BLOCK
    return is_decode and operands.groups == 1 and _gemm(operands, device).widens


def _plans(operands: MatmulOperands, device: Device) -> list[list[GemmTiling]]:
    gemms = [_checked_gemm(operands, device)]
    return side_by_side(gemms, len(operands.x), device, may_split=_may_split(operands, device))


def _gemm(operands: MatmulOperands, device: Device) -> Gemm:
    return Gemm(
        operands.projection, operands.dtype, LIGHT_EPILOGUE, operands.groups, device.is_blackwell
    )


def _checked_gemm(operands: MatmulOperands, device: Device) -> Gemm:
    gemm = _gemm(operands, device)
    gemm.check("the projection")
    require_multiple("a group's outputs", operands.group_outputs, gemm.narrowest_tile)
    return gemm.as_launched(len(operands.x), device)
