import json

import pytest

import mla_jax as mla
from mla_jax.checkpoint.config_json import layer_config, text_fields
from mla_jax.presets import PRESETS
from tests.checkpoint.writing import config_fields, layer_tensors, plain, save
from tests.support import SMALL_V3

FIELDS = config_fields(SMALL_V3)
YARN = {key: value for key, value in FIELDS["rope_scaling"].items() if key != "type"}


def without(*keys):
    return {key: value for key, value in FIELDS.items() if key not in keys}


@pytest.mark.parametrize("name", [name for name in PRESETS if "v4" not in name])
def test_presets_survive_config_json(name):
    fields = json.loads(json.dumps(config_fields(PRESETS[name])))
    assert layer_config(text_fields(fields), 0) == PRESETS[name]


@pytest.mark.parametrize(
    ("layer", "name"), [(0, "deepseek-v4"), (1, "deepseek-v4-compressed")], ids=str
)
def test_v4_in_deepseeks_spelling(layer, name):
    fields = config_fields(PRESETS["deepseek-v4"]) | {
        "compress_ratios": [0, 128],
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    }
    assert layer_config(fields, layer) == PRESETS[name]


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
        FIELDS | dict.fromkeys(["rope_interleave", "rope_parameters", "text_config", "head_dim"]),
        FIELDS | {"hidden_size": 256.0},
        {"model_type": "kimi_k25", "hidden_size": 1152, "text_config": FIELDS},
    ],
)
def test_spellings_of_one_config(fields):
    assert layer_config(text_fields(fields), 0) == SMALL_V3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_editors_save_it(tmp_path, encoding):
    save(tmp_path, FIELDS, layer_tensors(SMALL_V3, plain)[0])
    text = json.dumps(FIELDS | {"note": "模型"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert mla.load_layer(tmp_path, 0).config == SMALL_V3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "longcat_flash"}, "model_type is 'longcat_flash', expected 'deepseek_v2'"),
        ({"model_type": None}, "model_type is None"),
        ({"kv_lora_rank": None}, "kv_lora_rank is missing"),
        ({"hidden_size": "256"}, "hidden_size is '256'"),
        ({"rope_interleave": "false"}, "rope_interleave is 'false'"),
        ({"rope_scaling": {"type": "llama3"}}, "RoPE type .* is 'llama3'"),
        ({"rope_scaling": {"factor": 4}}, "no type"),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn', expected an object"),
        ({"rope_scaling": FIELDS["rope_scaling"] | {"beta": 1}}, r"unknown keys \['beta'\]"),
        ({"rope_scaling": FIELDS["rope_scaling"] | {"mscale": "1"}}, "mscale is '1'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({"quantization_config": {"bits": 4}}, "quant_method is None"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size is None"),
    ],
)
def test_refusals_name_the_file_and_the_key(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        mla.load_layer(save(tmp_path, FIELDS | change, {}), 0)
