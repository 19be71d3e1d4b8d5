import json

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.support import F32, SMALL_V3
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.writing import (
    ATTENTION,
    FP8_SETTINGS,
    config_fields,
    layer_tensors,
    save,
)

FIELDS = config_fields(SMALL_V3) | {"quantization_config": FP8_SETTINGS}
TENSORS = layer_tensors(SMALL_V3, writing.fp8_blocks)[0]
SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "checkpoint", FIELDS, TENSORS, shards=2)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SHARD, lambda path: path.unlink(), f"{SHARD}, which holds model.* is missing"),
        (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1]), f"{SHARD} is truncated"),
        (SHARD, lambda path: path.write_bytes(b""), f"{SHARD} is truncated"),
        (SHARD, lambda path: path.write_text(POINTER), f"{SHARD} is a Git LFS pointer"),
        (SHARD, lambda path: writing.save_tensors(path, {}), f"{SHARD} has no tensor model"),
        (INDEX, lambda path: path.unlink(), f"but no {INDEX}"),
        (INDEX, lambda path: path.write_text("{}"), f"{INDEX} has no weight_map"),
        (INDEX, lambda path: path.write_text(POINTER), f"{INDEX} is a Git LFS pointer"),
        ("config.json", lambda path: path.unlink(), "has no config.json"),
        ("config.json", lambda path: path.write_text("{,"), "config.json is not valid JSON"),
        ("config.json", lambda path: path.write_text("[]"), "config.json holds a list"),
    ],
)
def test_a_damaged_file(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mla.load_layer(folder, 0)


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({}, {"q_b_proj.weight": None}, "no tensor .*q_b_proj.weight"),
        ({}, {"q_b_proj.weight_scale_inv": None}, "no tensor .*q_b_proj.weight_scale_inv"),
        ({}, {"q_b_proj.weight_scale_inv": np.ones((1, 2), F32)}, r"inv in .* shape \(1, 2\)"),
        ({}, {"q_b_proj.weight_scale_inv": np.full((2, 1), np.nan, F32)}, "inv in .* holds NaN"),
        ({}, {"q_b_proj.input_scale": np.arange(128, dtype=F32)}, "128 different values"),
        ({}, {"q_b_proj.input_offset": np.full(1, np.inf, F32)}, "offset in .* holds NaN or Inf"),
        ({}, {"q_b_proj.pre_quant_scale": np.ones(128, F32)}, r"has .*\['pre_quant_scale'\]"),
        ({}, {"q_b_proj.weight": np.ones((240, 128), F32)}, r"\['weight_scale_inv'\]"),
        ({}, {"q_b_proj.weight": np.ones((240, 128), jnp.float8_e5m2)}, "dtype F8_E5M2"),
        ({}, {"q_a_layernorm.module.weight": np.ones(128, F32)}, "module.weight differs from"),
        ({}, {"gate_proj.weight": np.ones((96, 256), F32)}, r"attn has .*\['gate_proj.weight'\]"),
        ({}, {"sinks": np.ones(3, F32)}, r"self_attn has the tensors \['sinks'\]"),
        ({}, {"q_proj.weight": np.ones((240, 256), F32)}, r"attn has .*\['q_proj.weight'\]"),
        ({}, {"indexer.wk.weight": np.ones(1, F32)}, "indexer selects keys, .* pass index_topk="),
        ({}, {"k_scale": np.ones(80, F32)}, r"k_scale in .* has shape \(80,\)"),
        ({"num_attention_heads": 4}, {}, r"q_b_proj.weight in .* \(240, 128\).* \(320, 128\)"),
        ({"q_lora_rank": None}, {}, "no tensor .*q_proj.weight"),
        ({"attention_bias": True}, {}, "no tensor .*q_a_proj.bias"),
    ],
)
def test_tensors_that_contradict_the_config(tmp_path, fields, tensors, message):
    stored = TENSORS | {ATTENTION + name: tensor for name, tensor in tensors.items()}
    save(tmp_path, FIELDS | fields, {n: t for n, t in stored.items() if t is not None})
    with pytest.raises(ValueError, match=message):
        mla.load_layer(tmp_path, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 2}, "layer is 2, expected 0 to 1"),
        ({"layer": -1}, "layer is -1"),
        ({"layer": 1}, "no tensor under model.layers.1."),
        ({"quant": "int4"}, "quant is 'int4'"),
        ({"dtype": "int8"}, "dtype is int8"),
        ({"kv_dtype": "bfloat16"}, "kv_dtype is bfloat16"),
        ({"revision": "main"}, "is a local path"),
        ({"input_norm": True}, "no tensor model.layers.0.input_layernorm.weight"),
        ({"qaunt": "int8"}, r"got \['qaunt'\]"),
        ({"path_or_hub_id": 3}, "path_or_hub_id must be a path"),
        ({"path_or_hub_id": "./not/here"}, "does not exist"),
        ({"path_or_hub_id": __file__}, "is a file, expected the folder"),
    ],
)
def test_bad_arguments(folder, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        mla.load_layer(**{"path_or_hub_id": folder, "layer": 0} | options)


def test_a_layer_without_mla(tmp_path):
    save(tmp_path, FIELDS, {ATTENTION + "k_proj.weight": np.ones(1, F32)})
    with pytest.raises(ValueError, match="layer 0 of .* has no MLA"):
        mla.load_layer(tmp_path, 0)


def test_pickled_weights_are_not_opened(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FIELDS))
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match="only pickled weights, such as pytorch_model.bin"):
        mla.load_layer(tmp_path, 0)


def test_gguf_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FIELDS))
    (tmp_path / "model-Q4_K_M.gguf").touch()
    with pytest.raises(FileNotFoundError, match="is in GGUF, expected model.safetensors"):
        mla.load_layer(tmp_path, 0)


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_an_index_cannot_lead_outside(folder, route):
    outside = (folder / SHARD).rename(folder.parent / SHARD)
    if route == "link":
        (folder / SHARD).symlink_to(outside)
    else:
        name = f"../{SHARD}" if route == "relative" else str(outside)
        (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARD, name))
    with pytest.raises(ValueError, match="expected a file inside the checkpoint"):
        mla.load_layer(folder, 0)
