"""V4's tensors, under DeepSeek's names and under transformers'. Each is saved as the first."""

from mla_jax.models.indexer import HEAD_WEIGHTS
from mla_jax.models.weights import INPUT_NORM

V4_NAMES: dict[str, tuple[str, ...]] = {
    "q_a_proj": ("wq_a",),
    "q_a_norm": ("q_norm",),
    "q_b_proj": ("wq_b",),
    "kv_proj": ("wkv",),
    "kv_norm": ("norm",),
    INPUT_NORM: ("attn_norm",),
    "sinks": ("attn_sink",),
    "o_a_proj": ("wo_a",),
    "o_b_proj": ("wo_b",),
    "indexer_q_b_proj": ("indexer.wq_b", "compressor.indexer.q_b_proj"),
    HEAD_WEIGHTS: (
        "indexer.weights_proj",
        "compressor.indexer.scorer.weights_proj",
        "compressor.indexer.weights_proj",
    ),
}
_COMPRESSORS = {
    "compressor": ("compressor",),
    "indexer": ("indexer.compressor", "compressor.indexer"),
}
_COMPRESSOR_PARTS = {
    "kv_proj": "wkv",
    "gate_proj": "wgate",
    "position_bias": "ape",
    "kv_norm": "norm",
}
V4_NAMES |= {
    f"{owner}_{part}": tuple(f"{path}.{name}" for path in paths for name in (alias, part))
    for owner, paths in _COMPRESSORS.items()
    for part, alias in _COMPRESSOR_PARTS.items()
}
