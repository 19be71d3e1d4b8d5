"""The commands as users run them. tests/integration/parity has the comparison with transformers."""

import json
import re
import shutil

import pytest

from tests.support import assert_same_bytes, on_host

import generate
import perplexity
import smollm2_to_mla
from model.decoder import Decoder


def test_text_comes_out_of_a_mesh_with_its_speed(smollm2, capsys):
    options = ["--new-tokens", "4", "--quant", "int8", "--mesh", "1", "3"]
    generate.main([smollm2, "The capital of France is", *options])
    printed = capsys.readouterr().out
    assert printed.startswith("The capital of France is Paris")
    assert re.search(r"Prefill: 5 tokens, .* a second\nDecode: 3 tokens, .* a second", printed)


def test_the_cache_outlives_a_refused_prompt_and_a_stop_token_ends_one(smollm2):
    generator = generate.Generator(Decoder(smollm2, generate.make_parallel(1, 1)), 1, 8)
    (first,) = generator.generate([[504, 3575, 282]], 4)
    before = on_host(generator.cache)
    for prompts, message in [
        ([[1] * 5], "prompt 0 has 5 tokens, and 4 new ones make 9, but the cache holds 8"),
        ([[]], "prompt 0 is empty"),
        ([[49152]], "token 49152, expected 0 to 49151"),
        ([[1], [1]], "got 2 prompts, expected at most 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            generator.generate(prompts, 4)
    assert_same_bytes(on_host(generator.cache), before)
    (again,) = generator.generate([[504, 3575, 282]], 4, stop_tokens=[first.tokens[1]])
    assert again.tokens == first.tokens[:2]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, "--capacity 20", "has 1 tokens, and 48 new ones make 49, but the cache holds 20"),
        ({}, "--new-tokens 9000", "max_position_embeddings is 8192"),
        ({}, "--mesh 4 4", "the mesh is 4 x 4, but JAX has 10 devices"),
        ({"hidden_act": "gelu"}, "", "hidden_act='gelu'"),
        ({"scoring_func": "softmax"}, "", "scoring_func='softmax'"),
        ({"n_routed_experts": 8}, "", "config.json has no moe_intermediate_size"),
        ({"model_type": "llama"}, "", "model_type is 'llama'"),
    ],
)
def test_bad_input_is_refused_before_the_weights_are_read(
    smollm2, tmp_path, capsys, fields, options, message
):
    shutil.copy(f"{smollm2}/tokenizer.json", tmp_path)
    with open(f"{smollm2}/config.json") as file:
        (tmp_path / "config.json").write_text(json.dumps(json.load(file) | fields))
    with pytest.raises(SystemExit, match="2"):
        generate.main([str(tmp_path), "Hello", *options.split()])
    assert message in capsys.readouterr().err


def test_the_converter_overwrites_nothing(smollm2, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", smollm2])
    with pytest.raises(SystemExit, match="2"):
        smollm2_to_mla.main()
    assert "expected a new or empty folder" in capsys.readouterr().err


def test_perplexity_sees_what_an_8_bit_cache_or_q_costs(smollm2, monkeypatch, capsys):
    monkeypatch.setattr(
        perplexity, "SETTINGS", {("float32", None): ("float32", "int8", "fp8_ds_mla")}
    )
    monkeypatch.setattr(perplexity, "QUERIES", {"int8 q": ("int8", 127)})
    perplexity.main([smollm2, "--windows", "1", "--length", "128"])
    lines = capsys.readouterr().out.splitlines()[1:]
    exact, coded, scaled, coded_q, both = (line.split()[-3:-1] for line in lines)
    assert 2 < float(exact[0]) < 60
    assert float(exact[1]) == 0 < float(coded[1]) < 0.05
    assert all(0 < float(row[1]) < 0.05 for row in (scaled, coded_q, both))


def test_perplexity_names_missing_weights(smollm2, tmp_path, capsys):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(f"{smollm2}/{name}", tmp_path)
    with pytest.raises(SystemExit, match="2"):
        perplexity.main([str(tmp_path)])
    assert "has no model.safetensors" in capsys.readouterr().err
