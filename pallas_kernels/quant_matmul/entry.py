"""The checked way into this folder's kernels."""

from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.quant_matmul import tpu
from pallas_kernels.quant_matmul.gpu_tiling import GpuTiling
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling


def quant_matmul(operands: MatmulOperands, tiling: TpuTiling | GpuTiling, device: Device) -> Array:
    """Returns `[tokens, out]` in x's dtype."""
    operands.check()
    tiling.check(operands, device)
    if isinstance(tiling, TpuTiling):
        return tpu.quant_matmul(operands, tiling, device)
    from pallas_kernels.quant_matmul import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.quant_matmul(operands, tiling, device)
