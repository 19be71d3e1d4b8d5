import json

import pytest

import mla_jax as mla
from mla_jax.checkpoint.config_json import layer_config, text_fields
from mla_jax.models.presets import PRESETS
from tests.support import SMALL_V3
from tests.unit.checkpoint.writing import V4_YARN, config_fields, layer_tensors, plain, save

FIELDS = config_fields(SMALL_V3)
YARN = {key: value for key, value in FIELDS["rope_scaling"].items() if key != "type"}
V4_FIELDS = config_fields(PRESETS["deepseek-v4"])


def without(*keys):
    return {key: value for key, value in FIELDS.items() if key not in keys}


@pytest.mark.parametrize("name", [name for name in PRESETS if "v4" not in name])
def test_presets_survive_config_json(name):
    fields = json.loads(json.dumps(config_fields(PRESETS[name])))
    assert layer_config(text_fields(fields), 0) == PRESETS[name]


@pytest.mark.parametrize("ratio", [0, 4, 128])
def test_v4_in_deepseeks_spelling(ratio):
    fields = V4_FIELDS | {"compress_ratios": [0, ratio], "rope_scaling": V4_YARN}
    assert layer_config(fields, 1) == mla.preset("deepseek-v4", compress_ratio=ratio)


@pytest.mark.parametrize(
    "fields",
    [
        FIELDS | {"rope_scaling": YARN | {"rope_type": "yarn"}},
        FIELDS | {"rope_scaling": YARN | {"rope_type": "yarn", "type": "yarn", "beta_fast": None}},
        without("rope_scaling", "rope_theta")
        | {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 10000}},
        FIELDS | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}},
        FIELDS
        | {
            "rope_scaling": FIELDS["rope_scaling"] | {"factor": None},
            "max_position_embeddings": 163840,
        },
        without("rope_interleave", "rms_norm_eps", "rope_theta"),
        FIELDS | dict.fromkeys(["rope_parameters", "text_config", "head_dim"]),
        FIELDS | {"hidden_size": 256.0, "num_nextn_predict_layers": False},
        FIELDS | {"softmax_scale": SMALL_V3.softmax_scale, "no_rope_layers": [1, 1]},
        FIELDS | {"model_type": "deepseekv3", "rope_theta": None},
        FIELDS | {"gated_attention": False, "llama_4_scaling": None, "partial_rotary_factor": 1.0},
        FIELDS | {"sliding_window": 4096, "use_sliding_window": False},
        FIELDS | {"sliding_window": 4096, "max_position_embeddings": 4096},
        FIELDS | {"sliding_window": 4096, "layer_types": ["full_attention", "sliding_attention"]},
        {"model_type": "kimi_k25", "hidden_size": 1152, "text_config": FIELDS},
    ],
)
def test_spellings_of_one_config(fields):
    assert layer_config(text_fields(fields), 0) == SMALL_V3


@pytest.mark.parametrize(
    ("spelling", "theta"),
    [
        ({"compress_rope_theta": 2e5, "rope_parameters": V4_YARN | {"rope_theta": 1e4}}, 2e5),
        ({"compress_rope_parameters": V4_YARN | {"rope_theta": 3e5}}, 3e5),
        ({"rope_parameters": {"main": {}, "compress": V4_YARN | {"attention_factor": 1}}}, 1.6e5),
    ],
)
def test_spellings_of_v4s_compressed_rope(spelling, theta):
    fields = V4_FIELDS | {"compress_ratios": [0, 4]} | spelling
    assert layer_config(fields, 0) == PRESETS["deepseek-v4"]
    assert layer_config(fields, 1) == mla.preset("deepseek-v4-compressed", rope_theta=theta)


@pytest.mark.parametrize(
    ("name", "base", "changes"),
    [
        ("glm-5.2", "glm-5", {"rope_theta": 8_000_000}),
        (
            "kimi-k2.5",
            "kimi-k2",
            {"rms_norm_eps": 1e-5, "rope_scaling": YARN | {"type": "yarn", "factor": 64}},
        ),
        (
            "deepseek-v4-pro",
            "deepseek-v4",
            {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536}
            | {"o_groups": 16, "index_topk": 1024}
            | {"compress_ratios": [4, 128], "rope_scaling": V4_YARN},
        ),
    ],
)
def test_how_a_later_model_differs_from_its_base(name, base, changes):
    assert layer_config(config_fields(PRESETS[base]) | changes, 0) == mla.preset(name)


@pytest.mark.parametrize(
    "fields",
    [
        FIELDS | {"model_type": "kimi_k2", "rope_theta": None},
        without("rope_theta") | {"model_type": "glm4_moe_lite"},
        without("rope_theta")
        | {"model_type": "glm_moe_dsa", "rope_parameters": {"rope_theta": None}},
        {"model_type": "kimi_k25", "text_config": FIELDS | {"rope_theta": None}},
    ],
)
def test_a_theta_that_is_not_10000_is_never_guessed(tmp_path, fields):
    save(tmp_path, fields, layer_tensors(SMALL_V3, plain)[0])
    with pytest.raises(
        ValueError, match="config.json: rope_theta is missing or null, .* pass rope"
    ):
        mla.load_layer(tmp_path, 0)
    assert mla.load_layer(tmp_path, 0, rope_theta=5e4).config.rope_theta == 5e4


