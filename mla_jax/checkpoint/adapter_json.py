"""What adapter_config.json says of each module, as PEFT reads it."""

import re

from mla_jax.checkpoint.fields import Fields, count, flag, section, without_nulls
from mla_jax.runtime import checks

# What each key asks for, unless it is null, false or empty.
_OTHER_KINDS = {
    "alora_invocation_tokens": "Activated LoRA, which only some tokens get",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA, which pools the inputs",
}
# PEFT names its variants `use_*` or `*_config`. Only these are applied, or end with training.
_KNOWN_VARIANTS = [
    "use_rslora",
    "use_dora",
    "runtime_config",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
]
# The others, such as PiSSA, change the base weights too, and store no trace of that.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"


class LoraSettings:
    """A `module` is named as in the model that was trained."""

    def __init__(self, raw: Fields) -> None:
        fields = self._fields = without_nulls(raw)
        checks.one_of("peft_type", fields.get("peft_type"), ["LORA"])
        for key in filter(fields.get, fields):
            is_variant = key.startswith("use_") or key.endswith("_config")
            if key in _OTHER_KINDS or (is_variant and key not in _KNOWN_VARIANTS):
                kind = _OTHER_KINDS.get(key, "a variant of LoRA")
                raise ValueError(f"{key} is set, for {kind}, expected LoRA, rsLoRA or DoRA")
        if (start := fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise ValueError(
                f"init_lora_weights is {start!r}, which changes the base weights too, expected a "
                "plain LoRA: save it with PEFT's path_initial_model_for_weight_conversion"
            )
        self.is_dora = flag(fields, "use_dora", False)

    def rank(self, module: str) -> int:
        return count({"r": self._setting("r", "rank_pattern", module)}, "r")

    def gain(self, module: str) -> float:
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        power = 0.5 if flag(self._fields, "use_rslora", False) else 1
        return checks.positive("lora_alpha", alpha) / self.rank(module) ** power

    def check_is_target(self, module: str) -> None:
        """PEFT would pass over the tensors of any other module."""
        fields = self._fields
        if _is_listed(fields.get("target_parameters", []), f"{module}.weight"):
            raise ValueError(
                f"target_parameters has {module}.weight, expected it in target_modules"
            )
        targets, layers = fields.get("target_modules"), fields.get("layers_to_transform", [])
        # Without a list, PEFT goes by the model's type, and so by the tensors that it saved.
        is_target = targets in (None, "all-linear") or _is_listed(targets, module)
        if layers != [] and isinstance(targets, list) and module not in targets:
            numbers = layers if isinstance(layers, list) else [layers]
            is_target &= any(f"layers.{number}." in module for number in numbers)
        if not is_target or _is_listed(fields.get("exclude_modules", []), module):
            raise ValueError(f"{module} has tensors, but is not among the targets")

    def _setting(self, key: str, patterns: str, module: str) -> object:
        """The first pattern that matches wins. PEFT's default for both keys is 8."""
        for pattern, value in section(self._fields, patterns).items():
            if _matches(rf"(.*\.)?({pattern})", module):
                return value
        return self._fields.get(key, 8)


def _is_listed(listed: object, name: str) -> bool:
    """A string is a pattern for the whole name, and a list has the ends of names."""
    if isinstance(listed, str):
        return _matches(listed, name)
    if not isinstance(listed, list):
        raise ValueError(f"a list of modules is {checks.describe(listed)}, expected names")
    return any(f".{name}".endswith(f".{end}") for end in listed)


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} is no pattern: {error}") from None
