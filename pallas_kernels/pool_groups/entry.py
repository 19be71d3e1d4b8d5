"""The checked way into this folder's kernel."""

from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.pool_groups.gpu_tiling import GpuTiling
from pallas_kernels.pool_groups.operands import PoolOperands


def pool_groups(operands: PoolOperands, tiling: GpuTiling, device: Device) -> Array:
    operands.check()
    tiling.check(operands, device)
    from pallas_kernels.pool_groups import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.pool_groups(operands, tiling, device)
