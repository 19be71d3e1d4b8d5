"""Reads one layer's `Config` from the fields of config.json, as transformers would."""

import json

from mla_jax.checkpoint.fields import Fields, count, flag, section, without_nulls
from mla_jax.checkpoint.indexer_json import indexer_fields
from mla_jax.checkpoint.layers_json import check_layer
from mla_jax.checkpoint.model_types import ALIASES, MODEL_TYPES, OUTER_DEFAULTS, REFUSED, ModelType
from mla_jax.checkpoint.other_maths import other_mask, other_maths, other_scale
from mla_jax.checkpoint.rope_json import flat_rope, rope_fields
from mla_jax.checkpoint.v4_json import v4_fields
from mla_jax.models.config import V4, Config
from mla_jax.runtime import checks

_NESTS = ("text_config", "language_config")
_TELLING_NULLS = ("rope_interleave", "q_lora_rank")  # For these, null is not the default.
_ANY_MODEL = ModelType(defaults={})


def text_fields(fields: Fields) -> Fields:
    """The language model's fields, without the nulls that mean that a key is absent."""
    own = next((fields[key] for key in _NESTS if section(fields, key)), fields)
    merged = without_nulls(fields) | without_nulls(own)
    if (model_type := str(merged.get("model_type"))) in ALIASES:
        merged["model_type"] = ALIASES[model_type]
    merged |= {key: None for key in _TELLING_NULLS if own.get(key, True) is None}
    return merged | {"outer_model_type": fields.get("model_type")}


def model_type_of(fields: Fields) -> ModelType:
    """A `CheckpointReader` also reads the tensors of types that have no record."""
    return MODEL_TYPES.get(str(fields.get("model_type")), _ANY_MODEL)


def with_defaults(fields: Fields) -> Fields:
    model = model_type_of(fields)
    outer = OUTER_DEFAULTS.get(str(fields.get("outer_model_type")), {})
    defaults = without_nulls(model.defaults | outer)
    if "rope_scaling" in fields:
        defaults.pop("rope_parameters", None)
    if model.modules_per_block > 1 and "num_layers" in fields:
        fields = fields | {
            "num_hidden_layers": model.modules_per_block * count(fields, "num_layers")
        }
    return defaults | fields


def layer_config(fields: Fields, layer: int, overrides: Fields | None = None) -> Config:
    """`overrides` are fields of `Config`. They also settle what the file leaves open."""
    overrides = overrides or {}
    _check_model_type(fields)
    model, fields, is_v4 = model_type_of(fields), with_defaults(fields), fields["model_type"] == V4
    check_layer(fields, model, layer)
    taken = model.switches.keys() | model.defaults.keys() | overrides.keys()
    others = other_maths({key: value for key, value in fields.items() if key not in taken})
    _refuse(others + ([] if is_v4 else other_mask(fields, layer)))
    own = _options(fields, model, overrides)
    own |= dict.fromkeys(("rms_norm_eps", *model.takes_rms_norm_eps), fields["rms_norm_eps"])
    if is_v4:
        own |= v4_fields(fields, layer, overrides)
    else:
        own |= _absorbed_fields(fields, layer) | indexer_fields(fields, model, layer, overrides)
    if "mla_use_nope" in overrides:  # It decides whether RoPE's settings are read.
        own["mla_use_nope"] = overrides["mla_use_nope"]
    if not own.get("mla_use_nope"):
        own |= {} if is_v4 else _absorbed_rope(fields, model)
        _settle_rope(own, fields, model, overrides)
    if "index_topk" in overrides:  # Without it, a config would drop the indexer's other fields.
        own["index_topk"] = overrides["index_topk"]
    config = Config(
        model_type=fields["model_type"],
        hidden_size=count(fields, "hidden_size"),
        num_attention_heads=count(fields, "num_attention_heads"),
        q_lora_rank=count(fields, "q_lora_rank") if fields.get("q_lora_rank") else None,
        **own,
    )
    _refuse(other_scale(fields, config.softmax_scale))
    return config


