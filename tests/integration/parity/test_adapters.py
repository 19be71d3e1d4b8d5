"""Adapters that peft wrote, against peft's own forward pass."""

import numpy as np
import peft
import pytest
import torch
import transformers

import mla_jax as mla
from tests.integration.parity import models
from tests.support import F32, token_errors

TOKENS = 40
ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
SPARSE = dict(index_topk=16, index_n_heads=32)
ADAPTERS = {
    "lora": ("deepseek_v3", {}, dict(target_modules=ATTENTION)),
    "rslora, by a pattern": (
        "deepseek_v2",
        {},
        dict(target_modules=r".*attn\.\w+proj", use_rslora=True),
    ),
    "ranks of their own": (
        "minicpm3",
        {},
        dict(
            target_modules="all-linear",
            rank_pattern={"kv_b_proj": 2},
            alpha_pattern={r"^model.layers.1.self_attn.o_proj": 3, "o_proj": 30, ".*kv.*": 40},
        ),
    ),
    "dora": ("youtu", {}, dict(target_modules=ATTENTION, use_dora=True, layers_to_transform=[1])),
    "biases": (
        "glm4_moe_lite",
        {},
        dict(target_modules=["q_a_proj", "o_proj"], bias="all", lora_bias=True),
    ),
    "whole modules": (
        "deepseek_v3",
        {},
        dict(target_modules=["o_proj"], modules_to_save=["kv_a_layernorm", "q_b_proj"]),
    ),
    "an indexer": (
        "deepseek_v32",
        SPARSE,
        dict(target_modules=["wq_b", "wk", "weights_proj"], alpha_pattern={".*_proj": 40}),
    ),
    "v4": (
        "deepseek_v4",
        dict(layer_types=["sliding_attention", "compressed_sparse_attention"]),
        dict(
            target_modules=["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"],
            alpha_pattern={".*kv.*": 40},
        ),
    ),
}


def trained(model, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **settings))
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, adapted.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    return adapted.requires_grad_(False).eval()


def our_error(weights, seen):
    window = dict(window_pages=1) if weights.config.model_type == "deepseek_v4" else {}
    cache = mla.init_cache(weights.config, 1, dtype=F32, **window)
    options = dict(window_table=[[0]]) if window else {}
    got = mla.attention_layer(seen["x"], weights, cache, [[0]], [TOKENS], [0, TOKENS], **options)
    return token_errors(got.out, seen["out"]).max()


@pytest.mark.parametrize("name", ADAPTERS)
def test_they_match_peft(tmp_path, name):
    model_type, fields, settings = ADAPTERS[name]
    model = models.build(model_type, **fields)
    model.save_pretrained(tmp_path / "base")
    trained(model, **settings).save_pretrained(tmp_path / "adapter")
    seen = models.attention_call(model, 1, list(range(TOKENS)), {})
    assert (
        our_error(mla.load_layer(tmp_path / "base", 1, adapter=tmp_path / "adapter"), seen) < 1e-4
    )
    assert our_error(mla.load_layer(tmp_path / "base", 1), seen) > 1e-2


def test_one_beside_the_weights_is_applied_as_by_transformers(tmp_path):
    model = models.build("deepseek_v3")
    model.save_pretrained(tmp_path)
    trained(model, target_modules=ATTENTION).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    seen = models.attention_call(theirs, 1, list(range(TOKENS)), {})
    assert our_error(mla.load_layer(tmp_path, 1), seen) < 1e-4


def test_one_that_transformers_trained_and_saved(tmp_path):
    """transformers saves V4's own weights under other names than its modules have."""
    model_type, fields, settings = ADAPTERS["v4"]
    model = models.build(model_type, **fields)
    model.save_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(r=4, init_lora_weights=False, **settings))
    model.requires_grad_(False).save_pretrained(tmp_path / "adapter")
    seen = models.attention_call(model, 1, list(range(TOKENS)), {})
    assert (
        our_error(mla.load_layer(tmp_path / "base", 1, adapter=tmp_path / "adapter"), seen) < 1e-4
    )


def test_a_reader_gives_what_peft_merges(tmp_path):
    model = models.build("minicpm3")
    model.save_pretrained(tmp_path)
    adapted = trained(model, target_modules="all-linear", modules_to_save=["input_layernorm"])
    adapted.save_pretrained(tmp_path)
    reader, merged = mla.CheckpointReader(tmp_path), adapted.merge_and_unload().state_dict()
    for name in reader.names("model.layers.1."):
        np.testing.assert_allclose(
            reader.read_tensor(name, merged[name].shape), merged[name], atol=1e-6
        )
    norm = reader.read_attention(1)[1]["input_layernorm"]
    np.testing.assert_array_equal(norm, merged["model.layers.1.input_layernorm.weight"])
