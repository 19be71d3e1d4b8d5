"""The published models."""

import dataclasses

from mla_jax.models.config import V4, Config, with_overrides
from mla_jax.models.rope_scaling import RopeScaling
from mla_jax.runtime import checks


def _yarn(factor: float, mscale: float, beta_fast: float = 32.0) -> RopeScaling:
    return RopeScaling(
        rope_type="yarn",
        factor=factor,
        original_max_position_embeddings=4096,
        beta_fast=beta_fast,
        mscale=mscale,
        mscale_all_dim=mscale,
    )


_V3 = Config(
    hidden_size=7168,
    num_attention_heads=128,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    rope_scaling=_yarn(40.0, mscale=1.0),
)
_GLM5 = Config(
    model_type="glm_moe_dsa",
    hidden_size=6144,
    num_attention_heads=64,
    q_lora_rank=2048,
    kv_lora_rank=512,
    qk_nope_head_dim=192,
    qk_rope_head_dim=64,
    v_head_dim=256,
    rms_norm_eps=1e-5,
    rope_theta=1e6,
)
_V4 = Config(
    model_type=V4,
    hidden_size=4096,
    num_attention_heads=64,
    q_lora_rank=1024,
    head_dim=512,
    qk_rope_head_dim=64,
)
_V4_COMPRESSED = dataclasses.replace(
    _V4,
    compress_ratio=4,
    rope_theta=160_000.0,
    rope_scaling=RopeScaling(
        rope_type="yarn", factor=16.0, original_max_position_embeddings=65_536, attention_factor=1.0
    ),
)
_KIMI_K2 = dataclasses.replace(
    _V3,
    model_type="kimi_k2",
    num_attention_heads=64,
    rope_theta=50_000.0,
    rope_scaling=_yarn(32.0, mscale=1.0, beta_fast=1.0),
)
_MINICPM3_FACTORS = (
    1.0591234137867171, 1.1241891283591912, 1.2596935748670968, 1.5380380402321725,
    2.093982484148734, 3.1446935121267696, 4.937952647693647, 7.524541999994549,
    10.475458000005451, 13.062047352306353, 14.85530648787323, 15.906017515851266,
    16.461961959767827, 16.740306425132907, 16.87581087164081, 16.940876586213285,
)  # fmt: skip

PRESETS = {
    "deepseek-v2-lite": dataclasses.replace(
        _V3,
        model_type="deepseek_v2",
        hidden_size=2048,
        num_attention_heads=16,
        q_lora_rank=None,
        rope_scaling=_yarn(40.0, mscale=0.707),
    ),
    "deepseek-v3": _V3,
    "deepseek-r1": _V3,
    "deepseek-v3.2": dataclasses.replace(_V3, model_type="deepseek_v32"),
    "deepseek-v4": _V4,
    # Every other compressed layer is this one with `compress_ratio=128`.
    "deepseek-v4-compressed": _V4_COMPRESSED,
    # All of its layers are compressed, but for the draft layer.
    "deepseek-v4-pro": dataclasses.replace(
        _V4_COMPRESSED,
        hidden_size=7168,
        num_attention_heads=128,
        q_lora_rank=1536,
        index_topk=1024,
        o_groups=16,
    ),
    "kimi-k2": _KIMI_K2,
    "kimi-k2.5": dataclasses.replace(
        _KIMI_K2, rms_norm_eps=1e-5, rope_scaling=_yarn(64.0, mscale=1.0)
    ),
    # Every fourth of its layers is this one, and the last. The others are linear attention.
    "kimi-k3": dataclasses.replace(
        _V3,
        model_type="kimi_linear",
        num_attention_heads=96,
        rms_norm_eps=1e-5,
        rope_scaling=None,
        mla_use_nope=True,
        output_gate="channel",
    ),
    "glm-5": _GLM5,
    "glm-5.2": dataclasses.replace(_GLM5, rope_theta=8e6),
    # Three in four of its layers take the selection of an earlier one.
    "glm-5.2-shared": dataclasses.replace(_GLM5, rope_theta=8e6, indexer_type="shared"),
    "glm-4.7-flash": dataclasses.replace(
        _GLM5,
        model_type="glm4_moe_lite",
        hidden_size=2048,
        num_attention_heads=20,
        q_lora_rank=768,
        index_topk=None,
    ),
    "minicpm3": Config(
        model_type="minicpm3",
        hidden_size=2560,
        num_attention_heads=40,
        q_lora_rank=768,
        kv_lora_rank=256,
        qk_nope_head_dim=64,
        qk_rope_head_dim=32,
        v_head_dim=64,
        rms_norm_eps=1e-5,
        rope_interleave=False,
        rope_scaling=RopeScaling(
            rope_type="longrope",
            factor=1.0,
            original_max_position_embeddings=32_768,
            short_factor=_MINICPM3_FACTORS,
            long_factor=_MINICPM3_FACTORS,
        ),
    ),
}


def preset(name: str, **overrides: object) -> Config:
    """A published model's config, such as `preset("deepseek-v3", num_attention_heads=16)`.

    Args:
      name: such as `"deepseek-v3.2"`, `"kimi-k2"` or `"glm-5"`. An unknown one lists them all.
      **overrides: fields of `Config` to replace. V4's `compress_ratio` brings the RoPE of that kind
        of layer with it.

    Returns:
      A frozen `Config`.

    Raises:
      ValueError: `name` is unknown, or an override has a value that `Config` refuses.
      TypeError: an override is no field of `Config`, or `rope_scaling` is no `RopeScaling`.
    """
    checks.one_of("name", name, PRESETS)
    config = PRESETS[name]
    if config.model_type == V4 and "compress_ratio" in overrides:
        kind = _V4_COMPRESSED if overrides["compress_ratio"] else _V4
        overrides = {"rope_theta": kind.rope_theta, "rope_scaling": kind.rope_scaling} | overrides
    return with_overrides(config, overrides)
