"""The operands that several kernels share.

Vectors are `[1, n]` and scalars `[1, 1]`, as a kernel reads them, so no call reshapes them. In a
stack of layers every array has one more axis in front. `check` takes it as `layers`.
"""

import dataclasses
from typing import ClassVar, Generic, NamedTuple, cast

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.records import megabytes, record, static, summary
from pallas_kernels.common.types import Leaf, Ref

SCALE_BLOCK = 128  # This many inputs share a block scale.
MX_BLOCK = 32  # The same for a microscale, which is a power of two and is kept as its e8m0 byte.


@record
class Quantizer(Generic[Leaf]):
    """How a projection's input becomes codes of `dtype`."""

    dtype: np.dtype = static()
    # [1, 2]: a static scale and offset, together since a lone value costs a TPU one more op.
    # None scales each token by its own amax.
    affine: Leaf | None = None
    via_fp16: bool = static(default=False)  # Ascend rounds to float16 on the way to int8.


@record
class BlockQuantizer(Quantizer[Leaf]):
    """Scales each block of a token's inputs by its own amax. The weights have block scales too."""

    block: ClassVar[int] = SCALE_BLOCK


@record
class MxQuantizer(BlockQuantizer[Leaf]):
    """MXFP8's, which gives each block the least microscale that clips none of it."""

    block: ClassVar[int] = MX_BLOCK
    # Ascend keeps the OCP's rule, which clips a peak of over 1.75 times a power of two.
    clips: bool = static(default=False)


@record
class Projection(Generic[Leaf]):
    """A linear map from `quantize`, as an opaque pytree.

    It computes `(quantizer(x) @ weight.T + code_bias) * scale + bias`.
    """

    weight: Leaf  # [out, in]
    scale: Leaf | None = None  # [1, out]
    code_bias: Leaf | None = None  # int32 [1, out], which cancels the quantiser's offset
    bias: Leaf | None = None  # [1, out]
    quantizer: Quantizer[Leaf] | None = None
    # [blocks of inputs, out]. It is spread over the outputs, so that rows can move and shard.
    # It is float32, or the uint8 of microscales.
    block_scale: Leaf | None = None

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
    def has_microscales(self) -> bool:
        return self.block_scale is not None and self.block_scale.dtype == jnp.uint8

    @property
    def scale_block(self) -> int:
        """The inputs that share a row of `block_scale`."""
        return MX_BLOCK if self.has_microscales else SCALE_BLOCK

    @property
    def vectors(self) -> "Projection[Leaf]":
        """Only the leaves that have a value for each output channel."""
        return dataclasses.replace(self, weight=cast(Leaf, None), quantizer=None)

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
            blocks = -(-fan_in // self.scale_block)
            chex.assert_shape(self.block_scale, (*layers, blocks, self.fan_out))
            chex.assert_type(self.block_scale, jnp.uint8 if self.has_microscales else float)
        if self.quantizer is not None:
            chex.assert_type(self.weight, self.quantizer.dtype)
        if isinstance(self.quantizer, BlockQuantizer):
            chex.assert_equal(self.block_scale is not None, True)
            chex.assert_equal(self.quantizer.block, self.scale_block)

    def check_codes(self, x: Array | Ref, x_scale: Array | Ref) -> None:
        """For an input that is quantised already."""
        assert self.quantizer is not None and self.quantizer.affine is None
        blocks = -(-self.fan_in // self.scale_block) if self.has_block_inputs else 1
        chex.assert_type(x, self.quantizer.dtype)
        chex.assert_shape(x_scale, (len(x), blocks))


@record
class Norm(Generic[Leaf]):
    """An RMSNorm."""

    eps: float = static()
    gamma: Leaf | None = None
    beta: Leaf | None = None

    def check(self, layers: tuple[int, ...], width: int) -> None:
        for vector in (self.gamma, self.beta):
            if vector is not None:
                chex.assert_shape(vector, (*layers, 1, width))
                chex.assert_type(vector, float)


class Rope(NamedTuple, Generic[Leaf]):
    """Rotation tables, each `[tokens, rope]`."""

    cos: Leaf
    sin: Leaf


class Activations(NamedTuple, Generic[Leaf]):
    """A projection's input, with its scales unless they are static."""

    values: Leaf
    scale: Leaf | None = None  # [tokens, 1], or from a `BlockQuantizer` [tokens, blocks of inputs]
