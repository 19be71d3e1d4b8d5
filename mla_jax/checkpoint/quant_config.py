"""What a checkpoint's settings say of a projection, which its tensors cannot.

Settings describe the whole model, and mostly its experts. So the tensors decide the format, and the
settings are asked only how activations are quantised, and whether they are rotated.
"""

import fnmatch
import functools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from mla_jax.checkpoint.fields import Fields, flag, section
from mla_jax.checkpoint.files import Files, read_json
from mla_jax.checkpoint.modules import Module
from mla_jax.checkpoint.names import FUSED_MODULES
from mla_jax.checkpoint.saved_key import Saved
from mla_jax.runtime import checks
from mla_jax.runtime.types import FP8, INT8

Inputs = Literal["floats", "dynamic", "static"]

_DESCRIPTION = "quant_model_description.json"
_MINDIE_DESCRIPTION = "quant_model_description_*.json"
_MSMODELSLIM_INPUTS: dict[str, Inputs] = {
    "W8A8": "static",
    "W8A8_MIX": "static",
    "W8A8_DYNAMIC": "dynamic",
    "W8A16": "floats",
}


class Declared(NamedTuple):
    """A field is None where the settings are silent."""

    inputs: Inputs | None = None
    has_symmetric_inputs: bool | None = None
    block: object = None
    is_complete: bool = False  # whether `save_layers` wrote it, so that nothing is to be inferred


class QuantConfig:
    def __init__(self, fields: Fields, files: Files, saved: Saved | None) -> None:
        settings = section(fields, "quantization_config") or section(fields, "compression_config")
        self._files, self._settings = files, settings
        self._saved = {} if saved is None else saved.projections
        self.method = settings.get("quant_method")
        cache = {"num_bits": 8, "type": "float"} | section(settings, "kv_cache_scheme")
        codes = FP8 if cache["type"] == "float" else INT8
        self.cache_dtype = codes if cache["num_bits"] == 8 else None
        groups = section(settings, "config_groups")
        self._groups = {name: section(groups, name) for name in groups}
        self._rotations = _online_rotations(section(settings, "transform_config"))

    def declared(self, module: Module, codes: np.dtype) -> Declared:
        """For a projection whose weight has 8-bit codes."""
        settings = self._settings
        if saved := section(self._saved, module.name):
            checks.one_of(f"inputs of {module.name}", saved.get("inputs"), get_args(Inputs))
            return Declared(saved["inputs"], block=saved.get("block"), is_complete=True)
        if kind := self.msmodelslim_kind(module):
            return Declared(_MSMODELSLIM_INPUTS.get(kind))
        if groups := _groups_of(self._groups, codes):
            return _declared_by_group(groups, module)
        if "global_quant_config" in settings:
            return _declared_by_quark(settings, module, codes)
        inputs = settings.get("activation_scheme")
        known = inputs if inputs in ("dynamic", "static") else None
        return Declared(known, block=settings.get("weight_block_size"))

    def msmodelslim_kind(self, module: Module) -> str | None:
        """Only that tool writes these tensors. For other modules, no file is looked for."""
        if not (module.has("deq_scale") or module.has("weight_offset")):
            return None
        kind = self._description.get(f"{module.name}.weight")
        return None if kind is None else str(kind)

    def foreign_kind(self, module: Module) -> str | None:
        """The name of a format of msmodelslim's that we do not read."""
        kind = self.msmodelslim_kind(module)
        return None if kind in (None, "FLOAT", *_MSMODELSLIM_INPUTS) else f"msmodelslim's {kind}"

    def refuse_rotated_activations(self, module: Module) -> None:
        for name, use in self._rotations:
            is_of_attention = use.get("location") in ("q_attn", "k_cache")
            is_meant = _closeness(use.get("targets"), module.spellings) > 0
            is_spared = _closeness(use.get("ignore"), module.spellings) > 0
            if is_of_attention or (is_meant and not is_spared):
                raise ValueError(
                    f"quantization_config.transform_config ({name}) rotates the activations of "
                    f"{module.name}, expected only rotations that are folded into weights"
                )

    @functools.cached_property
    def _description(self) -> Fields:
        if "model_quant_type" in self._settings:  # Older versions keep it in config.json.
            return self._settings
        path = self._files.find_optional(_DESCRIPTION)
        if path is None:
            names = fnmatch.filter(self._files.names(), _MINDIE_DESCRIPTION)
            if len(names) > 1:
                raise ValueError(f"{self._files} has {names}, expected one description")
            path = self._files.find(names[0]) if names else None
        if path is None:  # One that is only not cached could say that activations stay floats.
            self._files.check_is_reachable(_DESCRIPTION)
            return {}
        return read_json(path)


