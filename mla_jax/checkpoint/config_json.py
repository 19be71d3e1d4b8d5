"""Reads one layer's `Config` from the fields of config.json, as transformers would."""

import dataclasses
from typing import Any, NamedTuple

from mla_jax import checks
from mla_jax.config import V4, Config, RopeScaling

Fields = dict[str, Any]


class _Family(NamedTuple):
    interleaves: bool | None  # None where the model's code reads `rope_interleave`
    default_eps: float = 1e-6


# Other types may have the same tensors and different maths, so none is taken on trust.
_FAMILIES = {
    "deepseek_v2": _Family(True),
    "deepseek_v3": _Family(None),
    "deepseek_v32": _Family(True),
    V4: _Family(True),
    "kimi_k2": _Family(None),
    "glm4_moe_lite": _Family(None, 1e-5),
    "glm_moe_dsa": _Family(True, 1e-5),
    "minicpm3": _Family(False, 1e-5),
    "youtu": _Family(None),
}
_ROPE_TYPES = {"default": None, "yarn": "yarn", "longrope": "longrope", "su": "longrope"}
_SCALING_FIELDS = {field.name for field in dataclasses.fields(RopeScaling)}
_V4_LAYER_TYPES = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)


def text_fields(fields: Fields) -> Fields:
    """The language model's fields, without nulls."""
    return _without_nulls(fields) | section(fields, "text_config")


def section(fields: Fields, key: str) -> Fields:
    """A nested object without its nulls; empty if it is absent or null."""
    if (found := fields.get(key)) is None:
        return {}
    if not isinstance(found, dict):
        raise ValueError(f"{key} is {checks.describe(found)}, expected an object")
    return _without_nulls(found)


def layer_config(fields: Fields, layer: int) -> Config:
    model_type = fields.get("model_type")
    checks.one_of("model_type", model_type, _FAMILIES)
    family = _FAMILIES[str(model_type)]
    _check_layer(fields, layer)
    eps = fields.get("rms_norm_eps", family.default_eps)
    interleaves = family.interleaves
    if interleaves is None:
        interleaves = flag(fields, "rope_interleave", True)
    own = _v4_fields(fields, layer, eps) if model_type == V4 else _absorbed_fields(fields)
    return Config(
        model_type=str(model_type),
        hidden_size=_count(fields, "hidden_size"),
        num_attention_heads=_count(fields, "num_attention_heads"),
        q_lora_rank=_count(fields, "q_lora_rank") if fields.get("q_lora_rank") else None,
        rms_norm_eps=eps,
        rope_interleave=interleaves,
        **own,
    )


def count_layers(fields: Fields) -> int:
    """Without the draft layers."""
    return _count(fields, "num_hidden_layers")


def flag(fields: Fields, key: str, default: bool) -> bool:
    if (found := fields.get(key, default)) not in (True, False):
        raise ValueError(f"{key} is {checks.describe(found)}, expected true or false")
    return bool(found)


def _without_nulls(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}


def _count(fields: Fields, key: str, default: int | None = None) -> int:
    found = fields.get(key, default)
    if found is None:
        raise ValueError(f"{key} is missing or null, expected a positive integer")
    # Some editors and serialisers write 4096 as 4096.0.
    return checks.count(key, int(found) if isinstance(found, float) and found % 1 == 0 else found)


def _check_layer(fields: Fields, layer: int) -> None:
    count = count_layers(fields)
    if fields.get("num_nextn_predict_layers"):  # these follow the others, and have MLA too
        count += _count(fields, "num_nextn_predict_layers")
    if layer >= count:
        raise ValueError(f"layer is {layer}, expected 0 to {count - 1} by num_hidden_layers")


def _absorbed_fields(fields: Fields) -> Fields:
    rope = _flat_rope(fields)
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"partial_rotary_factor is {share}, expected 1 for this model type")
    v_default = None
    if fields["model_type"] == "minicpm3":
        v_default = _count(fields, "hidden_size") // _count(fields, "num_attention_heads")
    sizes = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"
    return {
        **{key: _count(fields, key) for key in sizes},
        "v_head_dim": _count(fields, "v_head_dim", v_default),
        "index_topk": _count(fields, "index_topk") if "index_topk" in fields else None,
        **_rope_fields(fields, rope),
    }


def _v4_fields(fields: Fields, layer: int, eps: Any) -> Fields:
    is_compressed, rope = _is_compressed(fields, layer), _flat_rope(fields)
    if "main" in rope and "compress" in rope:
        rope = section(rope, "compress" if is_compressed else "main")
    elif is_compressed:
        rope |= {"rope_theta": fields.get("compress_rope_theta", 160_000.0)}
        rope.setdefault("attention_factor", 1.0)
    else:
        rope = {key: rope[key] for key in rope.keys() & {"rope_theta"}}
    head_dim = _count(fields, "head_dim")
    share = rope.pop("partial_rotary_factor", fields.get("partial_rotary_factor"))
    has_share = isinstance(share, int | float)
    return {
        "head_dim": head_dim,
        "qk_rope_head_dim": int(head_dim * share)
        if has_share
        else _count(fields, "qk_rope_head_dim"),
        "latent_norm_eps": eps,
        **_rope_fields(fields, rope),
    }


def _is_compressed(fields: Fields, layer: int) -> bool:
    for key in ("layer_types", "compress_ratios"):
        if (kinds := fields.get(key)) is None:
            continue
        if not isinstance(kinds, list) or layer >= len(kinds):
            raise ValueError(f"{key} has no entry for layer {layer}")
        if key == "compress_ratios":
            return kinds[layer] != 0
        checks.one_of(f"layer_types[{layer}]", kinds[layer], _V4_LAYER_TYPES)
        return kinds[layer] != "sliding_attention"
    return True  # transformers' default has no window-only layer


def _flat_rope(fields: Fields) -> Fields:
    """The newer spelling, under whatever the older one sets."""
    newer, older = section(fields, "rope_parameters"), section(fields, "rope_scaling")
    for rope in (newer, older):
        if "type" in rope:
            rope.setdefault("rope_type", rope.pop("type"))
    return newer | older


def _rope_fields(fields: Fields, rope: Fields) -> Fields:
    theta = rope.pop("rope_theta", fields.get("rope_theta", 10_000.0))
    kind = rope.pop("rope_type", rope.pop("type", None))
    if kind is None and "factor" in rope:
        raise ValueError("rope_scaling has a factor, but no type or rope_type")
    checks.one_of("the RoPE type (rope_type)", kind, (None, *_ROPE_TYPES))
    if _ROPE_TYPES.get(kind) is None:
        return {"rope_theta": theta}
    if unknown := sorted(rope.keys() - _SCALING_FIELDS):
        raise ValueError(f"the RoPE settings have the unknown keys {unknown}")
    key = "original_max_position_embeddings"
    trained = _count(rope | fields, key, fields.get("max_position_embeddings"))
    if "factor" not in rope:
        rope["factor"] = _count(fields, "max_position_embeddings") / trained
    # A beta of 0 means the default.
    given = {name: value for name, value in rope.items() if value or "beta" not in name}
    given |= {"rope_type": _ROPE_TYPES[kind], key: trained}
    return {"rope_theta": theta, "rope_scaling": RopeScaling(**given)}
