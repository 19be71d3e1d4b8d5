"""The V projection's tiles. A step always has eight heads, or all if there are fewer."""

import dataclasses
from typing import Self

from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.tiling import Tiling, require_multiple
from pallas_kernels.project_out.operands import ValuesOperands
from pallas_kernels.tpu import limits
from pallas_kernels.tpu.limits import BLOCK_HEADS, WIDTH_MULTIPLE


@dataclasses.dataclass(frozen=True)
class TpuTiling(Tiling[ValuesOperands]):
    block_m: int  # tokens of a grid step

    @classmethod
    def default(cls, operands: ValuesOperands, device: Device) -> Self:
        _check_operands(operands)
        for block_m in limits.token_tiles(len(operands.latents)):
            if (tiling := cls(block_m)).is_valid(operands, device):
                return tiling
        raise Unsupported(f"eight heads' V projections do not fit the VMEM of a {device.kind}")

    def check(self, operands: ValuesOperands, device: Device) -> None:
        _check_operands(operands)
        limits.require_token_tile(self.block_m, len(operands.latents))
        width, latent = operands.value_up.shape[-2:]
        elements = BLOCK_HEADS * (self.block_m * (latent + width) + width * latent)
        # Blocks are double-buffered and kept once more as values, at most in float32.
        limits.require_vmem(3 * 4 * elements, device)


def _check_operands(operands: ValuesOperands) -> None:
    limits.refuse_float16(operands.latents, operands.value_up)
    heads, width, _ = operands.value_up.shape[-3:]
    if heads > BLOCK_HEADS:
        require_multiple("the value width", width, WIDTH_MULTIPLE)
