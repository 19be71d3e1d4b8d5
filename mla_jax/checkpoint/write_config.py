"""The reverse of config_json.py: layers' configs, under transformers' keys."""

import dataclasses
from collections.abc import Mapping, Sequence

from mla_jax.checkpoint.config_json import layer_config, text_fields
from mla_jax.checkpoint.fields import Fields, without_nulls
from mla_jax.checkpoint.layers_json import LINEAR
from mla_jax.checkpoint.model_types import MODEL_TYPES, ModelType
from mla_jax.checkpoint.v4_json import DENSE, SPARSE, WINDOW
from mla_jax.models.config import SELECTING_RATIO, V4, Config

_SIZES = [
    "hidden_size",
    "num_attention_heads",
    "qk_rope_head_dim",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "v_head_dim",
    "head_dim",
    "rms_norm_eps",
    "sliding_window",
    "o_groups",
    "o_lora_rank",
    "index_topk",
    "index_n_heads",
    "index_head_dim",
]


def saved_type(config: Config) -> str:
    """A type of the caller's own has V3's names."""
    return config.model_type if config.model_type in MODEL_TYPES else "deepseek_v3"


def model_fields(by_layer: Mapping[int, Config]) -> Fields:
    """Each size is that of the first layer which has it. The layers are of one type, and in order.

    In a hybrid, the numbers that are left out become linear attention.
    """
    configs, layers = list(by_layer.values()), range(max(by_layer) + 1)
    first, model = configs[0], MODEL_TYPES[saved_type(configs[0])]
    fields: Fields = {
        "model_type": saved_type(first),
        "num_hidden_layers": len(layers),
        "q_lora_rank": first.q_lora_rank,
    }
    for config in reversed(configs):
        fields |= without_nulls({key: getattr(config, key) for key in _SIZES})
    if first.model_type == V4:
        return fields | _v4_fields(configs)
    fields["num_key_value_heads"] = first.num_attention_heads
    fields |= _type_fields(first, model)
    if model.modules_per_block > 1 and len(layers) % model.modules_per_block == 0:
        fields["num_layers"] = len(layers) // model.modules_per_block
    if model.is_mla is not None:
        fields["layer_types"] = ["full_attention" if n in by_layer else LINEAR for n in layers]
    if any(config.indexer_type for config in configs):
        fields["indexer_types"] = [by_layer.get(n, first).indexer_type or "full" for n in layers]
    return fields


def _type_fields(config: Config, model: ModelType) -> Fields:
    """Only what the type's own code would read. The rest goes under our key."""
    fields: Fields = {}
    for key, choices in model.switches.items():
        for value, options in choices.items():
            if options and options.items() <= vars(config).items():
                fields[key] = value
    if "index_kpool" in model.defaults:
        fields["index_kpool"] = config.index_kpool or 1
    if model.options.get("mla_use_nope"):
        return fields
    fields["rope_parameters"] = rope = _rope(config)
    if not model.scales_q:
        rope.pop("llama_4_scaling_beta", None)
    if model.interleaves is None:
        fields["rope_interleave"] = config.rope_interleave
    return fields


def beyond(fields: Fields, layer: int, config: Config) -> Fields:
    """The fields of a layer's `config` that those keys do not give."""
    meant = dataclasses.asdict(layer_config(text_fields(fields), layer))
    return {key: value for key, value in dataclasses.asdict(config).items() if value != meant[key]}


def _v4_fields(configs: Sequence[Config]) -> Fields:
    names = {0: WINDOW, SELECTING_RATIO: SPARSE}
    kinds = [names.get(config.compress_ratio or 0, DENSE) for config in configs]
    rates = {SPARSE: SELECTING_RATIO, DENSE: 128}
    rates |= {
        kind: c.compress_ratio for kind, c in zip(kinds, configs, strict=True) if c.compress_ratio
    }
    plain = next((config for config in configs if not config.compress_ratio), configs[0])
    compressed = next((config for config in configs if config.compress_ratio), configs[0])
    return {
        "num_key_value_heads": 1,
        "layer_types": kinds,
        "compress_rates": rates,
        "rope_theta": plain.rope_theta,
        "compress_rope_theta": compressed.rope_theta,
        "rope_parameters": {"main": _rope(plain), "compress": _rope(compressed)},
    }


def _rope(config: Config) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": config.rope_theta}
    if (scaling := config.rope_scaling) is None:
        return rope
    own = ((field, getattr(scaling, field.name)) for field in dataclasses.fields(scaling))
    return rope | {field.name: value for field, value in own if value != field.default}
