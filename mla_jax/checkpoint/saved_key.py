"""The key of config.json for what `save_layers` stores and transformers has no word for.

docs/checkpoints.md describes it. Every later release must read each version that was written.
"""

import dataclasses
import re
from typing import NamedTuple

from mla_jax.checkpoint.fields import Fields, count, flag, section
from mla_jax.models.config import Config
from mla_jax.runtime import checks

KEY, FORMAT_VERSION = "mla_jax", 1
OWN_FILE = re.compile(r"mla-(\d+)(-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)")
_CONFIG_FIELDS = {field.name for field in dataclasses.fields(Config)}


class SavedLayer(NamedTuple):
    config: Fields  # the fields of `Config` that differ from what the other keys mean
    kv_scale: float | None
    quantizes_o_proj_input: bool


class Saved(NamedTuple):
    layers: list[SavedLayer]
    projections: Fields  # for each module in 8 bits, its "inputs" and any "block"

    def to_json(self) -> Fields:
        layers = [layer._asdict() for layer in self.layers]
        return {"format_version": FORMAT_VERSION, "layers": layers, "projections": self.projections}


def read_saved(fields: Fields) -> Saved | None:
    """None for a checkpoint that `save_layers` did not write."""
    if KEY not in fields:
        return None
    own = section(fields, KEY)
    if (version := count(own, "format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{KEY}.format_version is {version}, expected at most {FORMAT_VERSION}: a later "
            "mla_jax saved this folder, so upgrade"
        )
    # If transformers loads our folder and saves a whole model, it keeps the key, but not our index.
    if not OWN_FILE.fullmatch(str(fields.get("transformers_weights"))):
        return None
    layers, expected = own.get("layers"), count(fields, "num_hidden_layers")
    if not isinstance(layers, list) or len(layers) != expected:
        raise ValueError(
            f"{KEY}.layers is {checks.describe(layers)}, expected a list of {expected}"
        )
    return Saved([_layer(layer) for layer in layers], section(own, "projections"))


def _layer(entry: object) -> SavedLayer:
    if not (isinstance(entry, dict) and isinstance(entry.get("config"), dict)):
        raise ValueError(f"{KEY}.layers holds {checks.describe(entry)}, expected one with a config")
    if unknown := sorted(entry["config"].keys() - _CONFIG_FIELDS):
        raise ValueError(f"{KEY}.layers has {unknown}, expected only fields of Config")
    scale = entry.get("kv_scale")
    scale = None if scale is None else checks.positive("kv_scale", scale)
    return SavedLayer(entry["config"], scale, flag(entry, "quantizes_o_proj_input", False))
