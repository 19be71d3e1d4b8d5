"""What `save_layers` writes, beside what transformers wrote and as it reads it."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import mla_jax as mla
from tests.integration.parity import models
from tests.support import token_errors

KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
FIELDS = {
    # transformers' default `mrope_section` is for this width.
    "hy_v4_vl_text": dict(qk_rope_head_dim=64, index_head_dim=64, rope_parameters=None),
    "deepseek_v4": dict(num_hidden_layers=3, layer_types=KINDS),
    "glm_moe_dsa": dict(indexer_types=["full", "shared"]),
}


def tensors_in(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


@pytest.mark.parametrize("model_type", [*models.ABSORBED, *models.OTHERS, "deepseek_v4"])
def test_its_tensors_and_config_are_transformers_own(tmp_path, model_type):
    model = models.build(model_type, **FIELDS.get(model_type, {})).to(torch.bfloat16)
    theirs, ours, again = tmp_path / "theirs", tmp_path / "ours", tmp_path / "again"
    model.save_pretrained(theirs)
    numbers, has_norm = mla.CheckpointReader(theirs).mla_layers, model_type != "axk2"
    layers = [mla.load_layer(theirs, n, input_norm=has_norm, rope_order="pairs") for n in numbers]
    mla.save_layers(ours, layers, numbers)

    modules = "self_attn|attn|attention" + ("|attn_norm|input_layernorm" if has_norm else "")
    pattern = rf"layers\.({'|'.join(map(str, numbers))})\.({modules})\..*"
    found = {re.search(pattern, name): tensor for name, tensor in tensors_in(theirs).items()}
    want = {f"model.{name[0]}": tensor for name, tensor in found.items() if name}
    torch.testing.assert_close(tensors_in(ours), want, rtol=0, atol=0)
    config = transformers.AutoConfig.from_pretrained(ours)
    del config.mla_jax
    config.save_pretrained(again)
    assert [mla.load_config(again, n) for n in numbers] == [
        mla.load_config(theirs, n) for n in numbers
    ]


def test_transformers_loads_the_folder(tmp_path):
    """It has only attention, so the rest of the model is left at random."""
    models.build("youtu").save_pretrained(tmp_path / "theirs")
    weights = mla.load_layers(tmp_path / "theirs")
    mla.save_layers(tmp_path / "ours", weights)
    sizes = dict(vocab_size=128, intermediate_size=64, bos_token_id=None, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", **sizes)
    seen = models.attention_call(model.requires_grad_(False), 1, list(range(20)), {})
    assert (
        token_errors(mla.plain_attention(seen["x"], weights, layer=1).out, seen["out"]).max() < 1e-4
    )

    # The whole model that it saves has our key, and is not ours.
    model.save_pretrained(tmp_path / "whole")
    assert "mla_jax" in (tmp_path / "whole/config.json").read_text()
    assert mla.load_layers(tmp_path / "whole").down.input_norm is None
    with pytest.raises(FileExistsError, match="save_layers did not write"):
        mla.save_layers(tmp_path / "whole", weights)
