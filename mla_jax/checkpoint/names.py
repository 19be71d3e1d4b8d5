"""What a layer's tensors are called."""

import dataclasses
import re
from collections.abc import Collection

from mla_jax.checkpoint.kv_scale import CACHE_TENSOR
from mla_jax.checkpoint.model_types import ModelType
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
    "language.model.",
)
_MODEL_PREFIX = re.compile(r"^(model\.|language_model\.|language\.)+")
_ATTENTION_MODULES = ("self_attn", "attn", "attention")
# Draft layers follow the others in `layers`, or count from 0 in one of these.
_DRAFT_LISTS = ("mtp", "mtp.layers", "mtp_layers")
# In any type of the V2/V3 family: DeepSeek's own names, and that of SGLang's export.
_OTHER_NAMES: dict[str, tuple[str, ...]] = {
    INPUT_NORM: ("attn_norm",),
    "q_proj": ("wq",),
    "q_a_proj": ("wq_a",),
    "q_a_layernorm": ("q_norm",),
    "q_b_proj": ("wq_b",),
    "kv_a_proj_with_mqa": ("wkv_a",),
    "kv_a_layernorm": ("kv_norm",),
    "kv_b_proj": ("wkv_b", "attn_mha.kv_b_proj"),
    "o_proj": ("wo",),
}
BARE_MATRICES = (indexer.POOL_GATE,)  # These are parameters, with no ".weight".
# MLX keeps the K half of `kv_b_proj` apart from its V half.
_KV_UP_HALVES = ("embed_q", "unembed_out")
# What quantisation configs may call the indexer's modules. vLLM joins two of them.
_INDEXER_SPELLINGS = {
    "indexer_wk": ("indexer.wk_weights_proj",),
    indexer.HEAD_WEIGHTS: ("indexer.wk_weights_proj", "indexers_proj"),
}
# vLLM and SGLang join the down projections into one module, under one of these names.
DOWN_MODULES = ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj")
FUSED_MODULES = ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa", "fused_wqa_wkv", "wqkv_a")
_LATENT_MODULES = (*DOWN_MODULES, *FUSED_MODULES, "kv_b_proj", "wkv", "wkv_a", "wq_a")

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
    model: ModelType
    layer: str
    attention: str
    place: str = ""  # such as ".1", where a block has several attention modules

    def module(self, name: str) -> str:
        """The full name of what `make_weights` calls `name`."""
        own = *_own_names(name, self.model), *_OTHER_NAMES.get(name, ())
        if name == INPUT_NORM:
            options = [self.layer + option + self.place for option in own]
        else:
            options = [self.attention + option for option in own]
        return next(filter(self._exists, options), options[0])

    def stand_ins(self, name: str) -> list[str]:
        """The modules that an export has in its place: one that is fused, or its two halves."""
        if self._exists(self.module(name)):
            return []
        if name in DOWN_MODULES:
            return [own for fused in FUSED_MODULES if self._exists(own := self.attention + fused)][
                :1
            ]
        halves = [self.attention + half for half in _KV_UP_HALVES]
        return halves if name == "kv_b_proj" and any(map(self._exists, halves)) else []

    def has(self, name: str) -> bool:
        return self._exists(self.module(name))

    def _exists(self, full_name: str) -> bool:
        return full_name in self.tensors or bool(self.tensors.under(f"{full_name}."))

    def spellings(self, name: str) -> list[str]:
        """What other libraries call that module. A quantisation config may use any of these."""
        own = _own_names(name, self.model)
        if name == INPUT_NORM:
            return [
                layer + option + self.place
                for layer in with_any_prefix(self.layer)
                for option in own
            ]
        fused = FUSED_MODULES if name in DOWN_MODULES else ()
        options = *own, *fused, *_INDEXER_SPELLINGS.get(name, ())
        return [parent + option for parent in self.attention_spellings() for option in options]

    def attention_spellings(self) -> list[str]:
        layers = with_any_prefix(self.layer)
        return [f"{layer}{own}{self.place}." for layer in layers for own in _ATTENTION_MODULES]

    def has_indexer(self) -> bool:
        return any(map(_INDEXER.fullmatch, self.tensors.under(self.attention)))

    def expect_only(self, names: Collection[str], tables: Collection[str], config: Config) -> None:
        """Attention has these modules and tables, and nothing that would change results unseen."""
        parameters = [*tables, *(name for name in names if name in BARE_MATRICES)]
        stored = (self.stand_ins(n) or [self.module(n)] for n in names if n not in parameters)
        modules = tuple(f"{module}." for own in stored for module in own)
        for module in modules:
            if not self.tensors.under(module):
                raise ValueError(f"{self.tensors} has no tensor {module}weight")
        unknown = [
            part
            for part in self.tensors.under(self.attention)
            if not (self.attention + part).startswith(modules)
            and self.attention + part not in map(self.module, parameters)
            and not is_harmless(part, tables, config)
        ]
        lacks_topk = config.index_topk is None and config.model_type != V4
        if lacks_topk and unknown and all(map(_INDEXER.fullmatch, unknown)):
            raise ValueError(
                f"{self.attention}indexer selects keys, but config.json has no index_topk to say "
                "how many: pass index_topk="
            )
        if unknown:
            is_whole_v4 = config.model_type == V4 and tables
            kind = f" with compress_ratio={config.compress_ratio}" if is_whole_v4 else ""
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


def saved_name(name: str, layer: int, model: ModelType) -> str:
    """The full name under which transformers saves what `make_weights` calls `name`."""
    (block, place), own = _block_and_place(layer, model), _own_names(name, model)[0]
    inside = own + place if name == INPUT_NORM else f"{model.attention}{place}.{own}"
    return f"model.layers.{block}.{inside}"


def _own_names(name: str, model: ModelType) -> tuple[str, ...]:
    return *model.tensor_names.get(name, ()), name.replace(indexer.PREFIX, "indexer.")


def _block_and_place(layer: int, model: ModelType) -> tuple[int, str]:
    block, place = divmod(layer, model.modules_per_block)
    return block, f".{place}" if model.modules_per_block > 1 else ""


def find_block(tensors: Tensors, model: ModelType, layer: int, num_main_layers: int) -> str:
    """What the names of its tensors start with, whatever its attention is."""
    places = [f"layers.{_block_and_place(layer, model)[0]}."]
    if layer >= num_main_layers:
        places += [f"{drafts}.{layer - num_main_layers}." for drafts in _DRAFT_LISTS]
    options = [prefix + place for place in places for prefix in _MODEL_PREFIXES]
    if layer == 0:
        options += with_any_prefix("midlayer.")  # an EAGLE-3 draft's only one
    if (prefix := next(filter(tensors.under, options), None)) is None:
        wanted = " or ".join([options[0], *places[1:2]])
        raise ValueError(f"layer is {layer}, but {tensors} has no tensor under {wanted}")
    return prefix


def find_layer(tensors: Tensors, model: ModelType, layer: int, num_main_layers: int) -> LayerNames:
    prefix = find_block(tensors, model, layer, num_main_layers)
    place = _block_and_place(layer, model)[1] if layer < num_main_layers else ""
    for attention in (f"{prefix}{own}{place}." for own in _ATTENTION_MODULES):
        if any(tensors.under(f"{attention}{module}.") for module in _LATENT_MODULES):
            return LayerNames(tensors, model, prefix, attention, place)
    raise ValueError(
        f"layer {layer} of {tensors} has no MLA: expected tensors such as "
        f"{prefix}{model.attention}{place}.kv_a_proj_with_mqa.weight"
    )
