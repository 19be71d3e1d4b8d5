"""What adapter_config.json says of each module, as PEFT reads it."""

import re
from collections.abc import Sequence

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
    "velora_config",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
]
# The others, such as PiSSA, change the base weights too, and store no trace of that.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"


class LoraSettings:
    """A method's `names` are all that a module may be called. A pattern may match any."""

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

    def rank(self, names: Sequence[str]) -> int:
        return count({"r": self._setting("r", "rank_pattern", names)}, "r")

    def gain(self, names: Sequence[str]) -> float:
        alpha = self._setting("lora_alpha", "alpha_pattern", names)
        power = 0.5 if flag(self._fields, "use_rslora", False) else 1
        return checks.positive("lora_alpha", alpha) / self.rank(names) ** power

    def targets(self, names: Sequence[str]) -> bool:
        """Without a list, PEFT goes by the model's type, and so by the tensors that it saved."""
        targets, excluded = (self._fields.get(f"{key}_modules") for key in ("target", "exclude"))
        if excluded and _is_listed(excluded, names):
            return False
        if targets is None or targets == "all-linear":
            return True
        layers = self._fields.get("layers_to_transform", [])
        if layers != [] and not isinstance(targets, str):
            numbers = layers if isinstance(layers, list) else [layers]
            if not any(f"layers.{number}." in name for number in numbers for name in names):
                return False
        return _is_listed(targets, names)

    def _setting(self, key: str, patterns: str, names: Sequence[str]) -> object:
        """The first pattern that matches wins. PEFT's default for both keys is 8."""
        for pattern, value in section(self._fields, patterns).items():
            if _matches(rf"(.*\.)?({pattern})", names):
                return value
        return self._fields.get(key, 8)


def _is_listed(modules: object, names: Sequence[str]) -> bool:
    """A string is a pattern for the whole name, and a list has the ends of names."""
    if isinstance(modules, str):
        return _matches(modules, names)
    if not isinstance(modules, list):
        raise ValueError(f"a list of modules is {checks.describe(modules)}, expected names")
    return any(f".{name}".endswith(f".{end}") for name in names for end in modules)


def _matches(pattern: str, names: Sequence[str]) -> bool:
    try:
        return any(re.fullmatch(pattern, name) for name in names)
    except re.error as error:
        raise ValueError(f"{pattern!r} is no pattern: {error}") from None
