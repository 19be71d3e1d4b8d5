"""Reads a projection in whatever format its own tensors show."""

import dataclasses
from typing import NamedTuple, NoReturn

import numpy as np

from mla_jax.checkpoint.blocks import BlockScales, read_block_scales
from mla_jax.checkpoint.kv_halves import KvHalves
from mla_jax.checkpoint.lora import Lora
from mla_jax.checkpoint.modules import INTEGERS, STORED_FLOATS, Module
from mla_jax.checkpoint.nvfp4 import Nvfp4Weight, is_nvfp4, read_nvfp4
from mla_jax.checkpoint.quant_config import Declared, QuantConfig
from mla_jax.checkpoint.tensors import Tensor
from mla_jax.checkpoint.unsupported import foreign_storage
from mla_jax.quant.quantize import block_grid, quantize
from mla_jax.runtime.types import F32, FP8, INT8
from pallas_kernels.common.operands import Projection

# Despite its name, weight_scale_inv multiplies, like the others.
_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_INPUT_SCALES = ("input_scale", "activation_scale")  # The second is transformers' name.
_INPUT_CONSTANTS = (*_INPUT_SCALES, "input_global_scale", "input_zero_point", "input_offset")


class Coding(NamedTuple):
    """What a weight's codes mean, in the terms of `quantize`."""

    quant: str | None = None
    scale: np.ndarray | None = None
    input_scale: float | None = None
    input_offset: float | None = None
    # Added to the int32 sums. It holds both the bias and the correction for the offset.
    sum_bias: np.ndarray | None = None
    is_weight_only: bool = False  # whether activations stay floats, though `quant` has codes
    blocks: BlockScales | None = None  # in the place of `scale`


@dataclasses.dataclass(frozen=True)
class StoredProjection:
    weight: Tensor | Nvfp4Weight | KvHalves
    bias: np.ndarray | None
    coding: Coding
    lora: Lora | None = None  # an adapter's, which is still to be merged
    span: slice | None = None  # its rows of a fused `weight`, by which `coding` counts too

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.weight.shape
        return rows if self.span is None else self.span.stop - self.span.start, columns

    @property
    def has_codes(self) -> bool:
        return isinstance(self.weight, Nvfp4Weight) or self.weight.dtype not in STORED_FLOATS

    def rows(self, span: slice) -> Projection:
        """Some output channels."""
        quant, scale, input_scale, offset, sum_bias, _, blocks = self.coding
        bias = None if self.bias is None else self.bias[span]
        if self.span is not None:
            span = slice(self.span.start + span.start, self.span.start + span.stop)
        weight = self.weight.read(span)
        if blocks is not None:
            return blocks.projection(weight, span, bias)
        if scale is not None:
            scale = scale[span]
        if sum_bias is not None:
            correction = int(offset or 0) * weight.sum(1, dtype=np.int64)
            bias = (sum_bias[span] + correction) * scale * input_scale
        try:
            return quantize(
                weight, quant, scale=scale, bias=bias, input_scale=input_scale, input_offset=offset
            )
        except ValueError as error:
            raise ValueError(f"{self.weight}: {error}") from None


def read_projection(module: Module, quant_config: QuantConfig) -> StoredProjection:
    quant_config.refuse_rotated_activations(module)
    weight: Tensor | Nvfp4Weight
    coding = Coding()
    if is_nvfp4(module):
        weight = read_nvfp4(module)
    elif name := quant_config.foreign_kind(module) or foreign_storage(module):
        _refuse(module, name, quant_config)
    else:
        weight = module.tensor("weight", (*STORED_FLOATS, INT8, FP8), [module.shape])
        if weight.dtype not in STORED_FLOATS:
            coding = _read_coding(module, weight.dtype, quant_config)
    if coding.input_scale is None:
        _pass_over_input_constants(module)
    bias = module.floats("bias", module.shape[:1]) if module.has("bias") else None
    # ModelOpt keeps the cache's scales and offsets here.
    module.ignore("k_scale", "v_scale", "k_bias", "v_bias")
    module.expect_nothing_else()
    return StoredProjection(weight, bias, coding)


