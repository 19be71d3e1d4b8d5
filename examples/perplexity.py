"""What each kind of attention weights, cache and q costs a model, on a text.

    python examples/perplexity.py MODEL [--text FILE]

The text is cut into windows. The first calibrates the static scales, and the others are
scored. The default text is the language reference that ships with Python.
"""

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

import mla_jax as mla

from generate import count, errors_as_messages, make_parallel
from model.calibration import FP8, TEXT, cache_scales, q_peaks, static_int8
from model.decoder import Decoder, whole_prompt
from model.eight_bit_q import attend_in_codes
from model.tokenizer import Tokenizer

ROWS = "fp8_ds_mla"  # It needs a latent of a multiple of 128, and no calibration.
# For each dtype and kind of weights, these are the caches to try. The first row is the baseline.
SETTINGS = {
    ("float32", None): ("float32",),
    ("bfloat16", None): ("bfloat16", "float16", FP8, "int8", ROWS),
    ("bfloat16", "int8"): ("bfloat16", FP8, "int8", ROWS),
    ("bfloat16", "int8_static"): ("bfloat16", FP8, "int8", ROWS),
    ("bfloat16", "fp8"): ("bfloat16", FP8, "int8", ROWS),
    ("bfloat16", "fp8_block"): ("bfloat16", FP8, "int8", ROWS),
    ("bfloat16", "fp8_block_w8a8"): ("bfloat16", FP8, "int8", ROWS),
    ("bfloat16", "mxfp8"): ("bfloat16", FP8, "int8", ROWS),
}
# Each has q's dtype, and its largest code for one scale a layer, or None for a scale a head.
QUERIES = {
    "fp8 q": (FP8, 448),
    "int8 q": ("int8", 127),
    "fp8 q by head": (FP8, None),
    "int8 q by head": ("int8", None),
}


def load(source: str, dtype: str, quant: str | None, sample: np.ndarray) -> Decoder:
    if quant != "int8_static":
        return Decoder(source, make_parallel(1, 1), dtype, quant or "float", len(sample))
    model = Decoder(source, make_parallel(1, 1), dtype, "float", len(sample))
    model.parameters = model.parameters._replace(attention=static_int8(model, sample))
    return model


def models(source: str, sample: np.ndarray) -> Iterator[tuple[str, Decoder, Sequence[str]]]:
    """Each with its name, and the caches to try. A sparse model's layer keeps its q in floats."""
    peaks = None
    for (dtype, quant), caches in SETTINGS.items():
        model = load(source, dtype, quant, sample)
        if peaks is None and model.config.index_topk is None:
            peaks = q_peaks(model, sample)
        yield quant or dtype, model, caches
    if peaks is None:
        return
    for name, (dtype, top) in QUERIES.items():
        attend = functools.partial(attend_in_codes, dtype, None if top is None else peaks / top)
        model = Decoder(source, make_parallel(1, 1), "bfloat16", "float", len(sample), attend)
        yield name, model, ("bfloat16", dtype)


def predict(
    model: Decoder, window: np.ndarray, cache_dtype: str, scale: np.ndarray | None
) -> np.ndarray:
    """The log-probabilities of each next token."""
    batch = whole_prompt(window)
    logits, _ = model.step(model.init_cache(batch.page_table.size, cache_dtype, scale), batch)
    return np.asarray(jax.nn.log_softmax(logits))


def score(found: np.ndarray, baseline: np.ndarray, window: np.ndarray) -> tuple[float, ...]:
    """The loss, the KL divergence from the baseline, and how often their top tokens agree."""
    return (
        -found[np.arange(len(found)), window[1:]].mean(),
        (np.exp(baseline) * (baseline - found)).sum(axis=1).mean(),
        (found.argmax(axis=1) == baseline.argmax(axis=1)).mean(),
    )


def run(options: argparse.Namespace) -> None:
    text = options.text.read_text("utf-8-sig") if options.text else TEXT
    tokens = Tokenizer(mla.CheckpointReader(options.model)).encode(text)
    if len(tokens) < (needed := (options.windows + 1) * options.length):
        raise ValueError(f"the text has {len(tokens)} tokens, expected at least {needed}")
    sample, *windows = np.reshape(tokens[:needed], (-1, options.length))

    print(f"{'weights, or q':16}{'cache':15}{'perplexity':>11}{'KL':>9}{'same top token':>16}")
    scales: dict[str, np.ndarray] = {}
    baseline: list[np.ndarray] = []
    for name, model, caches in models(options.model, sample):
        scales = scales or cache_scales(model, sample)
        for cache in caches:
            if cache == ROWS and (model.config.kv_lora_rank or 0) % 128:
                continue
            found = [predict(model, window, cache, scales.get(cache)) for window in windows]
            baseline = baseline or found
            loss, divergence, agreement = np.mean(
                list(map(score, found, baseline, windows)), axis=0
            )
            cells = f"{np.exp(loss):11.3f}{divergence:9.4f}{agreement:16.1%}"
            print(f"{name:16}{cache:15}{cells}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Perplexity for each kind of weights and cache.")
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--text", type=Path, metavar="FILE", help="in UTF-8")
    parser.add_argument("--windows", type=count, default=4, help="to score (default: 4)")
    parser.add_argument("--length", type=count, default=1024, help="of a window (default: 1024)")
    options = parser.parse_args(arguments)
    if options.length < 2:
        parser.error(
            "--length is 1, expected at least 2: one token to predict from, and one to score"
        )
    with errors_as_messages(parser):
        run(options)


if __name__ == "__main__":
    main()
