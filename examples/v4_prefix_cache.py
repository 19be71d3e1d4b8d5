"""Requests share a cached prefix through DeepSeek-V4's layers, and their windows recycle pages.

    python examples/v4_prefix_cache.py [--checkpoint PATH] [--layers N]

Three rules keep a prefix hit right:

1. The prefix ends where a page of the window does.
2. That last window page is shared, and nobody recycles it. It also has the compressors' tails.
3. Its full pages of entries are shared, and one that is partly filled is copied.

Only attention runs here, joined by plain residuals, on random hidden states. Each request's outputs
are checked against a single prefill of all its tokens.
"""

import argparse
import collections
import dataclasses
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla

# A page of entries stands for this many tokens in every layer, so one table serves them all.
ENTRY_PAGE_TOKENS, WINDOW_PAGE_TOKENS = 256, 128
ENTRY_PAGES, WINDOW_PAGES, MAX_TOKENS, CHUNK = 16, 10, 1024, 128
PREFIX = 384
# The tokens of each request's own prompt, and those that it then decodes.
LENGTHS = [(500, 20), (5, 6), (250, 9)]


class Model(NamedTuple):
    """Layers of one kind share a stack."""

    stacks: dict[int, mla.Weights]  # by compress_ratio
    ratios: list[int]  # of each layer


class Pool:
    """A page is free once its last user has released it."""

    def __init__(self, pages: int) -> None:
        self.users = np.zeros(pages, int)
        self.taken = self.peak = 0

    def take(self) -> int:
        page = int(np.flatnonzero(self.users == 0)[0])
        self.users[page] = 1
        self.taken, self.peak = self.taken + 1, max(self.peak, np.count_nonzero(self.users))
        return page


@dataclasses.dataclass(eq=False)
class Request:
    x: np.ndarray
    prompt: int
    done: int = 0
    entry_pages: list[int] = dataclasses.field(default_factory=list)
    window_pages: list[int] = dataclasses.field(default_factory=list)  # -1 once released
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)