def _refuse(module: Module, name: str, quant_config: QuantConfig) -> NoReturn:
    method = "" if quant_config.method is None else f" (quant_method is {quant_config.method!r})"
    raise ValueError(
        f"{module.name} is stored as {name}{method}, expected floats, NVFP4, or int8 or fp8 with "
        "a scale for each block, channel or tensor"
    )


def _pass_over_input_constants(module: Module) -> None:
    """Floats and per-token scales need none. One that differs by channel is still refused."""
    for part in filter(module.has, _INPUT_CONSTANTS):
        module.single(part)


def _read_coding(module: Module, codes: np.dtype, quant_config: QuantConfig) -> Coding:
    declared = quant_config.declared(module, codes)
    module.expect_zeros("weight_zero_point")
    module.expect_zeros("weight_offset")
    if codes == INT8 and module.has("deq_scale"):
        return _ascend_static(module)
    if (part := next(filter(module.has, _SCALES), None)) is None:
        raise ValueError(
            f"{module.name}.weight has dtype {codes}, but there is no tensor "
            f"{module.name}.weight_scale_inv or .weight_scale"
        )
    is_in_blocks = not _is_scaled_by_channel(module, part, codes)
    if declared.is_complete:
        is_in_blocks = declared.block is not None
    if is_in_blocks:
        blocks = read_block_scales(module, part, declared.block)
        has_codes_in = declared.is_complete and declared.inputs == "dynamic"
        quant = blocks.quant(codes)
        if has_codes_in and quant == "fp8_block":
            quant = "fp8_block_w8a8"
        return Coding(quant, is_weight_only=not has_codes_in, blocks=blocks)
    coding = Coding("int8" if codes == INT8 else "fp8", module.per_channel(part))
    return _with_inputs(coding, module, declared)


def _is_scaled_by_channel(module: Module, scale: str, codes: np.dtype) -> bool:
    """One scale may also be that of fp8's only block. It is, unless there is an input scale too."""
    shape = module.peek(scale).shape
    is_static = any(map(module.has, _INPUT_SCALES))
    is_in_blocks = codes == FP8 and shape == block_grid(module.shape) and not is_static
    return shape in module.channel_shapes and not is_in_blocks


def _with_inputs(coding: Coding, module: Module, declared: Declared) -> Coding:
    part = next(filter(module.has, _INPUT_SCALES), _INPUT_SCALES[0])
    inputs = declared.inputs or ("static" if module.has(part) else "dynamic")
    if inputs != "static":
        return coding._replace(is_weight_only=inputs == "floats")
    coding = coding._replace(input_scale=module.single(part))
    is_symmetric = declared.has_symmetric_inputs
    if is_symmetric is None:
        is_symmetric = coding.quant == "fp8" or not module.has("input_zero_point")
    if is_symmetric:
        module.expect_zeros("input_zero_point")
        return coding
    return coding._replace(input_offset=module.single("input_zero_point"))


def _ascend_static(module: Module) -> Coding:
    """msmodelslim's W8A8, whose scale and bias are ready for the int32 sums."""
    module.ignore("weight_scale")  # deq_scale holds it.
    channels = [module.shape[:1], (module.shape[0], 1)]
    stored = module.tensor("deq_scale", (F32, *INTEGERS[2:]), channels)
    scale = stored.read().ravel()
    if scale.dtype != F32:  # For float16 models, it is a float32's bits in an int64.
        scale = scale.astype(np.uint32).view(F32)
    input_scale = module.single("input_scale")
    if not (input_scale and np.isfinite(scale / input_scale).all()):
        raise ValueError(f"{stored}, over an input_scale of {input_scale}, is not finite")
    sum_bias = module.tensor("quant_bias", INTEGERS, channels).read().ravel()
    return Coding("int8", scale / input_scale, input_scale, module.single("input_offset"), sum_bias)
