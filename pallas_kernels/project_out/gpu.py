"""The V projection, as a grouped matmul."""

import jax
from jax import Array

from pallas_kernels.common.device import Device
from pallas_kernels.project_out.gpu_tiling import GpuTiling, as_matmul
from pallas_kernels.project_out.operands import ValuesOperands
from pallas_kernels.quant_matmul.gpu import quant_matmul


def project_values(operands: ValuesOperands, tiling: GpuTiling, device: Device) -> Array:
    shapes, tree = jax.tree.flatten(as_matmul(operands))
    pairs = zip(jax.tree.leaves(operands), shapes, strict=True)
    flat = jax.tree.unflatten(tree, [array.reshape(like.shape) for array, like in pairs])
    return quant_matmul(flat, tiling.matmul, device)
