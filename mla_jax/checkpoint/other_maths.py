"""The keys of config.json that change attention in ways that the ops do not follow.

Models that say they are DeepSeek's may set them, and keep its tensors' names and shapes. A
model type whose record takes one of them does follow it.
"""

import json
import math

from mla_jax.checkpoint.fields import Fields

_GATE = "gates attention's result"
# What each key does, unless it is null, false, 0 or empty.
_KEYS = {
    "gated_attention": _GATE,
    "gated_attention_proj_granularity_type": _GATE,
    "attn_output_gate": _GATE,
    "mla_use_output_gate": _GATE,
    "mla_use_nope": "leaves the rope channels unrotated",
    "use_mla_nope": "leaves the rope channels unrotated",
    "gated_mla": _GATE,
    "learnable_sink": "adds a sink to the softmax",
    "index_kpool": "pools the indexer's keys",
    "use_compressed_indexer": "pools the indexer's keys",
    "mla_scale_q_lora": "scales the q latent",
    "mla_scale_kv_lora": "scales the kv latent",
    "llama_4_scaling": "scales queries by their position",
    "attn_logit_softcapping": "caps the scores",
    "clip_qkv": "clips q and kv",
    "attention_chunk_size": "attends within chunks",
    "use_bidirectional_attention": "lets tokens see later ones",
    "kv_sharing_modes": "shares keys between layers",
    "per_layer_config": "gives layers settings of their own",
}
# The same for keys that are false.
_FALSE_KEYS = {
    "is_causal": "lets tokens see later ones",
    "use_mla": "attends without a latent",
    "qk_latent_layernorm": "leaves the latents unnormed",
}
# The softmax scale is each of these to that power.
_SCALE_KEYS = {"softmax_scale": 1, "attention_multiplier": 1, "query_pre_attn_scalar": -0.5}
# The last two select keys with an indexer, which `Config.index_topk` stands for.
_DENSE_LAYER_TYPES = ("full_attention", "indexed_attention", "deepseek_sparse_attention")


def other_maths(fields: Fields) -> list[str]:
    """A clause for each such key that is set."""
    found = [_clause(key, fields[key], effect) for key, effect in _KEYS.items() if fields.get(key)]
    for key, effect in _FALSE_KEYS.items():
        if not fields.get(key, True):
            found.append(_clause(key, fields[key], effect))
    # Despite its name, this has a 1 for each layer with RoPE.
    if isinstance(has_rope := fields.get("no_rope_layers"), list) and not all(has_rope):
        found.append(_clause("no_rope_layers", has_rope, "turns RoPE off in some layers"))
    return found


def other_scale(fields: Fields, softmax_scale: float) -> list[str]:
    """The same for a softmax scale that is not the one that follows from the other keys."""

    def agrees(value: object, power: float) -> bool:
        expected = softmax_scale ** (1 / power)
        return isinstance(value, int | float) and math.isclose(value, expected, rel_tol=1e-4)

    return [
        _clause(key, fields[key], f"sets another softmax scale than {softmax_scale:.6g}")
        for key, power in _SCALE_KEYS.items()
        if fields.get(key) and not agrees(fields[key], power)
    ]


def other_mask(fields: Fields, layer: int) -> list[str]:
    """The same for a layer of the V2/V3 family that does not attend to its whole context."""
    if not isinstance(kinds := fields.get("layer_types", []), list):
        raise ValueError(f"layer_types is {json.dumps(kinds)}, expected a list")
    if layer < len(kinds):
        if kinds[layer] in _DENSE_LAYER_TYPES:
            return []
        return [_clause(f"layer_types[{layer}]", kinds[layer], "is another kind of attention")]
    window, longest = fields.get("sliding_window"), fields.get("max_position_embeddings")
    if not window or not fields.get("use_sliding_window", True):
        return []
    if isinstance(window, int) and isinstance(longest, int) and window >= longest:
        return []
    return [_clause("sliding_window", window, "hides all but the latest keys")]


def _clause(key: str, value: object, effect: str) -> str:
    shown = "set" if isinstance(value, list | dict) else json.dumps(value)
    return f"{key} is {shown}, which {effect}"
