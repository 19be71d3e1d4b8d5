"""A trained model's layers through each backend, on the model's own activations."""

import functools
from pydoc_data.topics import topics

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.qkv.reference import input_ties
from tests import reference
from tests.support import BF16, FP8, INT8, SLOW, SLOW_IN_KERNELS, token_errors

from generate import make_parallel
from model.decoder import Decoder, whole_prompt
from model.tokenizer import Tokenizer

TOKENS, CACHED, PROMPT = 140, 135, 6
# Layers take these kinds of weights and cache in turn. One layer of each kind is not left to the
# slow tests, and one of those runs in the interpreters too.
KINDS = (None, BF16), ("fp8_block", FP8), ("fp8", BF16), ("int8", INT8)
SAMPLED = dict(zip((0, 12, 20, 29), KINDS, strict=True))
MARKS = dict.fromkeys(SAMPLED, SLOW_IN_KERNELS) | {12: ()}


@functools.cache
def layer_inputs(folder):
    """bfloat16 `[layers, TOKENS, hidden]`: the hidden states that enter each layer."""
    model = Decoder(folder, make_parallel(1, 1))
    tokens = np.array(Tokenizer(model.checkpoint).encode(topics["while"])[:TOKENS])
    inputs, _ = model.layer_inputs(model.init_cache(2, BF16), whole_prompt(tokens))
    return np.asarray(inputs).swapaxes(0, 1)


def off_ties(hidden, weights):
    """Moves the few values whose code lies on a tie by one bfloat16 step.

    Either code is right, but in fp8 the two can put a token's result 1.3e-2 apart.
    """
    moved = (hidden.view(np.uint16) ^ input_ties(hidden, weights)).view(BF16)
    assert not input_ties(moved, weights).any() and np.mean(moved != hidden) < 0.01
    return moved


def layer_errors(weights, hidden, cache_dtype, backend):
    """One sequence goes on from a cached prefix, and one starts, with its attention sink."""
    config = weights.config
    rows = reference.mla_preprocess(hidden, weights, *mla.rope_tables(config, range(TOKENS)))
    latent_peak, key_peak = np.abs(rows.latent).max(), np.abs(rows.k_rope).max()
    scale = {FP8: max(latent_peak, key_peak) / 448, INT8: latent_peak / 127}.get(cache_dtype)
    layout = "split" if cache_dtype == INT8 else "packed"
    cache = mla.init_cache(config, 3, dtype=cache_dtype, layout=layout, scale=scale)
    cache = reference.write_cache(cache, rows.latent[:CACHED], rows.k_rope[:CACHED], range(CACHED))
    x = np.concatenate([hidden[CACHED:], hidden[:PROMPT]])
    batch = [[0, 1], [2, -1]], [TOKENS, PROMPT], [0, TOKENS - CACHED, len(x)]
    want = reference.attention_layer(x, weights, cache, *batch)
    got = mla.attention_layer(x, weights, jax.device_put(cache), *batch, **backend)
    return token_errors(got.out, want.out)


@pytest.mark.parametrize("layer", [pytest.param(n, marks=MARKS.get(n, SLOW)) for n in range(30)])
def test_a_layer_matches_the_reference(backend, smollm2, layer):
    quant, cache_dtype = SAMPLED.get(layer, KINDS[layer % len(KINDS)])
    weights = mla.load_layer(smollm2, layer, quant=quant, input_norm=True)
    hidden = off_ties(layer_inputs(smollm2)[layer], weights)
    assert layer_errors(weights, hidden, cache_dtype, backend).max() < 8e-3


def test_the_activations_have_outliers(smollm2):
    """Random inputs have none, which is why this model is here."""
    sizes = np.abs(layer_inputs(smollm2)[12].astype(np.float32))
    assert sizes.max() > 1000 * np.median(sizes)
