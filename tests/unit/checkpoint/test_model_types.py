"""What the loader alone does for a model type or an export. tests/integration has the maths."""

import json

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.__main__ import main
from tests.support import F32, SLOW, SMALL_V3, changed
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.writing import ATTENTION, config_fields, layer_tensors, plain, save
from tests.weights import OTHERS, assert_same_weights, stack, weights_of

FIELDS = config_fields(SMALL_V3)
SIZES = {
    key: value
    for key, value in FIELDS.items()
    if key.endswith(("_size", "_rank", "_dim", "_heads"))
}
DOWN = "q_a_proj", "kv_a_proj_with_mqa"


def renamed(tensors, **names):
    return {".".join(names.get(p, p) for p in name.split(".")): t for name, t in tensors.items()}


def assert_holds(weights, floats):
    arrays = weights.to_arrays(F32)
    assert arrays.keys() == floats.keys()
    jax.tree.map(np.testing.assert_array_equal, arrays, floats)


def test_deepseeks_own_names_for_v3(tmp_path):
    stored, _ = layer_tensors(SMALL_V3, writing.fp8_blocks)
    stored["model.layers.0.input_layernorm.weight"] = np.arange(256, dtype=F32)
    own = renamed(
        {name.removeprefix("model."): tensor for name, tensor in stored.items()},
        **dict(self_attn="attn", input_layernorm="attn_norm", weight_scale_inv="scale"),
        **dict(q_a_proj="wq_a", q_a_layernorm="q_norm", q_b_proj="wq_b", o_proj="wo"),
        **dict(kv_a_proj_with_mqa="wkv_a", kv_a_layernorm="kv_norm", kv_b_proj="wkv_b"),
    )
    folders = save(tmp_path / "own", FIELDS, own), save(tmp_path / "hub", FIELDS, stored)
    (folders[0] / "model.safetensors").rename(folders[0] / "model0-mp1.safetensors")
    assert_same_weights(*(mla.load_layer(folder, 0, input_norm=True) for folder in folders))


def fused(stored):
    stored = dict(stored)
    for part in {name.rpartition(".")[2] for name in stored if "q_a_proj" in name}:
        parts = [stored.pop(f"{ATTENTION}{name}.{part}") for name in DOWN]
        stored[f"{ATTENTION}fused_qkv_a_proj_with_mqa.{part}"] = np.concatenate(parts)
    return renamed(stored, kv_b_proj="attn_mha.kv_b_proj")


@pytest.mark.parametrize("encode", [plain, writing.fp8_blocks, writing.channel_int8])
def test_fused_down_projections_keep_their_codes(tmp_path, encode):
    stored, _ = layer_tensors(SMALL_V3, encode)
    for name, rows in zip(DOWN, (128, 160), strict=True):
        stored[f"{ATTENTION}{name}.bias"] = np.arange(rows, dtype=F32) / rows
    folders = (
        save(tmp_path / "fused", FIELDS, fused(stored)),
        save(tmp_path / "hub", FIELDS, stored),
    )
    assert_same_weights(*(mla.load_layer(folder, 0) for folder in folders))


def test_fused_rows_that_end_within_a_block_are_refused(tmp_path):
    config = changed(SMALL_V3, q_lora_rank=112)  # The two grids then look like the whole's.
    save(tmp_path, config_fields(config), fused(layer_tensors(config, writing.fp8_blocks)[0]))
    with pytest.raises(ValueError, match="has 112 rows of q, expected whole blocks of 128"):
        mla.load_layer(tmp_path, 0)


def test_an_engines_export_does_not_get_longcats_gains_twice(tmp_path):
    save(tmp_path, FIELDS, fused(layer_tensors(SMALL_V3, plain)[0]))
    with pytest.raises(ValueError, match="engines fold LongCat's gains into its norms"):
        mla.load_layer(tmp_path, 0, mla_scale_kv_lora=True)


def test_kv_b_proj_in_two_halves(tmp_path, monkeypatch):
    monkeypatch.setattr("mla_jax.checkpoint.convert._SLAB_ELEMENTS", 1)  # Slabs then cut a head.
    stored, floats = layer_tensors(SMALL_V3, plain)
    keys, values = np.split(stored.pop(f"{ATTENTION}kv_b_proj.weight").reshape(3, 80, 128), [48], 1)
    stored[f"{ATTENTION}embed_q.weight"] = keys.swapaxes(1, 2)
    with pytest.raises(ValueError, match="has no tensor .*unembed_out.weight"):
        mla.load_layer(save(tmp_path, FIELDS, stored), 0)
    stored[f"{ATTENTION}unembed_out.weight"] = values
    assert_holds(mla.load_layer(save(tmp_path, FIELDS, stored), 0), floats)
    stored[f"{ATTENTION}embed_q.scales"] = np.ones((3, 128, 1), F32)
    with pytest.raises(ValueError, match="embed_q is stored as MLX's packed codes"):
        mla.load_layer(save(tmp_path, FIELDS, stored), 0)


