"""NVFP4: e2m1 codes, two a byte, with an e4m3 scale for each 16 inputs and one for the tensor."""

import dataclasses

import numpy as np

from mla_jax.checkpoint.modules import Module
from mla_jax.checkpoint.tensors import Tensor
from mla_jax.runtime.types import FP8

_GROUP = 16
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# A byte's two values. The earlier input is in its low bits.
_PAIRS = np.stack([np.tile(_VALUES, 16), np.repeat(_VALUES, 16)], axis=1)


@dataclasses.dataclass(frozen=True)
class Nvfp4Weight:
    """It reads like a `Tensor` of float32."""

    codes: Tensor
    group_scales: Tensor
    tensor_scale: float
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return str(self.codes)

    def read(self, rows: slice) -> np.ndarray:
        scales = self.group_scales.read(rows).astype(np.float32) * np.float32(self.tensor_scale)
        if not np.isfinite(scales).all():
            raise ValueError(f"{self.group_scales} holds NaN or Inf")
        groups = _PAIRS[self.codes.read(rows)].reshape(*scales.shape, _GROUP)
        return (groups * scales[..., None]).reshape(len(scales), -1)


def is_nvfp4(module: Module) -> bool:
    """No other format has bytes for codes and e4m3 for scales."""
    codes = _codes_part(module)
    if not (module.has(codes) and module.has("weight_scale")):
        return False
    return (module.peek(codes).dtype, module.peek("weight_scale").dtype) == (np.uint8, FP8)


def read_nvfp4(module: Module) -> Nvfp4Weight:
    """For a module that `is_nvfp4`."""
    rows, columns = module.shape
    codes = module.tensor(_codes_part(module), [np.dtype(np.uint8)], [(rows, columns // 2)])
    if columns % _GROUP:
        raise ValueError(f"{codes} has {columns} inputs, expected a multiple of {_GROUP} in NVFP4")
    group_scales = module.peek("weight_scale")
    if group_scales.shape != (rows, columns // _GROUP):
        raise ValueError(
            f"{group_scales} has shape {group_scales.shape}, expected NVFP4's scale for each "
            f"{_GROUP} inputs"
        )
    module.ignore("weight_scale")
    # ModelOpt's scale for the tensor multiplies, and that of compressed-tensors divides.
    is_modelopt = _codes_part(module) == "weight"
    part = "weight_scale_2" if is_modelopt else "weight_global_scale"
    if (scale := module.single(part)) <= 0:
        raise ValueError(f"{module.name}.{part} is {scale}, expected a positive number")
    return Nvfp4Weight(codes, group_scales, scale if is_modelopt else 1 / scale, module.shape)


def _codes_part(module: Module) -> str:
    """compressed-tensors has a name of its own for the codes."""
    return "weight_packed" if module.has("weight_packed") else "weight"
