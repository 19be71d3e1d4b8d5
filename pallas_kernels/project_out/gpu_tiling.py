"""On a GPU the V projection is the matmul's kernel, with a group for each head."""

import dataclasses
from collections.abc import Iterator
from typing import Self

from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.common.types import placeholder
from pallas_kernels.gpu.gemm_tiling import TALLEST_BLOCK
from pallas_kernels.project_out.operands import ValuesOperands
from pallas_kernels.quant_matmul.gpu_tiling import GpuTiling as MatmulTiling
from pallas_kernels.quant_matmul.operands import MatmulOperands


@dataclasses.dataclass(frozen=True)
class GpuTiling(Tiling[ValuesOperands]):
    matmul: MatmulTiling

    @classmethod
    def default(cls, operands: ValuesOperands, device: Device) -> Self:
        return cls(MatmulTiling.default(as_matmul(operands), device))

    def check(self, operands: ValuesOperands, device: Device) -> None:
        self.matmul.check(as_matmul(operands), device)

    def neighbours(self, operands: ValuesOperands, device: Device) -> Iterator[Self]:
        return map(type(self), self.matmul.neighbours(as_matmul(operands), device))

    def expected_loss(self, operands: ValuesOperands, device: Device) -> str | None:
        """In a decode, the kernel starts early, and copies no layer out of a stack."""
        if len(operands.latents) > TALLEST_BLOCK:
            return "it is a plain batched product, with nothing to fuse"
        return None


def as_matmul(operands: ValuesOperands) -> MatmulOperands:
    """As shapes."""
    (tokens, heads, latent), value_up = operands.latents.shape, operands.value_up
    x = placeholder((tokens, heads * latent), operands.latents.dtype)
    *layers, _, v, _ = value_up.shape
    weight = placeholder((*layers, heads * v, latent), value_up.dtype)
    return MatmulOperands(x, Projection(weight), operands.layer, groups=heads)