def test_vl2_leaves_its_sizes_to_the_defaults(tmp_path):
    language = dict(hidden_size=64, num_attention_heads=1, q_lora_rank=None)
    config = mla.preset("deepseek-v2-lite", rope_scaling=None, **language)
    stored, floats = layer_tensors(config, plain, f"language.{ATTENTION}")
    save(tmp_path, {"model_type": "deepseek_vl_v2", "language_config": language}, stored)
    assert_holds(weights := mla.load_layer(tmp_path, 0), floats)
    assert weights.config == config and mla.CheckpointReader(tmp_path).num_layers == 30


def test_the_tensors_show_that_a_q_rank_of_null_was_left_out(tmp_path):
    config = changed(SMALL_V3, q_lora_rank=None)
    fields = {key: value for key, value in FIELDS.items() if key != "q_lora_rank"}
    save(tmp_path, fields, layer_tensors(config, plain)[0])
    assert mla.load_layer(tmp_path, 0).config == config
    assert mla.load_config(tmp_path, 0) == mla.CheckpointReader(tmp_path).config(0) == config
    assert mla.load_config(tmp_path, 1).q_lora_rank == 1536  # That layer has no tensors here.
    (tmp_path / "model.safetensors").unlink()
    assert mla.load_config(tmp_path, 0).q_lora_rank == 1536


@pytest.mark.parametrize("prefix", ["midlayer.", "layers.0."])
def test_an_eagle3_draft_reads_twice_the_hidden_size(tmp_path, prefix):
    stored, floats = layer_tensors(OTHERS["EAGLE-3"], plain, f"{prefix}self_attn.")
    save(tmp_path, FIELDS | {"architectures": ["Eagle3DeepseekV2ForCausalLM"]}, stored)
    assert_holds(weights := mla.load_layer(tmp_path, 0), floats)
    assert weights.config == OTHERS["EAGLE-3"] and mla.load_config(tmp_path, 1) == SMALL_V3
    assert mla.CheckpointReader(tmp_path).read_attention(0)[0].keys() < floats.keys()
    with pytest.raises(ValueError, match="input_norm is True, expected False, since an EAGLE-3"):
        mla.load_layer(tmp_path, 0, input_norm=True)


def test_axk2s_gated_input_norm_is_not_taken_for_a_plain_one(tmp_path):
    stored, _ = layer_tensors(OTHERS["A.X-K2"], plain)
    save(tmp_path, SIZES | {"model_type": "axk2", "rope_theta": 1e4}, stored)
    assert mla.load_layer(tmp_path, 0).gate is not None
    with pytest.raises(ValueError, match="input_norm is True, .* axk2 gates its own"):
        mla.load_layer(tmp_path, 0, input_norm=True)


def test_instellas_gate_is_applied_or_named(tmp_path):
    config = changed(SMALL_V3, output_gate="channel")
    stored, floats = layer_tensors(config, plain)
    save(tmp_path, FIELDS | {"gated_attention": True}, renamed(stored, g_proj="gate_proj"))
    assert_holds(weights := mla.load_layer(tmp_path, 0), floats)
    assert weights.config == config
    (tmp_path / "config.json").write_text(json.dumps(FIELDS))
    with pytest.raises(ValueError, match=r"has the tensors \['gate_proj.weight'\]"):
        mla.load_layer(tmp_path, 0)


def test_transmla_has_no_norms_and_biases_of_its_own(tmp_path):
    stored, floats = layer_tensors(OTHERS["TransMLA"], plain)
    for name, rows in {"q_b_proj": 240, "kv_a_proj_with_mqa": 160}.items():
        stored[f"{ATTENTION}{name}.bias"] = floats[f"{name}_bias"] = np.arange(rows, dtype=F32)
    save(tmp_path, FIELDS | {"qk_latent_layernorm": False, "attention_bias": True}, stored)
    assert_holds(mla.load_layer(tmp_path, 0), floats)


