"""Names the formats that we do not read, from the tensors that they leave."""

import numpy as np

from mla_jax.checkpoint.modules import Module
from pallas_kernels.common.operands import MX_BLOCK

# The first of these that a module has gives its format away.
_BY_TENSOR = {
    "qweight": "packed integers, as AWQ and GPTQ store them",
    "weight.absmax": "bitsandbytes' 4 bits",
    "SCB": "bitsandbytes' LLM.int8",
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "biases": "MLX's packed integers",
    "bitmask": "a sparse bitmask",
}


def foreign_storage(module: Module) -> str | None:
    """The format, if it does not store a float or an 8-bit code for each weight."""
    for part, name in _BY_TENSOR.items():
        if module.has(part):
            return name
    if module.has("weight_packed"):
        return "MXFP4" if _has_microscales(module) else "the packed integers of compressed-tensors"
    weight, (rows, columns) = module.peek("weight"), module.shape
    if weight.dtype.itemsize == 1 and weight.shape == (rows, columns / 2):
        return "MXFP4" if _has_microscales(module) else "4-bit codes, two a byte"
    if weight.dtype == np.uint8 and weight.shape == (rows / 2, columns):
        return "4-bit codes, two a byte"
    return "integers packed into 32-bit words" if weight.dtype == np.int32 else None


def _has_microscales(module: Module) -> bool:
    grid = module.shape[0], module.shape[1] // MX_BLOCK
    scales = (module.peek(part) for part in module.parts if "scale" in part)
    return any(scale.shape == grid and scale.dtype.itemsize == 1 for scale in scales)
