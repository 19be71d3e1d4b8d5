"""Checkpoints written by transformers and compressed-tensors, against their own modules."""

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

import mla_jax as mla
from tests.integration.parity import models
from tests.support import FP8, INT8, token_errors

POSITIONS = list(range(200, 224))  # past every model's original context


@pytest.mark.parametrize("model_type", models.ABSORBED)
def test_scores(tmp_path, monkeypatch, model_type):
    model = models.build(model_type)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    seen = models.queries_and_keys(model, 1, POSITIONS, monkeypatch)
    want = seen["q"] @ seen["k"].swapaxes(1, 2) * seen["scale"]
    got = models.our_scores(mla.load_layer(tmp_path, 1), seen["x"], POSITIONS)
    assert token_errors(got, want).max() < 1e-4


@pytest.mark.parametrize("layer", [0, 1], ids=["window", "compressed"])
def test_v4(tmp_path, monkeypatch, layer):
    model = models.build("deepseek_v4")
    model.save_pretrained(tmp_path)
    seen = models.queries_and_keys(model, layer, POSITIONS, monkeypatch)
    weights = mla.load_layer(tmp_path, layer)
    got = mla.mla_prolog(seen["x"], weights, *mla.rope_tables(weights.config, POSITIONS))
    assert (weights.config.rope_scaling is None) == (layer == 0)
    assert weights.config.softmax_scale == pytest.approx(seen["scale"])
    assert token_errors(got.q, seen["q"].swapaxes(0, 1)).max() < 1e-4
    assert token_errors(got.kv, seen["k"][0, : len(POSITIONS)]).max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "strategy", "activations", "limit"),
    [
        ("int", "channel", dict(strategy="token", dynamic=True), 0.02),
        ("int", "tensor", dict(strategy="tensor"), 0.03),
        ("int", "channel", dict(strategy="tensor", symmetric=False), 0.03),
        ("float", "channel", dict(strategy="token", dynamic=True), 0.07),
        ("float", "tensor", dict(strategy="tensor"), 0.07),
        ("float", "channel", None, 1e-4),
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, monkeypatch, kind, strategy, activations, limit):
    """The limits are a little over the noise of three activation quantisers."""
    model, floats = models.build("deepseek_v3"), models.build("deepseek_v3")
    group = dict(
        targets=["Linear"],
        weights=dict(num_bits=8, type=kind, strategy=strategy),
        input_activations=activations and dict(num_bits=8, type=kind, **activations),
    )
    ignore = ["lm_head", "re:.*mlp.*", "re:.*kv_b_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups={"a": group}, ignore=ignore))
    top = 127 if kind == "int" else 448
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            peaks = module.weight.abs().amax(1, keepdim=True)
            module.weight_scale.data.copy_((peaks if strategy == "channel" else peaks.max()) / top)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(5.5 / top)
        if hasattr(module, "input_zero_point"):
            module.input_zero_point.data.fill_(0 if activations.get("symmetric", True) else 11)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            dequantised = module.weight.to(torch.float32) * module.weight_scale
            floats.get_submodule(name).weight.copy_(dequantised)

    seen = models.queries_and_keys(floats, 1, POSITIONS, monkeypatch)
    want = seen["q"] @ seen["k"].swapaxes(1, 2) * seen["scale"]
    weights = mla.load_layer(tmp_path, 1)
    assert weights.up.projections[0].weight.dtype == (INT8 if kind == "int" else FP8)
    if (quantizer := weights.up.projections[0].quantizer) is None:
        assert activations is None
    else:
        assert (quantizer.affine is None) == ("dynamic" in activations)
    assert np.max(token_errors(models.our_scores(weights, seen["x"], POSITIONS), want)) < limit
    exact = models.our_scores(
        mla.load_layer(tmp_path, 1, quant="float", dtype="float32"), seen["x"], POSITIONS
    )
    assert token_errors(exact, want).max() < 1e-4