def _online_rotations(transform_config: Fields) -> list[tuple[str, Fields]]:
    """Each use of a transform, with its name. One that is folded into weights needs nothing."""
    if transform_config and "config_groups" not in transform_config:
        raise ValueError(f"transform_config has {list(transform_config)}, expected config_groups")
    transforms, found = section(transform_config, "config_groups"), []
    for name in transforms:
        uses = section(transforms, name).get("apply", [])
        if not (isinstance(uses, list) and all(isinstance(use, dict) for use in uses)):
            raise ValueError(f"{name}.apply is {checks.describe(uses)}, expected a list of objects")
        folded = "weight_input", "weight_output"
        found += [(name, use) for use in uses if use.get("location") not in folded]
    return found


def _declared_by_quark(settings: Fields, module: Module, codes: np.dtype) -> Declared:
    """A pattern for the module beats its class, which beats the global settings."""
    patterns, classes = (section(settings, f"layer_{kind}quant_config") for kind in ("", "type_"))
    pattern = next((p for p in patterns if fnmatch.fnmatchcase(module.name, p)), None)
    if pattern is not None:
        own = section(patterns, pattern)
    else:
        own = section(classes, "Linear") or section(settings, "global_quant_config")
    if "input_tensors" not in own:
        return Declared("floats")
    inputs, expected = section(own, "input_tensors"), "int8" if codes == INT8 else "fp8_e4m3"
    if inputs.get("dtype") != expected:
        raise ValueError(
            f"quantization_config gives {module.name} input_tensors of dtype "
            f"{inputs.get('dtype')!r}, expected its weight's {expected!r}"
        )
    return Declared("dynamic" if flag(inputs, "is_dynamic", False) else "static")


def _groups_of(groups: dict[str, Fields], codes: np.dtype) -> dict[str, Fields]:
    """The groups of compressed-tensors, or of ModelOpt, whose weights are such codes."""
    wanted = 8, "int" if codes == INT8 else "float"
    return {n: g for n, g in groups.items() if _number_format(section(g, "weights")) == wanted}


def _number_format(arguments: Fields) -> tuple[object, object]:
    return arguments.get("num_bits"), arguments.get("type")


def _declared_by_group(groups: dict[str, Fields], module: Module) -> Declared:
    """Where no target names the module in a way that we know, the groups have to agree."""
    closeness = {name: _closeness(g.get("targets"), module.spellings) for name, g in groups.items()}
    closest = max(groups, key=closeness.__getitem__)
    names = [closest] if closeness[closest] else list(groups)
    first, *others = (_read_group(name, groups[name]) for name in names)
    if any(other != first for other in others):
        raise ValueError(
            f"{module.name} is quantised, but none of the config_groups {names} targets it, and "
            "they differ"
        )
    return first


def _read_group(name: str, group: Fields) -> Declared:
    owner = f"quantization_config.config_groups.{name}"
    weights, inputs = section(group, "weights"), section(group, "input_activations")
    block = weights.get("block_structure")
    if "output_activations" in group:
        raise ValueError(f"{owner}.output_activations is set, expected results that stay floats")
    if not inputs:
        return Declared("floats", block=block)
    if (found := _number_format(inputs)) != (expected := _number_format(weights)):
        raise ValueError(
            f"{owner}.input_activations have the num_bits and type {found}, expected {expected}"
        )
    kind: Inputs = "dynamic" if flag(inputs, "dynamic", False) else "static"
    return Declared(kind, flag(inputs, "symmetric", True), block)


def _closeness(targets: object, spellings: Sequence[str]) -> int:
    """A target that names the module beats a pattern, which beats the class. 0 is no match."""

    def rank(target: str) -> int:
        if not target.startswith("re:"):
            return 3 if target in spellings else int(target == "Linear")
        # A pattern for one part of a fused module may match the whole's name by chance.
        unnamed = tuple(f".{fused}" for fused in FUSED_MODULES if fused not in target)
        meant = [spelling for spelling in spellings if not spelling.endswith(unnamed)]
        try:
            return 2 if any(re.match(target[3:], spelling) for spelling in meant) else 0
        except re.error as error:
            raise ValueError(f"the target {target!r} is no pattern: {error}") from None

    listed = targets if isinstance(targets, list) else [targets]
    return max((rank(str(target)) for target in listed), default=0)
