"""`kv_b_proj` from an export that keeps its K half apart from its V half, as MLX's does."""

import dataclasses

import numpy as np

from mla_jax.checkpoint.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class KvHalves:
    """It reads as the one matrix `[heads * (nope + v), latent]`."""

    keys: Tensor  # [heads, latent, nope]
    values: Tensor  # [heads, v, latent], of the same dtype

    def __str__(self) -> str:
        return f"{self.keys.name} and {self.values}"

    @property
    def dtype(self) -> np.dtype:
        return self.keys.dtype

    @property
    def shape(self) -> tuple[int, int]:
        heads, latent, nope = self.keys.shape
        return heads * (nope + self.values.shape[1]), latent

    def read(self, rows: slice) -> np.ndarray:
        width = self.shape[0] // self.keys.shape[0]
        heads = slice(rows.start // width, -(-rows.stop // width))
        joined = np.concatenate([self.keys.read(heads).swapaxes(1, 2), self.values.read(heads)], 1)
        return joined.reshape(-1, self.shape[1])[rows.start % width :][: rows.stop - rows.start]
