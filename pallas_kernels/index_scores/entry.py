"""The checked way into this folder's kernels."""

from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.index_scores import tpu
from pallas_kernels.index_scores.gpu_tiling import GpuTiling
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.index_scores.tpu_tiling import TpuTiling


def index_scores(operands: ScoreOperands, tiling: TpuTiling | GpuTiling, device: Device) -> Array:
    operands.check()
    tiling.check(operands, device)
    if isinstance(tiling, TpuTiling):
        return tpu.index_scores(operands, tiling, device)
    from pallas_kernels.index_scores import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.index_scores(operands, tiling, device)