def biased_projections(fields: Fields) -> tuple[str, ...]:
    """Those that must have a bias. TransMLA's conversions have none on the other two."""
    if not flag(fields, "attention_bias", False):
        return ()
    if "qk_latent_layernorm" in fields:
        return ("kv_a_proj_with_mqa",)
    return "q_a_proj", "kv_a_proj_with_mqa", "o_proj"


def _is_eagle3(fields: Fields) -> bool:
    classes = fields.get("architectures")
    return isinstance(classes, list) and any(str(name).startswith("Eagle3") for name in classes)


def _check_model_type(fields: Fields) -> None:
    if (reason := REFUSED.get(model_type := str(fields.get("model_type")))) is not None:
        _refuse([f"model_type is {model_type!r}, which {reason}"])
    try:
        checks.one_of("model_type", fields.get("model_type"), MODEL_TYPES)
    except ValueError as error:
        raise ValueError("; ".join([str(error), *other_maths(fields)])) from None


def _refuse(clauses: list[str]) -> None:
    if clauses:
        raise ValueError(
            f"{'; '.join(clauses)}. The loader does not apply that to this model type, so the "
            "ops would be wrong"
        )


def _options(fields: Fields, model: ModelType, overrides: Fields) -> Fields:
    options = dict(model.options)
    for key, choices in model.switches.items():
        if key not in fields or key in overrides:
            continue
        if fields[key] not in list(choices):
            expected = " or ".join(map(json.dumps, choices))
            cure = f": pass {key}= to say which you mean" if key in model.options else ""
            raise ValueError(
                f"{key} is {json.dumps(fields[key])}, expected {expected} in "
                f"{fields['model_type']}{cure}"
            )
        options |= choices[fields[key]]
    return options


def _absorbed_fields(fields: Fields, layer: int) -> Fields:
    hidden = count(fields, "hidden_size")
    return {
        **{key: count(fields, key) for key in ("kv_lora_rank", "qk_nope_head_dim")},
        "qk_rope_head_dim": count(fields, "qk_rope_head_dim", may_be_zero=True),
        "v_head_dim": count(fields, "v_head_dim", hidden // count(fields, "num_attention_heads")),
        # A draft's first layer reads an embedding and a hidden state, side by side.
        "input_size": 2 * hidden if layer == 0 and _is_eagle3(fields) else None,
    }


def _absorbed_rope(fields: Fields, model: ModelType) -> Fields:
    rope = {"partial_rotary_factor": fields.get("partial_rotary_factor", 1)} | flat_rope(fields)
    rope = {key: value for key, value in rope.items() if key not in model.idle_rope_keys}
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"partial_rotary_factor is {share}, expected 1 for this model type")
    return rope_fields(fields, rope, scales_q=model.scales_q)


def _settle_rope(own: Fields, fields: Fields, model: ModelType, overrides: Fields) -> None:
    if own["rope_theta"] is None:
        if own["qk_rope_head_dim"] and "rope_theta" not in overrides:
            raise ValueError(
                "rope_theta is missing or null, expected a number, since this model's is not the "
                "usual 10,000: set it, or pass rope_theta="
            )
        del own["rope_theta"]
    if "rope_interleave" not in overrides:
        own["rope_interleave"] = _interleaves(fields, model)


def _interleaves(fields: Fields, model: ModelType) -> bool:
    if fields.get("rope_interleave", True) is None:
        if model.interleaves is None:
            raise ValueError(
                "rope_interleave is null, expected true or false: to transformers a null is not "
                "true, while DeepSeek's code always interleaves. Set it, or pass rope_interleave="
            )
        return model.interleaves
    found = flag(fields, "rope_interleave", model.interleaves is not False)
    if model.interleaves not in (None, found):
        raise ValueError(
            f"rope_interleave is {found}, which the code of {fields['model_type']} ignores: pass "
            f"rope_interleave={model.interleaves} to match that code, or {found} to match the file"
        )
    return found
