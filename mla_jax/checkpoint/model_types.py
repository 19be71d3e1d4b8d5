"""Each model type that the loaders take, and those that they refuse on purpose.

Other types may have the same tensors and different maths, so none is taken on trust.
"""

import dataclasses
from collections.abc import Callable, Mapping

from mla_jax.checkpoint.fields import Fields, count, section
from mla_jax.checkpoint.v4_names import V4_NAMES
from mla_jax.models.config import V4
from mla_jax.models.mla import GATE, SINKS


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelType:
    """How a type differs from DeepSeek-V3, in its files and in its maths."""

    # What config.json may leave out. There is no `rope_theta` where the type's models differ in it.
    defaults: Fields
    options: Fields = dataclasses.field(default_factory=dict)  # of `Config`, as its code has them
    # Keys of config.json, with the values that they may have, and the options that each one sets.
    switches: Mapping[str, Mapping[object, Fields]] = dataclasses.field(default_factory=dict)
    takes_rms_norm_eps: tuple[str, ...] = ()  # fields of `Config` that are otherwise 1e-6
    interleaves: bool | None = True  # None where its code reads `rope_interleave`
    idle_rope_keys: tuple[str, ...] = ()  # These say nothing more about RoPE on text.
    scales_q: bool = False  # whether its code reads `llama_4_scaling_beta`
    # In a hybrid, whether a layer is MLA and not linear attention, if there are no `layer_types`.
    is_mla: Callable[[Fields, int], bool] | None = None
    attention: str = "self_attn"  # what the module is saved as
    modules_per_block: int = 1  # Each counts as a layer, and has its number after its name.
    # Where tensors have other names than in `make_weights`. Each is saved under the first.
    tensor_names: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    has_plain_input_norm: bool = True


def _sizes(
    hidden: int,
    layers: int,
    heads: int,
    q_rank: int | None,
    *,
    latent: int = 512,
    nope: int = 128,
    rope: int = 64,
    v: int | None = 128,
    eps: float = 1e-6,
    **others: object,
) -> Fields:
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "q_lora_rank": q_rank,
        "kv_lora_rank": latent,
        "qk_nope_head_dim": nope,
        "qk_rope_head_dim": rope,
        "v_head_dim": v,
        "rms_norm_eps": eps,
        **others,
    }


