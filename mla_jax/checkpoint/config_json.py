"""Reads one layer's `Config` from the fields of config.json, as transformers would."""

from typing import NamedTuple

from mla_jax.checkpoint.fields import Fields, count, flag, section, without_nulls
from mla_jax.checkpoint.indexer_json import indexer_fields
from mla_jax.checkpoint.other_maths import other_mask, other_maths, other_scale
from mla_jax.checkpoint.rope_json import flat_rope, rope_fields
from mla_jax.checkpoint.v4_json import v4_fields
from mla_jax.models.config import V4, Config
from mla_jax.runtime import checks


class _Family(NamedTuple):
    interleaves: bool | None  # None where the model's code reads `rope_interleave`
    default_eps: float = 1e-6
    # Where a family's models have other thetas than 10,000, config.json has to give its own.
    has_default_theta: bool = True


# Other types may have the same tensors and different maths, so none is taken on trust.
FAMILIES = {
    "deepseek_v2": _Family(True),
    "deepseek_v3": _Family(None),
    "deepseek_v32": _Family(True),
    V4: _Family(True),
    "kimi_k2": _Family(None, has_default_theta=False),
    "glm4_moe_lite": _Family(None, 1e-5, has_default_theta=False),
    "glm_moe_dsa": _Family(True, 1e-5, has_default_theta=False),
    "minicpm3": _Family(False, 1e-5),
    "youtu": _Family(None, has_default_theta=False),
}
_MINDIE_TYPES = {"deepseekv2": "deepseek_v2", "deepseekv3": "deepseek_v3"}


def text_fields(fields: Fields) -> Fields:
    """The language model's fields, without the nulls that mean that a key is absent."""
    merged = without_nulls(fields) | section(fields, "text_config")
    if (model_type := str(merged.get("model_type"))) in _MINDIE_TYPES:
        merged["model_type"] = _MINDIE_TYPES[model_type]
    own = fields["text_config"] if section(fields, "text_config") else fields
    if own.get("rope_interleave", True) is None:
        merged["rope_interleave"] = None
    return merged | {"outer_model_type": fields.get("model_type")}


def layer_config(fields: Fields, layer: int, overrides: Fields | None = None) -> Config:
    """`overrides` are fields of `Config`. They also settle what the file leaves open."""
    overrides = overrides or {}
    model_type = _model_type(fields)
    family = FAMILIES[model_type]
    _check_layer(fields, layer)
    _refuse(other_maths(fields) + ([] if model_type == V4 else other_mask(fields, layer)))
    eps = fields.get("rms_norm_eps", family.default_eps)
    if model_type == V4:
        own = v4_fields(fields, layer, eps, overrides)
    else:
        own = _absorbed_fields(fields) | indexer_fields(fields, layer, overrides)
    if own["rope_theta"] is None:
        is_needed = own["qk_rope_head_dim"] and "rope_theta" not in overrides
        if is_needed and not _has_default_theta(fields, family):
            raise ValueError(
                "rope_theta is missing or null, expected a number, since this model's is not the "
                "usual 10,000: set it, or pass rope_theta="
            )
        del own["rope_theta"]
    if "rope_interleave" not in overrides:
        own["rope_interleave"] = _interleaves(fields, family)
    if "index_topk" in overrides:  # Without it, a config would drop the indexer's other fields.
        own["index_topk"] = overrides["index_topk"]
    config = Config(
        model_type=model_type,
        hidden_size=count(fields, "hidden_size"),
        num_attention_heads=count(fields, "num_attention_heads"),
        q_lora_rank=count(fields, "q_lora_rank") if fields.get("q_lora_rank") else None,
        rms_norm_eps=eps,
        **own,
    )
    _refuse(other_scale(fields, config.softmax_scale))
    return config


def count_layers(fields: Fields) -> int:
    """Without the draft layers."""
    return count(fields, "num_hidden_layers")


def _model_type(fields: Fields) -> str:
    try:
        checks.one_of("model_type", fields.get("model_type"), FAMILIES)
    except ValueError as error:
        raise ValueError("; ".join([str(error), *other_maths(fields)])) from None
    return fields["model_type"]


def _refuse(clauses: list[str]) -> None:
    if clauses:
        raise ValueError(f"{'; '.join(clauses)}. The ops do not do that, so they would be wrong")


def _has_default_theta(fields: Fields, family: _Family) -> bool:
    """Some copies of Kimi K2.5 call its language model deepseek_v3."""
    return family.has_default_theta and fields.get("outer_model_type") != "kimi_k25"


def _interleaves(fields: Fields, family: _Family) -> bool:
    if fields.get("rope_interleave", True) is None:
        if family.interleaves is None:
            raise ValueError(
                "rope_interleave is null, expected true or false: to transformers a null is not "
                "true, while DeepSeek's code always interleaves. Set it, or pass rope_interleave="
            )
        return family.interleaves
    found = flag(fields, "rope_interleave", family.interleaves is not False)
    if family.interleaves not in (None, found):
        raise ValueError(
            f"rope_interleave is {found}, which the code of {fields['model_type']} ignores: pass "
            f"rope_interleave={family.interleaves} to match that code, or {found} to match the file"
        )
    return found


def _check_layer(fields: Fields, layer: int) -> None:
    """Draft layers follow the others. V4 may list more of them than it counts."""
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in fields else "num_mtp_layers"
    total = count_layers(fields) + (count(fields, key) if fields.get(key) else 0)
    if isinstance(ratios := fields.get("compress_ratios"), list):
        total = max(total, len(ratios))
    if layer >= total:
        raise ValueError(f"layer is {layer}, expected 0 to {total - 1} by num_hidden_layers")


def _absorbed_fields(fields: Fields) -> Fields:
    rope = flat_rope(fields)
    if (share := rope.pop("partial_rotary_factor", fields.get("partial_rotary_factor", 1))) != 1:
        raise ValueError(f"partial_rotary_factor is {share}, expected 1 for this model type")
    v_default = None
    if fields["model_type"] == "minicpm3":
        v_default = count(fields, "hidden_size") // count(fields, "num_attention_heads")
    return {
        **{key: count(fields, key) for key in ("kv_lora_rank", "qk_nope_head_dim")},
        "qk_rope_head_dim": count(fields, "qk_rope_head_dim", may_be_zero=True),
        "v_head_dim": count(fields, "v_head_dim", v_default),
        **rope_fields(fields, rope),
    }