class Engine:
    def __init__(self, model: Model) -> None:
        self.model, self.entries, self.window = model, Pool(ENTRY_PAGES), Pool(WINDOW_PAGES)
        self.caches = {
            ratio: mla.init_cache(
                weights.config,
                ENTRY_PAGES,
                ENTRY_PAGE_TOKENS // (ratio or 1),
                jnp.float32,
                window_pages=WINDOW_PAGES,
                num_layers=model.ratios.count(ratio),
            )
            for ratio, weights in model.stacks.items()
        }

    def start_from(self, prefix: Request, request: Request) -> None:
        assert prefix.done % WINDOW_PAGE_TOKENS == 0
        full, rest = divmod(prefix.done, ENTRY_PAGE_TOKENS)
        request.done = prefix.done
        request.entry_pages = prefix.entry_pages[:full]
        request.window_pages = prefix.window_pages.copy()
        self.entries.users[request.entry_pages] += 1
        self.window.users[[page for page in request.window_pages if page >= 0]] += 1
        if rest:
            request.entry_pages.append(self.entries.take())
            pair = prefix.entry_pages[full:], request.entry_pages[full:]
            self.caches = {r: mla.copy_pages(cache, *pair) for r, cache in self.caches.items()}

    def serve(self, requests: list[Request], chunk: int = CHUNK) -> None:
        """Every step has the same shapes, so each kind of layer compiles once."""
        while any(request.done < len(request.x) for request in requests):
            self._step(requests, chunk)

    def _step(self, requests: list[Request], chunk: int) -> None:
        x = np.zeros((len(requests) * chunk, requests[0].x.shape[1]), np.float32)
        page_table = np.full((len(requests), MAX_TOKENS // ENTRY_PAGE_TOKENS), -1)
        window_table = np.full((len(requests), MAX_TOKENS // WINDOW_PAGE_TOKENS), -1)
        cu_q_lens = [0]
        for i, request in enumerate(requests):
            count = min(max(request.prompt - request.done, 1), chunk)
            rows = request.x[request.done : request.done + count]
            x[cu_q_lens[i] :][: len(rows)] = rows
            cu_q_lens.append(cu_q_lens[i] + len(rows))
            request.done += len(rows)
            self._allocate(request)
            page_table[i, : len(request.entry_pages)] = request.entry_pages
            window_table[i, : len(request.window_pages)] = request.window_pages

        batch = page_table, [request.done for request in requests], cu_q_lens
        hidden, passed = jnp.asarray(x), collections.Counter[int]()
        for ratio in self.model.ratios:
            weights, cache = self.model.stacks[ratio], self.caches[ratio]
            result = mla.attention_layer(
                hidden, weights, cache, *batch, window_table=window_table, layer=passed[ratio]
            )
            hidden, self.caches[ratio] = hidden + result.out, result.cache
            passed[ratio] += 1
        *outputs, _padding = np.split(np.asarray(hidden), cu_q_lens[1:])
        for request, rows in zip(requests, outputs, strict=True):
            request.outputs.append(rows)
            self._release_old_pages(request)

    def _allocate(self, request: Request) -> None:
        while len(request.entry_pages) * ENTRY_PAGE_TOKENS < request.done:
            request.entry_pages.append(self.entries.take())
        while len(request.window_pages) * WINDOW_PAGE_TOKENS < request.done:
            request.window_pages.append(self.window.take())

    def _release_old_pages(self, request: Request) -> None:
        """An engine that drafts tokens counts from the last one that it has accepted."""
        reach = max(128, *(weights.config.sliding_window for weights in self.model.stacks.values()))
        for column in range((request.done + 1 - reach) // WINDOW_PAGE_TOKENS):
            if (page := request.window_pages[column]) >= 0:
                self.window.users[page] -= 1
                request.window_pages[column] = -1


def random_model(layers: int) -> Model:
    """V4-Flash's order of layers, at a size for a laptop."""
    ratios = [0, 0, *[4, 128] * layers][:layers]
    small = dict(hidden_size=256, num_attention_heads=8, o_lora_rank=64, index_topk=64)
    stacks = {}
    for ratio, count in collections.Counter(ratios).items():
        config = mla.preset("deepseek-v4", compress_ratio=ratio, **small)
        keys = jax.random.split(jax.random.key(ratio), count)
        own = [mla.random_weights(key, config, dtype=jnp.float32, input_norm=True) for key in keys]
        stacks[ratio] = jax.tree.map(lambda *arrays: jnp.stack(arrays), *own)
    return Model(stacks, ratios)


def load_model(source: str, layers: int) -> Model:
    ratios = [mla.load_config(source, layer).compress_ratio for layer in range(layers)]
    stacks = {
        ratio: mla.load_layers(source, np.flatnonzero(np.equal(ratios, ratio)), input_norm=True)
        for ratio in set(ratios)
    }
    return Model(stacks, ratios)


def error_against_one_prefill(model: Model, request: Request) -> float:
    alone = Request(request.x, prompt=len(request.x))
    Engine(model).serve([alone], chunk=MAX_TOKENS)
    want = alone.outputs[0][PREFIX:]
    return float(np.linalg.norm(np.concatenate(request.outputs) - want) / np.linalg.norm(want))


def main() -> int:
    parser = argparse.ArgumentParser(description="Serves a shared prefix through V4's layers.")
    parser.add_argument("--checkpoint", help="a folder or hub id; by default, random weights")
    parser.add_argument("--layers", type=int, default=6, help="how many, from the first")
    options = parser.parse_args()
    if options.layers < 1:
        parser.error(f"--layers is {options.layers}, expected at least 1")
    if options.checkpoint is None:
        model = random_model(options.layers)
    else:
        model = load_model(options.checkpoint, options.layers)

    rng, hidden = np.random.default_rng(0), model.stacks[model.ratios[0]].config.hidden_size
    engine, prefix = (
        Engine(model),
        Request(rng.standard_normal((PREFIX, hidden), np.float32), PREFIX),
    )
    engine.serve([prefix])
    print(f"The prefix keeps entry pages {prefix.entry_pages}, and window {prefix.window_pages}")
    requests = []
    for prompt, decoded in LENGTHS:
        own = rng.standard_normal((prompt + decoded, hidden), np.float32)
        requests.append(Request(np.concatenate([prefix.x, own]), PREFIX + prompt))
        engine.start_from(prefix, requests[-1])
    engine.serve(requests)
    for request in requests:
        print(
            f"A request of {request.done} tokens ends with entry pages {request.entry_pages}, and "
            f"window {request.window_pages}"
        )
    print(f"The window took a page {engine.window.taken} times, and held {engine.window.peak}")
    worst = max(error_against_one_prefill(model, request) for request in requests)
    print(f"Worst relative difference from a request served alone: {worst:.1e}")
    return 0 if worst < 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
