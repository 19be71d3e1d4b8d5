"""`attention_layer` against transformers' attention modules, and in their place."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import mla_jax as mla
from tests.integration.parity import models
from tests.support import BF16, F32, token_errors

PAGE_SIZE = 8
PAGE_TABLE = [[5, 2, 7, 0, 3, 6]]


class OurAttention(torch.nn.Module):
    """Keeps the history of one sequence in our cache."""

    def __init__(self, weights, dtype=F32, **backend):
        super().__init__()
        self.weights, self.backend, self.length = weights, backend, 0
        self.cache = mla.init_cache(weights.config, 8, PAGE_SIZE, dtype, layout="packed")

    def step(self, x):
        self.length += len(x)
        batch = PAGE_TABLE, [self.length], [0, len(x)]
        result = mla.attention_layer(x, self.weights, self.cache, *batch, **self.backend)
        self.cache = result.cache
        return np.array(result.out, F32)

    def forward(self, hidden_states, **_):
        return torch.from_numpy(self.step(hidden_states[0].numpy()))[None], None


def assert_prefill_and_decode_match(tmp_path, model, dtype, limit, **backend):
    model.save_pretrained(tmp_path)
    seen = models.attention_call(model, 1, list(range(40)), {})
    ours = OurAttention(mla.load_layer(tmp_path, 1), dtype, **backend)
    chunks = np.split(jnp.asarray(seen["x"], dtype), [35, 36, 37, 38, 39])
    got = np.concatenate([ours.step(chunk) for chunk in chunks])
    assert token_errors(got, seen["out"]).max() < limit


@pytest.mark.parametrize("model_type", models.ABSORBED)
def test_bfloat16(tmp_path, model_type):
    model = models.build(model_type).to(torch.bfloat16)
    assert_prefill_and_decode_match(tmp_path, model, BF16, 2e-2)


def test_the_tpu_kernels(tmp_path):
    backend = {"implementation": "tpu", "interpret": True}
    assert_prefill_and_decode_match(tmp_path, models.build("deepseek_v3"), F32, 1e-4, **backend)


def test_greedy_generation_is_unchanged(tmp_path):
    model, prompt = models.build("deepseek_v3"), torch.tensor([[3, 99, 41, 7, 120, 64, 18]])
    for layer in model.model.layers:
        layer.self_attn.q_b_proj.weight *= 3  # sharp attention, or the text falls into a loop
    model.save_pretrained(tmp_path)
    want = model.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :].tolist()
    assert len(want) == 32 and len(set(want)) > 8

    for index, layer in enumerate(model.model.layers):
        layer.self_attn = OurAttention(mla.load_layer(tmp_path, index))
    got, tokens = [], prompt
    for _ in want:
        tokens = model(tokens, use_cache=False).logits[:, -1:].argmax(-1)
        got.append(tokens.item())
    assert got == want