def test_a_rope_interleave_that_the_models_code_ignores_is_left_to_the_caller(tmp_path):
    fields = FIELDS | {"model_type": "deepseek_v2", "rope_interleave": False}
    save(tmp_path, fields, layer_tensors(SMALL_V3, plain)[0])
    with pytest.raises(ValueError, match="rope_interleave is False, which the code of deepseek_v2"):
        mla.load_layer(tmp_path, 0)
    assert not mla.load_layer(tmp_path, 0, rope_interleave=False).config.rope_interleave


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2", "glm4_moe_lite", "youtu"])
def test_a_null_rope_interleave_is_refused_where_the_models_code_reads_it(model_type, is_nested):
    own = FIELDS | {"model_type": model_type, "rope_interleave": None}
    fields = text_fields({"text_config": own} if is_nested else own)
    with pytest.raises(ValueError, match="rope_interleave is null, .* pass rope_interleave="):
        layer_config(fields, 0)


def test_a_null_rope_interleave_is_the_callers_to_settle(tmp_path):
    save(tmp_path, FIELDS | {"rope_interleave": None}, {})
    for value in (False, True):
        assert mla.load_config(tmp_path, 0, rope_interleave=value).rope_interleave is value


@pytest.mark.parametrize(
    ("model_type", "interleaves"), [("deepseek_v2", True), ("minicpm3", False)]
)
def test_a_null_rope_interleave_follows_code_that_ignores_it(model_type, interleaves):
    fields = text_fields(FIELDS | {"model_type": model_type, "rope_interleave": None})
    assert layer_config(fields, 0).rope_interleave is interleaves


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_editors_save_it(tmp_path, encoding):
    save(tmp_path, FIELDS, layer_tensors(SMALL_V3, plain)[0])
    text = json.dumps(FIELDS | {"note": "模型"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert mla.load_layer(tmp_path, 0).config == SMALL_V3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama', expected 'deepseek_v2'"),
        ({"model_type": None}, "model_type is None"),
        ({"kv_lora_rank": 0}, "kv_lora_rank is 0"),
        ({"hidden_size": "256"}, "hidden_size is '256'"),
        ({"rope_interleave": "false"}, "rope_interleave is 'false'"),
        ({"rope_scaling": {"type": "dynamic"}}, "RoPE type .* is 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "no factor, expected one for linear"),
        ({"rope_scaling": YARN | {"type": "llama3"}}, "low_freq_factor is None"),
        ({"rope_scaling": YARN | {"type": "yarn", "llama_4_scaling_beta": 1}}, "unknown keys"),
        ({"rope_scaling": {"factor": 4}}, "no type"),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn', expected an object"),
        ({"rope_scaling": FIELDS["rope_scaling"] | {"beta": 1}}, r"unknown keys \['beta'\]"),
        ({"rope_scaling": FIELDS["rope_scaling"] | {"mscale": "1"}}, "mscale is '1'"),
        ({"rope_scaling": FIELDS["rope_scaling"] | {"truncate": None}}, "truncate is None"),
        ({"quantization_config": "fp8"}, "quantization_config is 'fp8', expected an object"),
        ({"model_type": "youtu", "gated_attention": True}, "gated_attention is true, which gates"),
        ({"model_type": "youtu", "qk_latent_layernorm": False}, "qk_latent_layernorm is false"),
        ({"gated_attention": "head"}, 'gated_attention is "head", expected false or true'),
        ({"mla_use_output_gate": True}, "mla_use_output_gate is true, which gates"),
        ({"index_kpool": 4}, "index_kpool is 4, which pools"),
        ({"model_type": "deepseek_vl_v2", "use_mla": False}, "use_mla is false"),
        ({"model_type": "longcat_flash"}, "mla_scale_q_lora is false, expected true"),
        ({"mla_scale_kv_lora": True}, "mla_scale_kv_lora is true, which scales"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling is set, which scales"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50, which caps"),
        ({"is_causal": False}, "is_causal is false"),
        ({"query_pre_attn_scalar": 256}, "query_pre_attn_scalar is 256, which sets another"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers is set"),
        ({"layer_types": "sliding_attention"}, "layer_types is .*, expected a list"),
        ({"rope_theta": True}, "rope_theta is True"),
        ({"rope_scaling": {"type": "longrope", "short_factor": 1}}, "short_factor is 1"),
        (V4_FIELDS | {"compress_ratios": ["0"]}, r"compress_ratios\[0\] is '0'"),
        (V4_FIELDS | {"partial_rotary_factor": float("inf")}, "partial_rotary_factor is inf"),
        ({"quantization_config": {"transform_config": {"R1": {}}}}, "expected config_groups"),
        ({"sliding_window": 4096}, "sliding_window is 4096"),
        ({"layer_types": ["sliding_attention"]}, r'layer_types\[0\] is "sliding_attention"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        (
            {"rope_scaling": {"type": "default", "llama_4_scaling_beta": 0.1}},
            "unknown keys .'llama_4_scaling_beta",
        ),
        (
            {"model_type": "kimi_k4", "mla_use_nope": True, "mla_use_output_gate": True},
            "model_type is 'kimi_k4', .*mla_use_output_gate is true.*mla_use_nope is true",
        ),
    ],
)
def test_refusals_name_the_file_and_the_key(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        mla.load_layer(save(tmp_path, FIELDS | change, {}), 0)
