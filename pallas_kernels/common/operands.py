"""The operands that several kernels share. Inside a kernel these records hold refs.

Vectors are `[1, n]` and scalars `[1, 1]`, as a kernel reads them, so no call reshapes them. In a
stack of layers every array has one more axis in front. `check` takes it as `layers`.
"""

import dataclasses
from typing import NamedTuple, cast

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.records import megabytes, record, static, summary

SCALE_BLOCK = 128  # This many inputs share a block scale.


@record
class Quantizer:
    """How a projection's input becomes codes of `dtype`."""

    dtype: np.dtype = static()
    # [1, 2]: a static scale and offset, together since a lone value costs a TPU one more op.
    # None scales each token by its own amax.
    affine: Array | None = None
    via_fp16: bool = static(default=False)  # Ascend rounds to float16 on the way to int8.


@record
class BlockQuantizer(Quantizer):
    """Scales each block of a token's inputs by its own amax. The weights have block scales too."""


@record
class Projection:
    """A linear map from `quantize`, as an opaque pytree.

    It computes `(quantizer(x) @ weight.T + code_bias) * scale + bias`.
    """

    weight: Array  # [out, in]
    scale: Array | None = None  # [1, out]
    code_bias: Array | None = None  # int32 [1, out], which cancels the quantiser's offset
    bias: Array | None = None  # [1, out]
    quantizer: Quantizer | None = None
    # [blocks of inputs, out]. It is spread over the outputs, so that rows can move and shard.
    block_scale: Array | None = None

    def __repr__(self) -> str:
        if self.quantizer is None:
            inputs = "float"
        elif self.has_block_inputs:
            inputs = "per-block"
        else:
            inputs = "per-token" if self.quantizer.affine is None else "static"
        return f"Projection({summary(self.weight)}, {inputs} inputs, {megabytes(self)})"

    @property
    def fan_out(self) -> int:
        return self.weight.shape[-2]

    @property
    def fan_in(self) -> int:
        return self.weight.shape[-1]

    @property
    def has_block_inputs(self) -> bool:
        return isinstance(self.quantizer, BlockQuantizer)

    @property
    def vectors(self) -> "Projection":
        """Only the leaves that have a value for each output channel."""
        return dataclasses.replace(self, weight=cast(Array, None), quantizer=None)

    def check(self, layers: tuple[int, ...], fan_in: int) -> None:
        chex.assert_shape(self.weight, (*layers, None, fan_in))
        for vector in (self.scale, self.bias):
            if vector is not None:
                chex.assert_shape(vector, (*layers, 1, self.fan_out))
                chex.assert_type(vector, float)
        if self.code_bias is not None:
            chex.assert_shape(self.code_bias, (*layers, 1, self.fan_out))
            chex.assert_type(self.code_bias, jnp.int32)
        if self.block_scale is not None:
            chex.assert_shape(self.block_scale, (*layers, -(-fan_in // SCALE_BLOCK), self.fan_out))
            chex.assert_type(self.block_scale, float)
        if self.quantizer is not None:
            chex.assert_type(self.weight, self.quantizer.dtype)
        if self.has_block_inputs:
            chex.assert_equal(self.block_scale is not None, True)


@record
class Norm:
    """An RMSNorm."""

    eps: float = static()
    gamma: Array | None = None
    beta: Array | None = None

    def check(self, layers: tuple[int, ...], width: int) -> None:
        for vector in (self.gamma, self.beta):
            if vector is not None:
                chex.assert_shape(vector, (*layers, 1, width))
                chex.assert_type(vector, float)


class Rope(NamedTuple):
    """Rotation tables, each `[tokens, rope]`."""

    cos: Array
    sin: Array


class Activations(NamedTuple):
    """A projection's input, with its scales unless they are static."""

    values: Array
    scale: Array | None = None  # [tokens, 1], or from a `BlockQuantizer` [tokens, blocks of inputs]
