"""Each format against the float tensors that it stands for."""

import functools
import json

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.__main__ import main
from tests.support import BF16, F32, FP8, INT8, SLOW, SMALL_V4, assert_same_bytes, normal
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.values import CONFIG, LIMITS, worst_error
from tests.unit.checkpoint.writing import (
    ATTENTION,
    FP8_SETTINGS,
    config_fields,
    layer_tensors,
    save,
)

pytestmark = pytest.mark.usefixtures("small_slabs")


@pytest.mark.parametrize(
    ("encode", "settings", "kind", "dtype"),
    [
        (writing.plain, None, None, F32),
        (writing.fp8_blocks, FP8_SETTINGS, "fp8_block", FP8),
        (writing.channel_int8, None, "int8", INT8),
        (writing.channel_int8, {"quant_method": "w8a8_int8"}, "int8", INT8),
    ],
)
def test_a_format_is_kept(tmp_path, encode, settings, kind, dtype):
    stored, floats = layer_tensors(CONFIG, encode)
    save(tmp_path, config_fields(CONFIG) | {"quantization_config": settings}, stored, shards=3)
    weights = mla.load_layer(tmp_path, 0)
    assert weights.config == CONFIG
    assert weights.up.projections[0].weight.dtype == weights.output.weight.dtype == dtype
    assert worst_error(weights, floats) < LIMITS[kind]


@pytest.mark.parametrize(
    ("quant", "dtype", "limit"),
    [("float", F32, 1e-5), ("int8", INT8, 0.03), ("fp8", FP8, 0.08), ("fp8_block", FP8, 1e-5)],
)
def test_conversion(tmp_path, quant, dtype, limit):
    stored, floats = layer_tensors(CONFIG, writing.fp8_blocks)
    save(tmp_path, config_fields(CONFIG) | {"quantization_config": FP8_SETTINGS}, stored)
    weights = mla.load_layer(str(tmp_path), 0, quant=quant, dtype=F32)
    assert weights.down.kv_down.weight.dtype == dtype
    assert worst_error(weights, floats) < limit


def test_deepseek_s_own_scheme_keeps_the_stored_codes(tmp_path):
    stored, _ = layer_tensors(CONFIG, writing.fp8_blocks)
    save(tmp_path, config_fields(CONFIG) | {"quantization_config": FP8_SETTINGS}, stored)
    weights = mla.load_layer(tmp_path, 0, quant="fp8_block_w8a8")
    projections = *weights.down.projections, *weights.up.projections, weights.output
    assert all(projection.has_block_inputs for projection in projections)
    assert_same_bytes(weights, mla.load_layer(tmp_path, 0))


@pytest.mark.parametrize("quant", ["int8", "fp8_block", "fp8_block_w8a8"])
def test_slabs_quantise_as_a_whole_matrix_does(tmp_path, quant):
    stored, floats = layer_tensors(CONFIG, writing.plain)
    weights = mla.load_layer(save(tmp_path, config_fields(CONFIG), stored), 0, quant=quant)
    assert_same_bytes(weights, mla.make_weights(CONFIG, quant=quant, **floats))


@pytest.mark.parametrize(
    ("kind", "encode"),
    [
        ("W8A8", writing.msmodelslim_static),
        ("W8A8", functools.partial(writing.msmodelslim_static, int64_scales=True)),
        ("W8A8_DYNAMIC", writing.channel_int8),
    ],
)
def test_msmodelslim(tmp_path, kind, encode):
    stored, floats = layer_tensors(CONFIG, encode)
    stored[ATTENTION + "q_a_layernorm.bias"] = floats["q_a_layernorm_bias"] = (
        normal(144, dtype=F32) / 4
    )
    if kind == "W8A8":  # a bias hides in quant_bias
        codes = np.random.default_rng(0).integers(-9000, 9000, 160, np.int32)
        stored[ATTENTION + "kv_a_proj_with_mqa.quant_bias"] += codes
        scale = stored[ATTENTION + "kv_a_proj_with_mqa.deq_scale"]
        bias = codes * (scale if scale.dtype == F32 else scale.astype(np.int32).view(F32))
        floats["kv_a_proj_with_mqa"] = mla.quantize(floats["kv_a_proj_with_mqa"], None, bias=bias)
    save(tmp_path, config_fields(CONFIG), stored)
    (tmp_path / "model.safetensors").rename(tmp_path / "quant_model_weight_w8a8.safetensors")
    description = {name: "FLOAT" if "norm" in name else kind for name in stored}
    (tmp_path / "quant_model_description.json").write_text(json.dumps(description))
    weights = mla.load_layer(tmp_path, 0)
    assert (weights.up.projections[0].quantizer.affine is not None) == (kind == "W8A8")
    assert worst_error(weights, floats) < LIMITS["static" if kind == "W8A8" else "int8"]


