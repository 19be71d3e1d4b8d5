"""The checked way into this folder's kernel."""

from pallas_kernels.common.device import Device
from pallas_kernels.expanded_attention.gpu_tiling import GpuTiling
from pallas_kernels.expanded_attention.operands import ExpandedOperands, Running


def expanded_attention(operands: ExpandedOperands, tiling: GpuTiling, device: Device) -> Running:
    """Takes the piece into the running results, in place."""
    operands.check()
    tiling.check(operands, device)
    from pallas_kernels.expanded_attention import gpu  # Not every JAX has Mosaic GPU.

    return gpu.expanded_attention(operands, tiling, device)
