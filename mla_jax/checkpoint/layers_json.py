"""Which layers config.json lists, and which of them are MLA. Its defaults have been filled in."""

from mla_jax.checkpoint.fields import Fields, count
from mla_jax.checkpoint.model_types import ModelType

LINEAR = "linear_attention"


def count_layers(fields: Fields) -> int:
    """Without the draft layers."""
    return count(fields, "num_hidden_layers")


def mla_layers(fields: Fields, model: ModelType) -> list[int]:
    """Without the draft layers, which are always MLA."""
    layers = range(count_layers(fields))
    if model.is_mla is None:
        return list(layers)
    if (kinds := fields.get("layer_types")) is None:
        return [layer for layer in layers if model.is_mla(fields, layer)]
    if not isinstance(kinds, list) or len(kinds) < len(layers):
        raise ValueError(f"layer_types is {kinds!r}, expected a list of {len(layers)}")
    return [layer for layer in layers if kinds[layer] != LINEAR]


def check_layer(fields: Fields, model: ModelType, layer: int) -> None:
    """Draft layers follow the others. V4 may list more of them than it counts."""
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in fields else "num_mtp_layers"
    total = count_layers(fields) + (count(fields, key) if fields.get(key) else 0)
    if isinstance(ratios := fields.get("compress_ratios"), list):
        total = max(total, len(ratios))
    if layer >= total:
        raise ValueError(f"layer is {layer}, expected 0 to {total - 1} by num_hidden_layers")
    if model.is_mla and layer < count_layers(fields) and layer not in mla_layers(fields, model):
        raise ValueError(
            f"layer is {layer}, which is linear attention in this {fields['model_type']}, expected "
            f"one of its MLA layers: {mla_layers(fields, model)}"
        )
