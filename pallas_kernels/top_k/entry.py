"""The checked way into this folder's kernels."""

from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.top_k import tpu
from pallas_kernels.top_k.gpu_tiling import GpuTiling
from pallas_kernels.top_k.operands import TopKOperands
from pallas_kernels.top_k.tpu_tiling import TpuTiling


def top_k(operands: TopKOperands, tiling: TpuTiling | GpuTiling, device: Device) -> Array:
    operands.check()
    tiling.check(operands, device)
    if isinstance(tiling, TpuTiling):
        return tpu.top_k(operands, tiling, device)
    from pallas_kernels.top_k import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.top_k(operands, tiling, device)
