"""Reads what config.json says of a layer of DeepSeek-V4."""

from mla_jax.checkpoint.fields import Fields, count, section
from mla_jax.checkpoint.rope_json import flat_rope, rope_fields, rope_section
from mla_jax.models.config import SELECTING_RATIO
from mla_jax.runtime import checks

_SIZES = (
    "sliding_window",
    "o_groups",
    "o_lora_rank",
    "index_topk",
    "index_n_heads",
    "index_head_dim",
)
WINDOW, SPARSE, DENSE = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
# For each compressed kind: an older key for its ratio, and the default.
_RATIOS = {SPARSE: ("compress_rate_csa", SELECTING_RATIO), DENSE: ("compress_rate_hca", 128)}


def v4_fields(fields: Fields, layer: int, overrides: Fields) -> Fields:
    """The fields of `Config`. Sizes that are absent take its defaults, which are Flash's."""
    ratio = _compress_ratio(fields, layer)
    rope, head_dim = _rope(fields, is_compressed=ratio > 0), count(fields, "head_dim")
    share = rope.pop("partial_rotary_factor", fields.get("partial_rotary_factor"))
    if share is None:
        rope_width = count(fields, "qk_rope_head_dim", may_be_zero=True)
    elif isinstance(share, int | float) and 0 <= share <= 1:
        rope_width = int(head_dim * share)
    else:
        raise ValueError(f"partial_rotary_factor is {checks.describe(share)}, expected 0 to 1")
    return {
        "head_dim": head_dim,
        "qk_rope_head_dim": rope_width,
        "compress_ratio": overrides.get("compress_ratio", ratio),
        **{key: count(fields, key) for key in _SIZES if key in fields},
        **rope_fields(fields, rope),
    }


def _rope(fields: Fields, *, is_compressed: bool) -> Fields:
    """A layer with only a window has plain RoPE. A compressed one has its own theta, and YaRN."""
    rope = flat_rope(fields)
    is_nested = "main" in rope and "compress" in rope
    if not is_compressed:
        if is_nested:
            return rope_section(rope, "main")
        return {key: rope[key] for key in rope.keys() & {"rope_theta"}}
    theta = {"rope_theta": fields.get("compress_rope_theta", 160_000.0)}
    if is_nested:
        return theta | rope_section(rope, "compress")
    unscaled_tables = {"attention_factor": 1.0}
    if own := rope_section(fields, "compress_rope_parameters"):
        return unscaled_tables | theta | own
    return unscaled_tables | rope | theta


def _compress_ratio(fields: Fields, layer: int) -> int:
    """A draft layer has only a window, unless it has an entry that says otherwise."""
    is_draft = layer >= count(fields, "num_hidden_layers")
    for key in ("layer_types", "compress_ratios"):
        kinds = fields.get(key)
        if kinds is None or (is_draft and isinstance(kinds, list) and layer >= len(kinds)):
            continue
        if not isinstance(kinds, list) or layer >= len(kinds):
            raise ValueError(f"{key} has no entry for layer {layer}")
        entry = f"{key}[{layer}]"
        if key == "compress_ratios":
            return count({entry: kinds[layer]}, entry, may_be_zero=True)
        checks.one_of(entry, kinds[layer], (WINDOW, *_RATIOS))
        return 0 if kinds[layer] == WINDOW else _ratio_of(fields, kinds[layer])
    # This is transformers' default list.
    return 0 if is_draft else _ratio_of(fields, SPARSE if layer > 2 and layer % 2 else DENSE)


def _ratio_of(fields: Fields, kind: str) -> int:
    older_key, default = _RATIOS[kind]
    ratio = count(fields, older_key, count(section(fields, "compress_rates"), kind, default))
    if (ratio == SELECTING_RATIO) != (kind == SPARSE):
        raise ValueError(
            f"compress_rates gives {kind} a ratio of {ratio}, expected {SELECTING_RATIO} for "
            f"{SPARSE} and for no other kind"
        )
    return ratio
