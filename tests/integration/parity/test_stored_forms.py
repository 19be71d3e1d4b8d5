"""Files that compressed-tensors and PyTorch write, against their own reading of them."""

import re

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.modeling.kvcache import register_key_hook, register_value_hook
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

import mla_jax as mla
from mla_jax.quant.projections import float_weight
from tests.integration.parity import models
from tests.support import ROOT, token_errors


def compress(model, folder, scheme):
    """Saves the model with its attention in a preset scheme of compressed-tensors."""
    groups, ignore = {scheme: ["Linear"]}, ["lm_head", "re:.*mlp.*"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for name, parameter in model.named_parameters():
        if name.endswith("global_scale"):
            parameter.data.fill_(300)
        elif name.endswith("weight_scale"):
            size = 20 if "NVFP4" in scheme else 0.002 if "8" in scheme else 0.1
            values = size * torch.empty(parameter.shape).uniform_(1, 2)
            parameter.data.copy_(values.to(torch.float8_e4m3fn).float())
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return compressor


def test_nvfp4(tmp_path):
    """Both sides round to bfloat16, by up to 2e-3."""
    model = models.build("deepseek_v3")
    compress(model, tmp_path, "NVFP4").decompress_model(model)
    weights = mla.load_layer(tmp_path, 1)
    want = model.model.layers[1].self_attn.o_proj.weight
    assert want.dtype == torch.bfloat16 and len(want.unique()) > 50
    assert token_errors(weights.output.weight, want.float().numpy()).max() < 4e-3


def test_mxfp8(tmp_path):
    sizes = dict(hidden_size=128, q_lora_rank=128, kv_lora_rank=128, v_head_dim=32)
    model = models.build("deepseek_v3", **sizes)
    compress(model, tmp_path, "MXFP8").decompress_model(model)
    output = mla.load_layer(tmp_path, 1).output
    want = model.model.layers[1].self_attn.o_proj.weight
    assert output.has_microscales and len(want.unique()) > 50
    np.testing.assert_array_equal(float_weight(output), want.float().numpy())


def test_a_calibrated_scale_just_holds_the_latent_and_the_rope_key(tmp_path):
    model = models.build("deepseek_v3")
    cache = dict(num_bits=8, type="float", strategy="tensor")
    apply_quantization_config(model, QuantizationConfig(config_groups={}, kv_cache_scheme=cache))
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.quantization_enabled = False
        attention.kv_a_layernorm.weight /= 10
        register_key_hook(attention, lambda at, k: observe(at.k_scale, k))
        register_value_hook(attention, lambda at, v: observe(at.v_scale, v))
    x = models.attention_call(model, 1, range(24), {})["x"]
    model.save_pretrained(tmp_path)

    weights = mla.load_layer(tmp_path, 1)
    rows = mla.mla_preprocess(x, weights, *mla.rope_tables(weights.config, range(24)))
    assert np.abs(rows.latent).max() < np.abs(rows.k_rope).max() / 2
    assert weights.kv_scale * 448 == pytest.approx(np.abs(rows.k_rope).max(), rel=1e-5)


def observe(scale, states):
    scale.data.fill_(states.abs().max() / 448)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("W4A16", "the packed integers of compressed-tensors"),
        ("MXFP4", "MXFP4"),
    ],
)
def test_other_schemes_are_named(tmp_path, scheme, name):
    sizes = dict(hidden_size=128, q_lora_rank=128, kv_lora_rank=128, v_head_dim=32)
    compress(models.build("deepseek_v3", **sizes), tmp_path, scheme)
    with pytest.raises(ValueError, match=f"q_a_proj is stored as {name}"):
        mla.load_layer(tmp_path, 1)


def test_the_manuals_way_to_convert_a_pickle(tmp_path, monkeypatch):
    model = models.build("minicpm3")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    manual = (ROOT / "docs/checkpoints.md").read_text()
    (code,) = re.findall(r"python - <<'END'\n(.*?)\nEND", manual, re.S)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    seen = models.attention_call(model, 1, range(8), {})
    weights = mla.load_layer(tmp_path, 1)
    cache = mla.init_cache(weights.config, 1, dtype=np.float32)
    got = mla.attention_layer(seen["x"], weights, cache, [[0]], [8], [0, 8]).out
    assert token_errors(got, seen["out"]).max() < 1e-4