@pytest.mark.parametrize("index", [".safetensors.index.json", ".index.json"])
def test_msmodelslims_export_for_mindie(tmp_path, index):
    stored, floats = layer_tensors(CONFIG, writing.msmodelslim_static)
    norm, stem = ATTENTION + "q_a_layernorm.", "quant_model_weight_w8a8"
    floats["q_a_layernorm_bias"] = normal(144, dtype=F32) / 4
    stored[norm + "module.weight"] = stored[norm + "weight"]
    stored[norm + "module.bias"] = stored[norm + "bias"] = floats["q_a_layernorm_bias"]
    fields = {
        "model_type": "deepseekv3",
        "quantization_config": {"kv_quant_type": None, "group": 0},
    }
    save(tmp_path, config_fields(CONFIG) | fields, stored, shards=2)
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / (stem + index))
    (tmp_path / "quant_model_description_w8a8.json").write_text(
        json.dumps(dict.fromkeys(stored, "W8A8"))
    )
    weights = mla.load_layer(tmp_path, 0)
    assert weights.config == CONFIG
    assert worst_error(weights, floats) < LIMITS["static"]


@pytest.mark.parametrize("name", ["quant_model_description", "quant_model_description_w8a16"])
def test_msmodelslims_description_tells_weights_alone_from_w8a8(tmp_path, name):
    def encode(rng, shape):
        parts, weight = writing.channel_int8(rng, shape)
        return parts | {"weight_offset": np.zeros((shape[0], 1), F32)}, weight

    stored, floats = layer_tensors(CONFIG, encode)
    save(tmp_path, config_fields(CONFIG), stored)
    (tmp_path / f"{name}.json").write_text(json.dumps(dict.fromkeys(stored, "W8A16")))
    assert worst_error(mla.load_layer(tmp_path, 0, dtype=F32), floats) < LIMITS[None]


def test_v4_under_deepseeks_own_names(tmp_path):
    encode = functools.partial(writing.fp8_blocks, part="scale", dtype=writing.E8M0)
    stored, floats = layer_tensors(SMALL_V4, encode, prefix="layers.1.attn.")
    stored = writing.renamed_as_deepseek(stored)
    stored["layers.1.attn_norm.weight"] = floats["input_layernorm"] = normal(256, dtype=F32)
    fields = {"quantization_config": FP8_SETTINGS, "compress_ratios": [4, 0]}
    weights = mla.load_layer(
        save(tmp_path, config_fields(SMALL_V4) | fields, stored), 1, input_norm=True
    )
    assert weights.config == SMALL_V4
    assert worst_error(weights, floats) < 1e-5


def test_the_input_norm_is_folded_in_only_on_request(tmp_path):
    stored, floats = layer_tensors(
        CONFIG, writing.plain, "language_model.model.layers.0.self_attn."
    )
    gamma = stored["language_model.model.layers.0.input_layernorm.weight"] = normal(272)
    save(tmp_path, config_fields(CONFIG), stored)
    assert worst_error(mla.load_layer(tmp_path, 0), floats) < 1e-5
    normed = mla.load_layer(tmp_path, 0, input_norm=True, rope_order="pairs")
    assert normed.config.rope_order == "pairs"
    assert worst_error(normed, floats | {"input_layernorm": gamma}) < 1e-5


@SLOW
def test_a_full_v3_layer_in_the_official_layout(tmp_path, monkeypatch):
    monkeypatch.undo()
    floats = writing.save_official_v3(tmp_path)
    weights = mla.load_layer(tmp_path, 0)
    assert weights.up.absorb.dtype == BF16
    stored = sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) < 1.15 * stored
    assert worst_error(weights, floats) < LIMITS["fp8_block"]


def test_the_demo_takes_a_checkpoint(tmp_path, capsys):
    stored, _ = layer_tensors(CONFIG, writing.fp8_blocks)
    save(tmp_path, config_fields(CONFIG) | {"quantization_config": FP8_SETTINGS}, stored)
    assert main(["demo", "--checkpoint", str(tmp_path)]) == 0
    assert "q_nope_up float8_e4m3fn[" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--checkpoint", str(tmp_path), "--layer", "7"])
    assert "layer is 7" in capsys.readouterr().err
