"""examples/generate.py against transformers: the same greedy tokens, from the same logits."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.integration.parity import models
from tests.support import SLOW, token_errors

import generate
import smollm2_to_mla
from model.calibration import static_int8
from model.decoder import Decoder, whole_prompt
from model.tokenizer import Tokenizer

PROMPTS = [[3, 99, 41, 7, 120, 64, 18], [5], list(range(30, 67))]
GROUPED = dict(n_routed_experts=8, n_group=4, topk_group=2, num_experts_per_tok=3)
OVERRIDES = {
    "deepseek_v2": GROUPED | dict(topk_method="group_limited_greedy", routed_scaling_factor=2.0),
    "deepseek_v3": GROUPED | dict(num_hidden_layers=3),
    # The longest prompt is several times what these select.
    "deepseek_v32": dict(index_topk=8, index_n_heads=32),
    "glm_moe_dsa": dict(
        index_topk=8,
        index_n_heads=32,
        num_hidden_layers=5,
        indexer_types=["full", "full", "shared", "shared", "full"],
    ),
}


def assert_same_as_transformers(ours, theirs, prompts, new_tokens, chunk):
    generator = generate.Generator(ours, len(prompts), 256, chunk)
    completions = generator.generate(prompts, new_tokens, keep_logits=True)
    for prompt, completion in zip(prompts, completions, strict=True):
        want = theirs.generate(
            torch.tensor([prompt]),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=True,
        )
        assert completion.tokens == want.sequences[0, len(prompt) :].tolist()
        got, logits = np.stack(completion.logits), torch.cat(want.logits).numpy()
        assert token_errors(got, logits).max() < 1e-4
        np.testing.assert_allclose(got, logits, rtol=0, atol=1e-4)
    return completions


@pytest.mark.parametrize(
    ("model_type", "mesh"),
    [
        ("deepseek_v3", (2, 4)),
        ("glm_moe_dsa", (2, 2)),
        *(pytest.param(model_type, (1, 1), marks=SLOW) for model_type in models.ABSORBED),
    ],
    ids=str,
)
def test_a_random_model(tmp_path, model_type, mesh):
    model = models.build(model_type, **OVERRIDES.get(model_type, {}))
    # transformers starts routers at zero, and MLPs too small to matter.
    for name, tensor in model.state_dict().items():
        if "mlp" in name or "lm_head" in name:
            tensor.normal_(0, 0.1 if "bias" in name else tensor.shape[-1] ** -0.5)
    model.save_pretrained(tmp_path)
    ours = Decoder(str(tmp_path), generate.make_parallel(*mesh), "float32")
    completions = assert_same_as_transformers(ours, model, PROMPTS, 10, chunk=16)
    assert len({token for completion in completions for token in completion.tokens}) > 2


@pytest.mark.parametrize("change", ["single file", "named file", "head", "default tie"])
def test_the_same_weights_are_read_from_an_untidy_folder(tmp_path, change):
    models.build("youtu").save_pretrained(tmp_path, max_shard_size="200KB")
    fields, tensors = json.loads((tmp_path / "config.json").read_text()), {}
    for shard in tmp_path.glob("model-*.safetensors"):
        tensors |= {name: -tensor for name, tensor in load_file(shard).items()}
    name = "model.safetensors"
    if change == "named file":
        name = fields["transformers_weights"] = "tuned.safetensors"
    elif change == "head":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    elif change == "default tie":
        del fields["tie_word_embeddings"]
    save_file(tensors, tmp_path / name, metadata={"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(fields))
    ours = Decoder(str(tmp_path), generate.make_parallel(1, 1), "float32").parameters
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    np.testing.assert_array_equal(ours.embedding, theirs.model.embed_tokens.weight)
    head = ours.embedding if ours.head is None else ours.head
    np.testing.assert_array_equal(head, theirs.lm_head.weight)


@pytest.mark.parametrize("key", ["n_shared_experts", "n_routed_experts", "n_group"])
def test_experts_that_the_config_leaves_to_a_default_are_refused(tmp_path, key):
    models.build("deepseek_v3", **OVERRIDES["deepseek_v3"]).save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields[key]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=key):
        Decoder(str(tmp_path), generate.make_parallel(1, 1))


def test_static_int8_is_close_where_there_are_no_outliers(tmp_path):
    """This model has a q rank and biases, which the trained one lacks."""
    models.build("deepseek_v3", attention_bias=True).save_pretrained(tmp_path)
    ours, sample = Decoder(str(tmp_path), generate.make_parallel(1, 1), "float32"), np.arange(64)
    x = np.asarray(ours.layer_inputs(ours.init_cache(1, "float32"), whole_prompt(sample))[0])[:, 1]
    got, want = (
        ours.parallel.attention_layer(
            x, weights, ours.init_cache(1, "float32")[0], [[0]], [64], [0, 64], layer=1
        ).out
        for (weights,) in (static_int8(ours, sample), ours.parameters.attention)
    )
    assert 1e-3 < np.median(token_errors(got, want)) < 4e-2


def test_the_trained_model(smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    texts = "The capital of France is", "One, two, three, four, five, six, seven. " * 9
    prompts = [tokenizer.encode(text) for text in texts]
    ours = Decoder(smollm2, generate.make_parallel(1, 1), "float32")
    assert list(map(Tokenizer(ours.checkpoint).encode, texts)) == prompts
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = load(smollm2, dtype=torch.float32)
    first, _ = assert_same_as_transformers(ours, theirs, prompts, 16, chunk=48)
    assert tokenizer.decode(first.tokens).startswith(" Paris")

    tokens, llama = torch.tensor(prompts[1:]), load(smollm2_to_mla.SOURCE, dtype=torch.float32)
    with torch.no_grad():
        rewritten, original = (model(tokens).logits[0].numpy() for model in (theirs, llama))
    assert token_errors(rewritten, original).max() < 1e-4
