"""The checked way into this folder's kernels."""

from pallas_kernels.common.device import Device
from pallas_kernels.mla_prolog import tpu
from pallas_kernels.mla_prolog.gpu_tiling import GpuTiling
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.qkv.operands import QkvResults
from pallas_kernels.qkv.tpu_tiling import TpuTiling


def mla_prolog(
    operands: PrologOperands, tiling: TpuTiling | GpuTiling, device: Device
) -> QkvResults:
    """Carries out `operands.write` only if the tiling fuses it."""
    operands.check()
    tiling.check(operands, device)
    if isinstance(tiling, TpuTiling):
        return tpu.mla_prolog(operands, tiling, device)
    from pallas_kernels.mla_prolog import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.mla_prolog(operands, tiling, device)
