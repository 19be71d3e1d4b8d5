"""What a layer's tensors are called."""

import dataclasses

from mla_jax.checkpoint.tensors import Tensors

_MODEL_PREFIXES = (
    "model.",
    "",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
)
# For V4, DeepSeek's own names, and those that transformers saves under.
_ALIASES = {
    "q_a_proj": ("wq_a",),
    "q_a_norm": ("q_norm",),
    "q_b_proj": ("wq_b",),
    "kv_proj": ("wkv",),
    "kv_norm": ("norm",),
    "input_layernorm": ("attn_norm",),
}
_LATENT_MODULES = ("kv_a_proj_with_mqa", "kv_b_proj", "kv_proj", "wkv", "q_a_proj", "wq_a")


@dataclasses.dataclass(frozen=True)
class LayerNames:
    tensors: Tensors
    layer: str
    attention: str

    def module(self, name: str) -> str:
        """The full name of what `make_weights` calls `name`."""
        parent = self.layer if name == "input_layernorm" else self.attention
        options = [parent + option for option in (name, *_ALIASES.get(name, ()))]
        return next((found for found in options if self.tensors.under(f"{found}.")), options[0])


def find_layer(tensors: Tensors, layer: int, source: object) -> LayerNames:
    options = [f"{prefix}layers.{layer}." for prefix in _MODEL_PREFIXES]
    if (prefix := next(filter(tensors.under, options), None)) is None:
        raise ValueError(f"layer is {layer}, but {source} has no tensor under {options[0]}")
    for attention in (f"{prefix}self_attn.", f"{prefix}attn."):
        if any(tensors.under(f"{attention}{module}.") for module in _LATENT_MODULES):
            return LayerNames(tensors, prefix, attention)
    raise ValueError(
        f"layer {layer} of {source} has no MLA: expected tensors such as "
        f"{prefix}self_attn.kv_a_proj_with_mqa.weight"
    )
