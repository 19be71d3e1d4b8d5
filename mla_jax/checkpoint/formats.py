"""The quantisation schemes: what each stores beside a weight, and what that means."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mla_jax import checks
from mla_jax.checkpoint.config_json import Fields, flag, section
from mla_jax.checkpoint.modules import INTEGERS, STORED_FLOATS, Module
from mla_jax.checkpoint.tensors import Tensor
from mla_jax.checks import F32, FP8, INT8
from mla_jax.quantization import block_grid, quantize
from pallas_kernels.operands import SCALE_BLOCK, Projection

_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]


class Coding(NamedTuple):
    """What a weight's codes mean, in the terms of `quantize`."""

    quant: str | None = None
    scale: np.ndarray | None = None
    input_scale: float | None = None
    input_offset: float | None = None
    # Added to the int32 sums. It holds both the bias and the correction for the offset.
    sum_bias: np.ndarray | None = None


Scheme = Callable[[Module, np.dtype], Coding]


@dataclasses.dataclass(frozen=True)
class StoredProjection:
    weight: Tensor
    bias: np.ndarray | None
    coding: Coding

    def rows(self, span: slice) -> Projection:
        """Some output channels, starting at a multiple of the scale block."""
        quant, scale, input_scale, offset, sum_bias = self.coding
        weight, bias = self.weight.read(span), None if self.bias is None else self.bias[span]
        if scale is not None:
            blocks = slice(span.start // SCALE_BLOCK, -(-span.stop // SCALE_BLOCK))
            scale = scale[blocks if quant == "fp8_block" else span]
        if sum_bias is not None:
            correction = int(offset or 0) * weight.sum(1, dtype=np.int64)
            bias = (sum_bias[span] + correction) * scale * input_scale
        try:
            return quantize(
                weight, quant, scale=scale, bias=bias, input_scale=input_scale, input_offset=offset
            )
        except ValueError as error:
            raise ValueError(f"{self.weight}: {error}") from None


def read_projection(module: Module, scheme: Scheme) -> StoredProjection:
    if packed := [part for part in ("weight_packed", "qweight") if module.has(part)]:
        raise ValueError(
            f"{module.name}.{packed[0]} holds packed codes, expected int8, fp8 or floats"
        )
    weight = module.tensor("weight", (*STORED_FLOATS, INT8, FP8), [module.shape])
    # Every scheme may leave some projections as floats.
    coding = Coding() if weight.dtype in STORED_FLOATS else scheme(module, weight.dtype)
    bias = module.floats("bias", module.shape[:1]) if module.has("bias") else None
    module.expect_nothing_else()
    return StoredProjection(weight, bias, coding)


def find_scheme(fields: Fields, description: Fields | None) -> Scheme:
    """From config.json's fields, and msmodelslim's description if the checkpoint has one."""
    if description is not None:
        return functools.partial(_msmodelslim, description)
    settings = section(fields, "quantization_config") or section(fields, "compression_config")
    if "model_quant_type" in settings:  # older msmodelslim keeps the description here
        return functools.partial(_msmodelslim, settings)
    method = settings.get("quant_method")
    checks.one_of(
        "quantization_config.quant_method",
        method,
        ("fp8", "compressed-tensors", "w8a8_int8", *([] if settings else [None])),
    )
    if method == "fp8":
        _expect(settings, "weight_block_size", _BLOCK)
        _expect(settings, "activation_scheme", "dynamic", None)
        _expect(settings, "fmt", "e4m3", None)
        return _fp8_blocks
    if method == "compressed-tensors":
        if section(settings, "transform_config"):
            raise ValueError("quantization_config.transform_config rotates weights, expected none")
        return functools.partial(_compressed_tensors, settings)
    return _channel_int8


def _expect(settings: Fields, key: str, *options: Any, owner: str = "quantization_config") -> Any:
    if (found := settings.get(key)) not in options:
        raise ValueError(f"{owner}.{key} is {found!r}, expected {checks.either(options)}")
    return found


def _expect_codes(module: Module, found: np.dtype, expected: np.dtype, source: str) -> None:
    if found != expected:
        raise ValueError(f"{module.name}.weight has dtype {found}, but {source} implies {expected}")


def _fp8_blocks(module: Module, dtype: np.dtype) -> Coding:
    _expect_codes(module, dtype, FP8, "quantization_config")
    # Despite its name, weight_scale_inv multiplies.
    part = "scale" if module.has("scale") else "weight_scale_inv"
    return Coding("fp8_block", module.floats(part, block_grid(module.shape)))


def _channel_int8(module: Module, dtype: np.dtype) -> Coding:
    _expect_codes(module, dtype, INT8, "a quantization_config without fp8")
    return Coding("int8", module.per_channel("weight_scale"))


def _compressed_tensors(settings: Fields, module: Module, dtype: np.dtype) -> Coding:
    name, group = _config_group(section(settings, "config_groups"), module.name)
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    owner = f"quantization_config.config_groups.{name}"
    _expect(group, "output_activations", None, owner=owner)
    for key, part in (("weights", weights), ("input_activations", inputs)):
        _expect(part, "num_bits", 8, owner=f"{owner}.{key}")
        _expect(part, "type", "int" if dtype == INT8 else "float", owner=f"{owner}.{key}")
    module.expect_zeros("weight_zero_point")
    strategies = ("channel", "tensor") if dtype == INT8 else ("channel", "tensor", "block")
    if _expect(weights, "strategy", *strategies, owner=f"{owner}.weights") == "block":
        _expect(weights, "block_structure", _BLOCK, owner=f"{owner}.weights")
        return Coding("fp8_block", module.floats("weight_scale", block_grid(module.shape)))

    coding = Coding("int8" if dtype == INT8 else "fp8", module.per_channel("weight_scale"))
    if flag(inputs, "dynamic", False):
        return coding
    if flag(inputs, "symmetric", True):
        module.expect_zeros("input_zero_point")
        return coding._replace(input_scale=module.single("input_scale"))
    offset = module.single("input_zero_point")
    return coding._replace(input_scale=module.single("input_scale"), input_offset=offset)


def _config_group(groups: Fields, module: str) -> tuple[str, Fields]:
    """A target that names the module beats a pattern, which beats the class."""

    def is_pattern_for(target: str) -> bool:
        try:
            return target.startswith("re:") and re.match(target[3:], module) is not None
        except re.error as error:
            raise ValueError(
                f"the config_groups target {target!r} is no pattern: {error}"
            ) from None

    for matches in (module.__eq__, is_pattern_for, "Linear".__eq__):
        for name in groups:
            if any(matches(str(target)) for target in section(groups, name).get("targets", ())):
                return name, section(groups, name)
    raise ValueError(f"{module} is quantised, but none of config_groups targets it")


def _msmodelslim(description: Fields, module: Module, dtype: np.dtype) -> Coding:
    owner = "quant_model_description"
    kind = _expect(description, f"{module.name}.weight", "W8A8", "W8A8_DYNAMIC", owner=owner)
    _expect_codes(module, dtype, INT8, owner)
    module.expect_zeros("weight_offset")
    if kind == "W8A8_DYNAMIC":
        return Coding("int8", module.per_channel("weight_scale"))
    module.ignore("weight_scale")  # deq_scale holds it
    channels = [module.shape[:1], (module.shape[0], 1)]
    stored = module.tensor("deq_scale", (F32, *INTEGERS[2:]), channels)
    scale = stored.read().ravel()
    if scale.dtype != F32:  # for float16 models, a float32's bits in an int64
        scale = scale.astype(np.uint32).view(F32)
    input_scale = module.single("input_scale")
    if not (input_scale and np.isfinite(scale / input_scale).all()):
        raise ValueError(f"{stored}, over an input_scale of {input_scale}, is not finite")
    sum_bias = module.tensor("quant_bias", INTEGERS, channels).read().ravel()
    return Coding("int8", scale / input_scale, input_scale, module.single("input_offset"), sum_bias)
