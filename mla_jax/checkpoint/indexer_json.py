"""Reads what config.json says of a sparse model's indexer."""

from mla_jax.checkpoint.fields import Fields, count, flag
from mla_jax.checkpoint.model_types import ModelType
from mla_jax.runtime import checks

_SIZES = ("index_topk", "index_n_heads", "index_head_dim", "index_kpool")
_KINDS = {"F": "full", "S": "shared"}


def indexer_fields(fields: Fields, model: ModelType, layer: int, overrides: Fields) -> Fields:
    """The fields of `Config`. Those that are absent take its defaults."""
    own: Fields = {key: count(fields, key) for key in _SIZES if key in fields}
    if "indexer_type" not in overrides:
        own["indexer_type"] = _indexer_type(fields, layer)
    if (key := "indexer_rope_interleave") in fields and key not in overrides:
        own[key] = found = flag(fields, key, False)
        # transformers goes by the model's type, and vLLM by the key.
        if (usual := model.options.get(key, found)) != found:
            raise ValueError(
                f"{key} is {found}, which transformers ignores in {fields['model_type']}: pass "
                f"{key}={usual} to match its code, or {found} to match the file"
            )
    return own


def _indexer_type(fields: Fields, layer: int) -> str:
    """A draft layer has an indexer of its own, unless it has an entry that says otherwise."""
    is_draft = layer >= count(fields, "num_hidden_layers")
    for key in ("indexer_types", "index_topk_pattern"):
        if (kinds := fields.get(key)) is None:
            continue
        if not isinstance(kinds, list | str) or (layer >= len(kinds) and not is_draft):
            raise ValueError(f"{key} has no entry for layer {layer}")
        kind = kinds[layer] if layer < len(kinds) else "full"
        checks.one_of(f"{key}[{layer}]", kind, [*_KINDS.values(), *_KINDS])
        return _KINDS.get(kind, kind)
    every = max(count(fields, "index_topk_freq", 1, may_be_zero=True), 1)
    offset = count(fields, "index_skip_topk_offset", 2, may_be_zero=True)
    return "full" if is_draft or max(layer - offset + 1, 0) % every == 0 else "shared"
