"""The checked way into this folder's kernels."""

from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.write_cache import tpu
from pallas_kernels.write_cache.gpu_tiling import GpuTiling
from pallas_kernels.write_cache.operands import WriteOperands
from pallas_kernels.write_cache.tpu_tiling import TpuTiling


def write_rows(operands: WriteOperands, tiling: TpuTiling | GpuTiling, device: Device) -> Array:
    """Returns the updated array."""
    operands.check()
    tiling.check(operands, device)
    if isinstance(tiling, TpuTiling):
        return tpu.write_rows(operands, tiling, device)
    from pallas_kernels.write_cache import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.write_rows(operands, tiling, device)