def save_kimi(folder, **fields):
    """Layers 1 and 3 have K3's tensors, and the others a linear layer's."""
    stored = {}
    for layer in range(4):
        prefix = f"language_model.model.layers.{layer}.self_attn."
        own = layer_tensors(OTHERS["Kimi-K3"], plain, prefix, layer)[0]
        stored |= own if layer % 2 else {f"{prefix}q_proj.weight": np.ones((8, 256), F32)}
    text = SIZES | {"model_type": "kimi_linear", "num_hidden_layers": 4, "mla_use_nope": True}
    text["linear_attn_config"] = {"full_attn_layers": [2, 4], "kda_layers": [1, 3]}
    return save(folder, {"model_type": "kimi_k3", "text_config": text | fields}, stored)


def test_a_hybrid_gives_its_mla_layers(tmp_path):
    reader = mla.CheckpointReader(save_kimi(tmp_path, mla_use_output_gate=True))
    assert reader.mla_layers == [1, 3] and reader.layer_prefix(2).endswith("layers.2.")
    assert_same_weights(
        mla.load_layers(tmp_path), stack([mla.load_layer(tmp_path, n) for n in (1, 3)])
    )
    with pytest.raises(ValueError, match=r"layer is 2, which is linear attention .*: \[1, 3\]"):
        mla.load_layers(tmp_path, [1, 2])


def test_a_hybrid_is_saved_under_its_own_numbers(tmp_path):
    weights = mla.load_layers(save_kimi(tmp_path / "hub", mla_use_output_gate=True))
    mla.save_layers(tmp_path / "saved", weights, [3, 7])
    assert mla.CheckpointReader(tmp_path / "saved").mla_layers == [3, 7]
    assert_same_weights(mla.load_layers(tmp_path / "saved"), weights)
    for numbers in ([3, 3], [3], [3, 10**9]):
        with pytest.raises(ValueError, match="expected 2 different numbers below"):
            mla.save_layers(tmp_path / "saved", weights, numbers)


def test_kimi_k3_is_never_run_as_kimi_linear(tmp_path):
    with pytest.raises(ValueError, match=r"has the tensors \['g_proj.weight'\]"):
        mla.load_layer(save_kimi(tmp_path), 1)
    with pytest.raises(ValueError, match="mla_use_nope is false, expected true in kimi_linear"):
        mla.load_layer(save_kimi(tmp_path, mla_use_output_gate=True, mla_use_nope=False), 1)


@pytest.mark.parametrize("model_type", ["longcat_flash", "hy_v4", "axk2", "mistral4"])
def test_weights_come_back_whatever_their_types_record_says(tmp_path, model_type):
    """These have V3's maths under another type's name, and an odd number of layers."""
    plain_v3 = weights_of("v3", "bfloat16")
    weights = mla.make_weights(changed(SMALL_V3, model_type=model_type), **plain_v3.to_arrays())
    mla.save_layers(tmp_path, weights)
    assert_same_weights(mla.load_layer(tmp_path, 0), weights)


def test_an_adapter_goes_by_transformers_names(tmp_path):
    """Ling's checkpoint has `attention.dense`, where its module has `self_attn.o_proj`."""
    config = OTHERS["Ling"]
    stored, floats = layer_tensors(config, plain)
    fields = SIZES | {"model_type": "bailing_hybrid", "q_lora_rank": None, "layer_group_size": 1}
    save(tmp_path, fields, renamed(stored, self_attn="attention", o_proj="dense"))
    _, updates = writing.write_adapter(tmp_path, config, ["o_proj", "g_proj"])
    arrays = mla.load_layer(tmp_path, 0).to_arrays()
    for (_, name), update in updates.items():
        np.testing.assert_allclose(arrays[name], floats[name] + update, atol=1e-6)


def test_an_override_settles_whether_rope_is_read(tmp_path):
    kimi = {"model_type": "kimi_linear", "layer_types": ["full_attention"] * 2}
    config = mla.load_config(save(tmp_path, FIELDS | kimi, {}), 0, mla_use_nope=False)
    assert config == changed(SMALL_V3, model_type="kimi_linear")
    save(tmp_path, FIELDS | {"mla_use_nope": True}, {})
    assert mla.load_config(tmp_path, 0, mla_use_nope=True).rope_scaling is None


@pytest.mark.parametrize("model", ["Mistral 4", pytest.param("Kimi-K3", marks=SLOW)])
def test_the_demo_takes_their_checkpoints(tmp_path, model, capsys):
    if model == "Kimi-K3":
        save_kimi(tmp_path, mla_use_output_gate=True)
    else:
        mla.save_layers(tmp_path, weights_of(model, "bfloat16"))
    assert main(["demo", "--checkpoint", str(tmp_path)]) == 0
    assert "All steps match the reference" in capsys.readouterr().out
