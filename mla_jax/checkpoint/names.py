"""What a layer's tensors are called."""

import dataclasses
import re
from collections.abc import Collection

from mla_jax.checkpoint.kv_scale import CACHE_TENSOR
from mla_jax.checkpoint.tensors import Tensors
from mla_jax.models import indexer
from mla_jax.models.config import V4, Config
from mla_jax.models.weights import INPUT_NORM

_MODEL_PREFIXES = (
    "model.",
    "",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
)
_MODEL_PREFIX = re.compile(r"^(model\.|language_model\.)+")
# Draft layers follow the others in `layers`, or count from 0 in one of these.
_DRAFT_LISTS = ("mtp", "mtp.layers", "mtp_layers")
# For V4, DeepSeek's own names, and those that transformers saves under.
_ALIASES: dict[str, tuple[str, ...]] = {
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
    indexer.HEAD_WEIGHTS: (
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
_ALIASES |= {
    f"{owner}_{part}": tuple(f"{path}.{name}" for path in paths for name in (alias, part))
    for owner, paths in _COMPRESSORS.items()
    for part, alias in _COMPRESSOR_PARTS.items()
}
# What quantisation configs may call the indexer's modules. vLLM joins two of them.
_INDEXER_SPELLINGS = {
    "indexer_wk": ("indexer.wk_weights_proj",),
    indexer.HEAD_WEIGHTS: ("indexer.wk_weights_proj", "indexers_proj"),
}
_LATENT_MODULES = ("kv_a_proj_with_mqa", "kv_b_proj", "kv_proj", "wkv", "q_a_proj", "wq_a")
# vLLM and SGLang join the down projections into one module, under one of these names.
_DOWN_MODULES = ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj")
FUSED_MODULES = ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa", "fused_wqa_wkv", "wqkv_a")

# These tensors are not loaded, and no op's result depends on them. Older checkpoints store RoPE's
# tables, which follow from the config.
_ROPE_TABLES = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)")
_INDEXER = re.compile(r"(indexer|indexers_proj)\..+")
# A quantiser's scales for the indexer's q and keys, and its rotations of both, which cancel.
_INDEXER_CACHE = re.compile(rf"indexer\.({CACHE_TENSOR.pattern}|[qk]_rot)")
# These come after V4's prolog, or beside it.
_REST_OF_V4 = re.compile(r"attn_sink|sinks|(wo_[ab]|o_[ab]_proj|compressor|indexer)\..+")


@dataclasses.dataclass(frozen=True)
class LayerNames:
    tensors: Tensors
    layer: str
    attention: str

    def module(self, name: str) -> str:
        """The full name of what `make_weights` calls `name`."""
        parent = self.layer if name == INPUT_NORM else self.attention
        options = [parent + option for option in (_dotted(name), *_ALIASES.get(name, ()))]
        return next(filter(self._exists, options), options[0])

    def has(self, name: str) -> bool:
        return self._exists(self.module(name))

    def _exists(self, full_name: str) -> bool:
        return full_name in self.tensors or bool(self.tensors.under(f"{full_name}."))

    def spellings(self, name: str, config: Config) -> list[str]:
        """What other libraries call that module. A quantisation config may use any of these."""
        fused = FUSED_MODULES if name in _DOWN_MODULES else ()
        aliases = _ALIASES.get(name, ()) if config.model_type == V4 else ()
        options = _dotted(name), *aliases, *fused, *_INDEXER_SPELLINGS.get(name, ())
        parents = with_any_prefix(self.layer) if name == INPUT_NORM else self.attention_spellings()
        return [parent + option for parent in parents for option in options]

    def attention_spellings(self) -> list[str]:
        layers = with_any_prefix(self.layer)
        return [f"{layer}{attention}." for layer in layers for attention in ("self_attn", "attn")]

    def has_indexer(self) -> bool:
        return any(map(_INDEXER.fullmatch, self.tensors.under(self.attention)))

    def expect_only(self, names: Collection[str], tables: Collection[str], config: Config) -> None:
        """Attention has these modules and tables, and nothing that would change results unseen."""
        modules = tuple(f"{self.module(name)}." for name in names)
        for module in modules:
            if not self.tensors.under(module):
                raise ValueError(f"{self.tensors} has no tensor {module}weight")
        unknown = [
            part
            for part in self.tensors.under(self.attention)
            if not (self.attention + part).startswith(modules)
            and self.attention + part not in map(self.module, tables)
            and not is_harmless(part, tables, config)
        ]
        lacks_topk = config.index_topk is None and config.model_type != V4
        if lacks_topk and unknown and all(map(_INDEXER.fullmatch, unknown)):
            raise ValueError(
                f"{self.attention}indexer selects keys, but config.json has no index_topk to say "
                "how many: pass index_topk="
            )
        if unknown:
            kind = f" with compress_ratio={config.compress_ratio}" if tables else ""
            raise ValueError(
                f"{self.attention[:-1]} has the tensors {unknown}, expected only those of "
                f"{config.model_type}{kind}. Without them the layer would be wrong"
            )


def is_harmless(part: str, tables: Collection[str], config: Config) -> bool:
    """Whether a tensor under attention may go unloaded. V4's prolog alone has no `tables`."""
    patterns = [_ROPE_TABLES, CACHE_TENSOR]
    if config.model_type == V4 and not tables:
        patterns.append(_REST_OF_V4)
    elif config.index_topk is not None:
        # A shared layer may keep an indexer that it never runs.
        patterns.append(_INDEXER_CACHE if config.indexer_type == "full" else _INDEXER)
    return any(pattern.fullmatch(part) for pattern in patterns)


def with_any_prefix(name: str) -> list[str]:
    """What the model's other classes would call it."""
    return [prefix + _MODEL_PREFIX.sub("", name) for prefix in _MODEL_PREFIXES]


def is_in_a_layer(name: str) -> bool:
    return _MODEL_PREFIX.sub("", name).startswith("layers.")


def saved_name(name: str, layer: int, config: Config) -> str:
    """The full name under which transformers saves what `make_weights` calls `name`."""
    is_v4 = config.model_type == V4
    own = _ALIASES[name][0] if is_v4 and name != indexer.HEAD_WEIGHTS else _dotted(name)
    attention = "" if name == INPUT_NORM else "attn." if is_v4 else "self_attn."
    return f"model.layers.{layer}.{attention}{own}"


def _dotted(name: str) -> str:
    return name.replace(indexer.PREFIX, "indexer.")


def find_layer(tensors: Tensors, layer: int, num_main_layers: int) -> LayerNames:
    places = [f"layers.{layer}."]
    if layer >= num_main_layers:
        places += [f"{drafts}.{layer - num_main_layers}." for drafts in _DRAFT_LISTS]
    options = [prefix + place for place in places for prefix in _MODEL_PREFIXES]
    if (prefix := next(filter(tensors.under, options), None)) is None:
        wanted = " or ".join([options[0], *places[1:2]])
        raise ValueError(f"layer is {layer}, but {tensors} has no tensor under {wanted}")
    for attention in (f"{prefix}self_attn.", f"{prefix}attn."):
        if any(tensors.under(f"{attention}{module}.") for module in _LATENT_MODULES):
            return LayerNames(tensors, prefix, attention)
    raise ValueError(
        f"layer {layer} of {tensors} has no MLA: expected tensors such as "
        f"{prefix}self_attn.kv_a_proj_with_mqa.weight"
    )
