"""One module's low-rank update, and how it is merged."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.checkpoint.modules import STORED_FLOATS, Module
from mla_jax.checkpoint.tensors import Tensor
from mla_jax.runtime.types import F32

_DOWN, _UP, _BIAS = "lora_A.weight", "lora_B.weight", "lora_B.bias"
_MAGNITUDES = "lora_magnitude_vector", "lora_magnitude_vector.weight"


class Lora(NamedTuple):
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    gain: float
    bias: np.ndarray | None  # of `up`
    magnitude: np.ndarray | None  # DoRA's: the norm that each merged row is given

    def merge(self, weight: Array, bias: Array | None, span: slice) -> tuple[Array, Array | None]:
        """Some output channels, in float32."""
        update = self.up.read(span).astype(F32) @ self.down.read().astype(F32)
        merged = np.asarray(weight).astype(F32) + np.float32(self.gain) * update
        if self.magnitude is not None:
            merged *= (self.magnitude[span] / np.linalg.norm(merged, axis=1))[:, None]
        if self.bias is not None:
            bias = jnp.asarray(self.gain * self.bias[span]) + (0 if bias is None else bias)
        return jnp.asarray(merged), bias


def has_lora(module: Module) -> bool:
    return module.has(_DOWN) or module.has(_UP)


def read_lora(module: Module, rank: int, gain: float, *, is_dora: bool) -> Lora:
    """The matrices are checked, and stay on disk."""
    fan_out, fan_in = module.shape
    shapes, matrices = {_DOWN: (rank, fan_in), _UP: (fan_out, rank)}, []
    for part, shape in shapes.items():
        if (tensor := module.peek(part)).shape != shape:
            raise ValueError(
                f"{tensor} has shape {tensor.shape}, expected {shape}, for a rank of {rank} on a "
                f"weight of {module.shape}: the adapter may be for another model"
            )
        module.floats(part, shape)
        matrices.append(module.tensor(part, STORED_FLOATS, [shape]))
    bias = module.floats(_BIAS, (fan_out,)) if module.has(_BIAS) else None
    magnitude = None
    if is_dora:
        magnitude = module.floats(next(filter(module.has, _MAGNITUDES), _MAGNITUDES[0]), (fan_out,))
    return Lora(matrices[0], matrices[1], gain, bias, magnitude)
