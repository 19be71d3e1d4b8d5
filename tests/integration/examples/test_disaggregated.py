"""The trained model, prefilled in one process and decoded in another."""

import pytest

from tests.support import SLOW

import disaggregated
from generate import Generator, make_parallel
from model.calibration import SCALED_CACHES, find_cache_scale
from model.decoder import Decoder
from model.tokenizer import Tokenizer

# The second fills two of the decode process's pages, and ends within a third.
PROMPTS = "The capital of France is", "Count on: " + ", ".join(map(str, range(1, 12))) + ","
NEW_TOKENS = 10


@pytest.mark.parametrize(
    ("quant", "cache", "layout"),
    [
        (None, "bfloat16", "transposed"),
        ("fp8_block", "fp8_ds_mla", "packed"),
        pytest.param("int8", "int8", "nz", marks=SLOW),
    ],
)
def test_it_gives_the_tokens_of_an_unbroken_run(smollm2, capsys, quant, cache, layout):
    options = f"--new-tokens {NEW_TOKENS} --cache {cache} --layout {layout} --page-size 16".split()
    got = disaggregated.main([smollm2, *PROMPTS, *options, *(["--quant", quant] if quant else [])])
    assert capsys.readouterr().out.startswith("The capital of France is Paris")

    model = Decoder(smollm2, make_parallel(1, 1), quant=quant)
    tokenizer = Tokenizer(model.checkpoint)
    prompts = [tokenizer.encode(text) for text in PROMPTS]
    assert 32 < len(prompts[1]) < 48
    scale = find_cache_scale(model, tokenizer, cache) if cache in SCALED_CACHES else None
    unbroken = Generator(model, 2, 64, 64, cache, scale).generate(
        prompts, NEW_TOKENS, tokenizer.stop_tokens
    )
    assert got == [completion.tokens for completion in unbroken]
