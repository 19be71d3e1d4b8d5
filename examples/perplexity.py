"""What each kind of attention weights and cache costs a model, on a text.

    python examples/perplexity.py MODEL [--text FILE]

The text is cut into windows. The first calibrates the scales of the 8-bit caches, and the others
are scored. The default text is the language reference that ships with Python.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla

from decoder import Batch, Decoder, open_checkpoint
from generate import PAGE_SIZE, Tokenizer, count, make_parallel

FP8 = "float8_e4m3fn"
# For each dtype and kind of weights, these are the caches to try. The first row is the baseline.
SETTINGS = {
    ("float32", None): ("float32",),
    ("bfloat16", None): ("bfloat16", "float16", FP8, "int8"),
    ("bfloat16", "int8"): ("bfloat16", FP8, "int8"),
    ("bfloat16", "fp8"): ("bfloat16", FP8, "int8"),
    ("bfloat16", "fp8_block"): ("bfloat16", FP8, "int8"),
}


def predict(
    model: Decoder, window: np.ndarray, cache_dtype: str, scale: np.ndarray | None
) -> tuple[np.ndarray, mla.Cache]:
    """The log-probabilities of each next token, and the cache that the window filled."""
    tokens, pages = len(window), -(-len(window) // PAGE_SIZE)
    description = np.arange(pages)[None], np.array([tokens]), np.array([[0, tokens]])
    cache = model.init_cache(pages, PAGE_SIZE, cache_dtype, scale)
    logits, cache = model.step(cache, Batch(window, *description, np.arange(tokens - 1)))
    return np.asarray(jax.nn.log_softmax(logits)), cache


def calibrate(model: Decoder, window: np.ndarray) -> dict[str, np.ndarray]:
    """A scale for each layer, from its peak. In fp8 the rope key shares the latent's scale."""
    _, cache = predict(model, window, "float32", None)
    slots = np.arange(len(window))
    peaks = np.array(
        [
            [jnp.abs(part).max() for part in model.parallel.read_cache(cache, slots, layer=layer)]
            for layer in range(model.num_layers)
        ]
    )
    return {FP8: peaks.max(axis=1) / 448, "int8": peaks[:, 0] / 127}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Perplexity for each kind of weights and cache.")
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("--text", type=Path, metavar="FILE", help="in UTF-8")
    parser.add_argument("--windows", type=count, default=4, help="to score (default: 4)")
    parser.add_argument("--length", type=count, default=1024, help="of a window (default: 1024)")
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(topics.values())
        tokens = Tokenizer(open_checkpoint(options.model)).encode(text)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    if len(tokens) < (needed := (options.windows + 1) * options.length):
        parser.error(f"the text has {len(tokens)} tokens, expected at least {needed}")
    sample, *windows = np.reshape(tokens[:needed], (-1, options.length))

    print(f"{'weights':11}{'cache':15}{'perplexity':>11}{'KL':>9}{'same top token':>16}")
    scales: dict[str, np.ndarray] = {}
    baseline: list[np.ndarray] = []
    for (dtype, quant), caches in SETTINGS.items():
        model = Decoder(options.model, make_parallel(1, 1), dtype, quant or "float")
        scales = scales or calibrate(model, sample)
        for cache in caches:
            found = [predict(model, window, cache, scales.get(cache))[0] for window in windows]
            baseline = baseline or found
            loss, divergence, agreement = np.mean(
                list(map(score, found, baseline, windows)), axis=0
            )
            cells = f"{np.exp(loss):11.3f}{divergence:9.4f}{agreement:16.1%}"
            print(f"{quant or dtype:11}{cache:15}{cells}", flush=True)


def score(found: np.ndarray, baseline: np.ndarray, window: np.ndarray) -> tuple[float, ...]:
    """The loss, the KL divergence from the baseline, and how often their top tokens agree."""
    return (
        -found[np.arange(len(found)), window[1:]].mean(),
        (np.exp(baseline) * (baseline - found)).sum(axis=1).mean(),
        (found.argmax(axis=1) == baseline.argmax(axis=1)).mean(),
    )


if __name__ == "__main__":
    main()
