"""The checked way into this folder's kernels."""

from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.project_out import tpu
from pallas_kernels.project_out.operands import ValuesOperands
from pallas_kernels.project_out.tpu_tiling import TpuTiling


def project_values(operands: ValuesOperands, tiling: TpuTiling, device: Device) -> Array:
    """Returns `[tokens, heads * v]` in the latents' dtype."""
    operands.check()
    tiling.check(operands, device)
    return tpu.project_values(operands, tiling, device)
