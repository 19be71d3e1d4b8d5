"""The checked way into this folder's kernels."""

from pallas_kernels.common.device import Device
from pallas_kernels.paged_attention import tpu_groups
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands
from pallas_kernels.paged_attention.tpu_tiling import TpuTiling


def paged_attention(
    operands: AttentionOperands, tiling: TpuTiling | GpuTiling, device: Device
) -> Attended:
    """Returns the attended latents, and their log-sum-exp if the operands ask for it."""
    operands.check()
    tiling.check(operands, device)
    if isinstance(tiling, TpuTiling):
        return tpu_groups.paged_attention(operands, tiling, device)
    from pallas_kernels.paged_attention import gpu  # Not every JAX that we support has Mosaic GPU.

    return gpu.paged_attention(operands, tiling, device)