def _indexer(heads: int) -> Fields:
    return {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": heads}


def _is_kimis_mla(fields: Fields, layer: int) -> bool:
    """Its lists count from 1."""
    if (numbers := section(fields, "linear_attn_config").get("full_attn_layers")) is None:
        return layer > 0 and layer % 4 == 0
    if not isinstance(numbers, list):
        raise ValueError(f"linear_attn_config.full_attn_layers is {numbers!r}, expected a list")
    return layer + 1 in numbers


def _is_lings_mla(fields: Fields, layer: int) -> bool:
    """The last of each group, and all that are left over."""
    size, layers = count(fields, "layer_group_size"), count(fields, "num_hidden_layers")
    return (layer + 1) % size == 0 or layer >= layers // size * size


_ONLY_TRUE: Mapping[object, Fields] = {True: {}}
_CHANNEL_GATE: Fields = {"output_gate": "channel"}
_GATED_IF_TRUE: Mapping[object, Fields] = {False: {}, True: _CHANNEL_GATE}
_V3_SIZES = _sizes(7168, 61, 128, 1536)
_HY4 = ModelType(
    defaults=_sizes(2816, 34, 32, 1536, nope=192, v=256, eps=1e-5, index_topk_freq=4)
    | _indexer(16),
    options=_CHANNEL_GATE
    | {"learnable_sink": True, "indexer_rope_interleave": True, "indexer_rope_last": True},
    switches={
        **dict.fromkeys(["gated_mla", "learnable_sink", "use_dsa"], _ONLY_TRUE),
        "gating_type": {"elementwise": {}},
    },
    takes_rms_norm_eps=("indexer_norm_eps",),
    tensor_names={GATE: ("linear_gate", "gate_proj"), SINKS: ("learnable_sink_param",)},
)

MODEL_TYPES = {
    "deepseek_v2": ModelType(defaults=_sizes(4096, 32, 32, 1536, rope_theta=1e4)),
    "deepseek_v3": ModelType(
        defaults=_V3_SIZES | {"rope_theta": 1e4},
        interleaves=None,
        # Instella-MoE and TransMLA's conversions say that they are of this type.
        switches={
            "gated_attention": _GATED_IF_TRUE,
            "qk_latent_layernorm": {True: {}, False: {"qk_latent_layernorm": False}},
        },
        tensor_names={GATE: ("gate_proj",)},
    ),
    "deepseek_v32": ModelType(
        defaults=_V3_SIZES | _indexer(64) | {"rope_theta": 1e4},
        options={"indexer_rope_interleave": False},
    ),
    V4: ModelType(
        defaults={
            "hidden_size": 4096,
            "num_hidden_layers": 43,
            "num_attention_heads": 64,
            "q_lora_rank": 1024,
            "head_dim": 512,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
        },
        takes_rms_norm_eps=("latent_norm_eps",),
        attention="attn",
        tensor_names=V4_NAMES,
    ),
    "kimi_k2": ModelType(defaults=_V3_SIZES, interleaves=None),
    "kimi_linear": ModelType(
        defaults=_sizes(2304, 27, 32, None, eps=1e-5),
        options={"mla_use_nope": True},
        # Kimi-K3 has the gate.
        switches={"mla_use_nope": _ONLY_TRUE, "mla_use_output_gate": _GATED_IF_TRUE},
        is_mla=_is_kimis_mla,
    ),
    "glm4_moe_lite": ModelType(
        defaults=_sizes(2048, 47, 20, 768, nope=192, v=256, eps=1e-5), interleaves=None
    ),
    "glm_moe_dsa": ModelType(
        defaults=_sizes(6144, 78, 64, 2048, nope=192, v=256, eps=1e-5) | _indexer(32),
        options={"indexer_rope_interleave": True},
    ),
    "glm5_next_text": ModelType(
        defaults=_sizes(4096, 45, 64, 1536, nope=256, rope=0, v=256, eps=1e-5, index_kpool=16)
        | _indexer(32),
        options={"mla_use_nope": True},
        switches=dict.fromkeys(
            ["mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"], _ONLY_TRUE
        ),
        takes_rms_norm_eps=("latent_norm_eps",),
        is_mla=lambda fields, layer: layer % 4 == 3,
    ),
    "minicpm3": ModelType(
        defaults=_sizes(2560, 62, 40, 768, latent=256, nope=64, rope=32, v=None, eps=1e-5)
        | {"rope_theta": 1e4},
        interleaves=False,
    ),
    "youtu": ModelType(defaults=_sizes(2048, 32, 16, 1536), interleaves=None),
    "axk1": ModelType(defaults=_sizes(7168, 61, 64, 1536), interleaves=None),
    "axk2": ModelType(
        defaults=_sizes(2048, 48, 32, 384, latent=128, nope=64, rope=32, v=64) | _indexer(16),
        options=_CHANNEL_GATE | {"fused_q_gate": True, "indexer_rope_interleave": False},
        switches={"attn_output_gate": _ONLY_TRUE, "attention_output_gate": _ONLY_TRUE},
        tensor_names={"q_b_proj": ("q_b_proj", "q_gate_proj")},
        has_plain_input_norm=False,
    ),
    "sarvam_mla": ModelType(defaults=_sizes(4096, 32, 64, None, rope_theta=1e4), interleaves=None),
    "longcat_flash": ModelType(
        defaults=_sizes(6144, 56, 64, 1536, eps=1e-5, rope_theta=1e7),
        options={"mla_scale_q_lora": True, "mla_scale_kv_lora": True},
        switches={"mla_scale_q_lora": _ONLY_TRUE, "mla_scale_kv_lora": _ONLY_TRUE},
        modules_per_block=2,
    ),
    "mistral4": ModelType(
        defaults=_sizes(4096, 36, 32, 1024, latent=256, nope=64, rope_theta=1e4)
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 128.0,
                "original_max_position_embeddings": 8192,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            }
        },
        interleaves=None,
        idle_rope_keys=("partial_rotary_factor", "max_position_embeddings"),
        scales_q=True,
    ),
    "bailing_hybrid": ModelType(
        defaults=_sizes(2560, 42, 32, None, rope_theta=6e6, layer_group_size=6),
        options={"output_gate": "head"},
        switches={
            "gated_attention_proj_granularity_type": {
                "head_wise": {"output_gate": "head"},
                "element_wise": _CHANNEL_GATE,
            }
        },
        idle_rope_keys=("partial_rotary_factor",),
        is_mla=_is_lings_mla,
        attention="attention",
        tensor_names={"o_proj": ("dense",)},
    ),
    "hy_v4": _HY4,
    "hy_v4_vl_text": dataclasses.replace(
        _HY4,
        defaults=_HY4.defaults
        | _sizes(6144, 78, 64, 2048, nope=192, v=256, eps=1e-5)
        | _indexer(32),
        takes_rms_norm_eps=("indexer_norm_eps", "latent_norm_eps"),
        idle_rope_keys=("mrope_section", "mrope_interleaved"),
    ),
}

# MindIE's spellings, and types whose language model may go by the whole model's.
ALIASES = {
    "deepseekv2": "deepseek_v2",
    "deepseekv3": "deepseek_v3",
    "deepseek_vl_v2": "deepseek_v2",
    "glm5_next": "glm5_next_text",
    "hy_v4_vl": "hy_v4_vl_text",
    "dots3_note": "dots3_note_text",
    "mistral_large4": "mistral_large4_text",
}
# What a whole model's type changes in its language model's defaults. Some copies of Kimi K2.5 call
# theirs deepseek_v3, and DeepSeek-VL2 has a config class of its own.
OUTER_DEFAULTS: Mapping[str, Fields] = {
    "kimi_k25": {"rope_theta": None},
    "deepseek_vl_v2": {"num_hidden_layers": 30},
}
REFUSED = {
    "dots3_note_text": (
        "norms its rope key (k_rope_only_layernorm), and gives most layers a sliding window"
    ),
    "mistral_large4_text": (
        "learns its RoPE frequencies (lerope.alpha) and a factor on each head's q (ssmax_scaling), "
        "and makes its indexer's q from a LayerNorm of x"
    ),
}
