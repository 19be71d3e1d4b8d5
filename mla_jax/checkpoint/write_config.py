"""The reverse of config_json.py: layers' configs, under transformers' keys."""

import dataclasses
from collections.abc import Sequence

from mla_jax.checkpoint.config_json import FAMILIES, layer_config
from mla_jax.checkpoint.fields import Fields, without_nulls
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


def model_fields(configs: Sequence[Config]) -> Fields:
    """Each size is that of the first layer which has it. The layers are of one model type."""
    first = configs[0]
    fields: Fields = {
        # A type of the caller's own has V3's maths.
        "model_type": first.model_type if first.model_type in FAMILIES else "deepseek_v3",
        "num_hidden_layers": len(configs),
        "q_lora_rank": first.q_lora_rank,
    }
    for config in reversed(configs):
        fields |= without_nulls({key: getattr(config, key) for key in _SIZES})
    if first.model_type == V4:
        return fields | _v4_fields(configs)
    fields |= {"num_key_value_heads": first.num_attention_heads, "rope_parameters": _rope(first)}
    if FAMILIES[fields["model_type"]].interleaves is None:
        fields["rope_interleave"] = first.rope_interleave
    if any(config.indexer_type for config in configs):
        fields["indexer_types"] = [config.indexer_type or "full" for config in configs]
    return fields


def beyond(fields: Fields, layer: int, config: Config) -> Fields:
    """The fields of a layer's `config` that those keys do not give."""
    meant = dataclasses.asdict(layer_config(without_nulls(fields), layer))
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
