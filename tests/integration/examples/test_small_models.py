"""The example's choices for a whole model, on one that is small enough to write by hand."""

import types

import numpy as np
import pytest

from tests.support import F32, SMALL_V3
from tests.unit.checkpoint.writing import config_fields, layer_tensors, plain, save

import generate
from generate import Generator, make_parallel
from model.calibration import FP8, cache_scales, find_cache_scale
from model.decoder import Decoder

VOCABULARY, INNER, HIDDEN = 16, 6, SMALL_V3.hidden_size
EMBEDDING, HEAD = np.random.default_rng(0).standard_normal((2, VOCABULARY, HIDDEN), F32)
BOTH = {"model.embed_tokens.weight": EMBEDDING, "lm_head.weight": HEAD}
FIELDS = config_fields(SMALL_V3) | dict(
    num_hidden_layers=1, vocab_size=VOCABULARY, intermediate_size=INNER, rope_interleave=False
)
MINICPM3 = dict(model_type="minicpm3", scale_emb=1, scale_depth=1, dim_model_base=HIDDEN)


def load(folder, fields, tensors=BOTH, mesh=(1, 1), **options):
    stored, layer = layer_tensors(SMALL_V3, plain)[0], "model.layers.0."
    for norm in ("model.norm", f"{layer}input_layernorm", f"{layer}post_attention_layernorm"):
        stored[f"{norm}.weight"] = np.ones(HIDDEN, F32)
    inner = (FIELDS | fields)["intermediate_size"]
    for part, shape in dict(gate=(inner, HIDDEN), up=(inner, HIDDEN), down=(HIDDEN, inner)).items():
        stored[f"{layer}mlp.{part}_proj.weight"] = np.zeros(shape, F32)
    save(folder, FIELDS | fields, stored | tensors)
    return Decoder(str(folder), make_parallel(*mesh), "float32", **options)


@pytest.mark.parametrize("name", ["lm_head.weight", "language_model.lm_head.weight"])
def test_a_stored_head_beats_the_tie(tmp_path, name):
    tensors = {"model.embed_tokens.weight": EMBEDDING, name: HEAD}
    parameters = load(tmp_path, {"tie_word_embeddings": True}, tensors).parameters
    np.testing.assert_array_equal(parameters.embedding, EMBEDDING)
    np.testing.assert_array_equal(parameters.head, HEAD)


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"model_type": "youtu"}, ["model.embed_tokens.weight"]),
        (MINICPM3, ["model.embed_tokens.weight"]),
        ({"tie_word_embeddings": True}, ["lm_head.weight"]),
        ({"tie_word_embeddings": True}, list(BOTH)),
    ],
)
def test_one_matrix_serves_as_both(tmp_path, fields, names):
    parameters = load(tmp_path, fields, dict.fromkeys(names, EMBEDDING)).parameters
    np.testing.assert_array_equal(parameters.embedding, EMBEDDING)
    assert parameters.head is None


@pytest.mark.parametrize("fields", [{}, {"model_type": "youtu", "tie_word_embeddings": False}])
def test_without_a_tie_the_head_has_to_be_stored(tmp_path, fields):
    with pytest.raises(ValueError, match="has no tensor lm_head.weight"):
        load(tmp_path, fields, {"model.embed_tokens.weight": EMBEDDING})


def test_a_mesh_has_to_divide_only_the_mlps_that_a_model_has(tmp_path):
    model = load(tmp_path, {"moe_intermediate_size": 2048}, mesh=(1, 3))
    assert model.parameters.runs[0].mlp.gate.addressable_shards[0].data.shape == (1, 2, HIDDEN)
    with pytest.raises(ValueError, match="intermediate_size is 8, expected a multiple of 3"):
        load(tmp_path, {"intermediate_size": 8}, mesh=(1, 3))


def test_a_cache_takes_the_checkpoints_scale_only_if_it_is_for_its_dtype(tmp_path):
    tensors = BOTH | {"model.layers.0.self_attn.k_scale": np.array([0.25], F32)}
    model = load(tmp_path, {"max_position_embeddings": 8}, tensors)
    tokenizer = types.SimpleNamespace(encode=lambda _: list(range(VOCABULARY)))
    assert find_cache_scale(model, tokenizer, FP8).tolist() == [0.25]
    calibrated = cache_scales(model, np.arange(8))["int8"]
    assert find_cache_scale(model, tokenizer, "int8").tolist() == calibrated.tolist() != [0.25]


def test_the_command_calibrates_on_a_mesh_as_on_one_device(tmp_path, monkeypatch):
    want = cache_scales(load(tmp_path, {}), np.arange(8))["int8"]
    tokenizer = types.SimpleNamespace(encode=lambda _: list(range(8)), decode=str, stop_tokens=[])
    monkeypatch.setattr(generate, "Tokenizer", lambda _: tokenizer)
    made = []
    monkeypatch.setattr(generate, "Generator", lambda *a: made.append(Generator(*a)) or made[0])
    options = "--new-tokens 1 --cache int8 --dtype float32 --mesh 2 3"
    generate.main([str(tmp_path), "Hello", *options.split()])
    np.testing.assert_allclose(made[0].cache[0].scale, want, rtol=1e-5)


def test_no_token_is_chosen_from_nan(tmp_path):
    model = load(tmp_path, {}, BOTH | {"lm_head.weight": HEAD * np.nan})
    with pytest.raises(ValueError, match="NaN or Inf"):
        Generator(model, 1, 8).generate([[1]], 1)


PAIRS = SMALL_V3.qk_rope_head_dim // 2


def longrope(short, long):
    scaling = dict(type="longrope", factor=4, original_max_position_embeddings=8)
    return {
        "rope_scaling": scaling | dict(short_factor=[short] * PAIRS, long_factor=[long] * PAIRS)
    }


def test_a_sequence_never_outgrows_longropes_short_factors(tmp_path):
    generator = Generator(load(tmp_path, longrope(1.0, 3.0), longest=8), 1, 16)
    with pytest.raises(ValueError, match="4 new ones make 9, but .* short factors serve 8"):
        generator.generate([[1] * 5], 4)


def test_a_longer_run_has_the_long_factors_from_its_first_token(tmp_path):
    def logits(short):
        model = load(tmp_path, longrope(short, 3.0), longest=9)
        return Generator(model, 1, 16).generate([[1, 2, 3, 4, 5]], 4, keep_logits=True)[0].logits

    np.testing.assert_array_equal(logits(short=1.0), logits(short=3.0))
