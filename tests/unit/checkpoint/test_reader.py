"""`CheckpointReader`, for what lies outside attention."""

import json

import numpy as np
import pytest

import mla_jax as mla
from tests.support import SMALL_V3, assert_same_bytes
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.writing import ATTENTION, BF16, F32, config_fields, layer_tensors, save

UP, SHAPE = "model.layers.0.mlp.up_proj", (160, 144)
NORM = "model.layers.0.input_layernorm.weight"
GAMMA = np.linspace(0.5, 1.5, SMALL_V3.hidden_size).astype(BF16)


def reader_of(folder, tensors, **overrides):
    stored = layer_tensors(SMALL_V3, writing.fp8_blocks)[0] | {NORM: GAMMA} | tensors
    fields = {"text_config": config_fields(SMALL_V3) | {"eos_token_id": [2], "pad_token_id": None}}
    return mla.CheckpointReader(save(folder, fields, stored, shards=2), **overrides)


def up_proj(encode):
    parts, values = encode(np.random.default_rng(0), SHAPE)
    return {f"{UP}.{part}": array for part, array in parts.items()}, values


@pytest.mark.parametrize(
    "encode",
    [writing.plain, writing.fp8_blocks, writing.channel_int8, writing.tensor_fp8, writing.nvfp4],
)
def test_a_projection_is_dequantised(tmp_path, small_slabs, encode):
    tensors, want = up_proj(encode)
    reader = reader_of(tmp_path, tensors)
    weight, bias = reader.read_projection(UP, SHAPE, F32)
    np.testing.assert_allclose(weight, want, rtol=1e-6)
    assert isinstance(weight, np.ndarray) and weight.dtype == F32 and bias is None
    assert_same_bytes(reader.read_projection(UP, SHAPE)[0], weight.astype(BF16))


def test_a_bias_and_a_lone_tensor_come_in_float32(tmp_path):
    bias = np.arange(SHAPE[0]).astype(BF16)
    reader = reader_of(tmp_path, up_proj(writing.plain)[0] | {f"{UP}.bias": bias, "gain": GAMMA})
    assert_same_bytes(reader.read_projection(UP, SHAPE)[1], bias.astype(F32))
    for name in (NORM, "gain"):
        assert_same_bytes(reader.read_tensor(name, GAMMA.shape), GAMMA.astype(F32))


def test_names_and_settings(tmp_path):
    reader = reader_of(tmp_path, up_proj(writing.channel_int8)[0], rope_order="pairs")
    assert reader.num_layers == 2 and reader.layer_prefix(0) == "model.layers.0."
    assert reader.names(f"{UP}.") == [f"{UP}.weight", f"{UP}.weight_scale"]
    assert NORM in reader.names() and reader.names("lm_head.") == []
    assert reader.config(1) == mla.load_config(tmp_path, 1, rope_order="pairs")
    reader.fields["eos_token_id"].clear()
    assert reader.fields["eos_token_id"] == [2] and "pad_token_id" not in reader.fields


def test_attention_makes_the_weights_that_load_layer_does(tmp_path):
    reader = reader_of(tmp_path, {f"{ATTENTION}k_scale": np.array([0.25], F32)})
    assert (reader.kv_scale(0), reader.kv_scale(0, "int8")) == (0.25, None)
    projections, others = reader.read_attention(0)
    matrices = {name: weight for name, (weight, _) in projections.items()}
    got = mla.make_weights(reader.config(0), kv_scale=0.25, **matrices, **others)
    assert_same_bytes(got, mla.load_layer(tmp_path, 0, quant="float", input_norm=True))


def test_other_files_are_found_only_inside_the_checkpoint(tmp_path):
    reader = reader_of(tmp_path / "model", {})
    for folder in (tmp_path, tmp_path / "model"):
        (folder / "settings.json").write_text(json.dumps({"a": 1}))
    assert reader.find_file("settings.json") == tmp_path / "model/settings.json"
    assert reader.read_json("settings.json") == {"a": 1}
    assert reader.find_file("absent.json") is None and reader.read_json("absent.json") == {}
    for name in ("../settings.json", str(tmp_path / "settings.json")):
        with pytest.raises(ValueError, match="expected a file inside the checkpoint"):
            reader.read_json(name)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("read_projection", ("lm_head", SHAPE), ValueError, "has no tensor lm_head.weight"),
        ("read_projection", (UP, SHAPE[::-1]), ValueError, r"has shape \(160, 144\)"),
        ("read_projection", (UP, (160,)), ValueError, r"expected \(out, in\)"),
        ("read_projection", (UP, SHAPE, "int8"), TypeError, "dtype is int8"),
        ("read_tensor", (f"{UP}.weight", SHAPE), ValueError, "has dtype int8"),
        ("read_tensor", (NORM, (3,)), ValueError, "has shape"),
        ("read_tensor", ("nan", (1,)), ValueError, "holds NaN or Inf"),
        ("kv_scale", (0, BF16), TypeError, "dtype is bfloat16"),
        ("layer_prefix", (1,), ValueError, "has no tensor under model.layers.1."),
        ("config", (-1,), ValueError, "layer is -1"),
    ],
)
def test_what_would_be_wrong_is_refused(tmp_path, method, arguments, error, message):
    reader = reader_of(
        tmp_path, up_proj(writing.channel_int8)[0] | {"nan": np.full(1, np.nan, F32)}
    )
    with pytest.raises(error, match=message):
        getattr(reader, method)(*arguments)
