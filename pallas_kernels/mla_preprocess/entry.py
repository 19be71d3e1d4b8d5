"""The checked way into this folder's kernels."""

from pallas_kernels.common.device import Device
from pallas_kernels.mla_preprocess import tpu
from pallas_kernels.mla_preprocess.gpu_tiling import GpuTiling
from pallas_kernels.mla_preprocess.operands import PreprocessOperands
from pallas_kernels.qkv.operands import QkvResults
from pallas_kernels.qkv.tpu_tiling import TpuTiling


def mla_preprocess(
    operands: PreprocessOperands, tiling: TpuTiling | GpuTiling, device: Device
) -> QkvResults:
    """Carries out `operands.write` only if the tiling fuses it."""
    operands.check()
    tiling.check(operands, device)
    if isinstance(tiling, TpuTiling):
        return tpu.mla_preprocess(operands, tiling, device)
    from pallas_kernels.mla_preprocess import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.mla_preprocess(operands, tiling, device)
