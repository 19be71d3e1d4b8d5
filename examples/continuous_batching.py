"""Requests of different lengths join and leave a batch, and their pages are reused.

    python examples/continuous_batching.py [--checkpoint PATH] [--layer N]

Every step has the same shapes, so it compiles once. Scheduling and page allocation are an engine's
job; this one is as small as it can be. One layer stands in for the model, so each request's hidden
states are random, and its outputs are checked against a single prefill of its own.
"""

import argparse
import dataclasses
import sys
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla

PAGES, PAGE_SIZE = 16, 16
STEP_TOKENS, MAX_SEQUENCES, MAX_PAGES = 32, 4, 8
# The tokens of each request's prompt, and those that it then decodes.
LENGTHS = [(70, 4), (5, 12), (33, 3), (90, 6), (18, 2), (50, 5)]


@dataclasses.dataclass(eq=False)
class Request:
    name: str
    prompt: int
    x: np.ndarray
    done: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)


def serve(weights: mla.Weights, requests: list[Request]) -> None:
    cache = mla.init_cache(weights.config, PAGES, PAGE_SIZE)
    free, waiting = list(range(PAGES)), deque(requests)
    running: list[Request] = []
    while waiting or running:
        # A request joins once all its pages are free, so none is ever preempted.
        while waiting and len(running) < MAX_SEQUENCES and pages_for(waiting[0]) <= len(free):
            request = waiting.popleft()
            request.pages = [free.pop() for _ in range(pages_for(request))]
            running.append(request)
            print(f"{request.name} joins with pages {request.pages}")
        cache = step(weights, cache, running)
        for request in [request for request in running if request.done == len(request.x)]:
            running.remove(request)
            free += request.pages
            print(f"{request.name} leaves")


def pages_for(request: Request) -> int:
    return -(-len(request.x) // PAGE_SIZE)


def step(weights: mla.Weights, cache: mla.Cache, running: list[Request]) -> mla.Cache:
    """Decoding requests get a token each, and prompts share the rest."""
    x = np.zeros((STEP_TOKENS, weights.config.hidden_size), jnp.bfloat16)
    page_table = np.full((MAX_SEQUENCES, MAX_PAGES), -1)
    kv_lens, cu_q_lens = np.zeros(MAX_SEQUENCES, int), np.zeros(MAX_SEQUENCES + 1, int)
    batch = sorted(running, key=lambda request: request.done < request.prompt)
    for i, request in enumerate(batch):
        start = cu_q_lens[i]
        count = min(max(request.prompt - request.done, 1), STEP_TOKENS - start)
        x[start : start + count] = request.x[request.done : request.done + count]
        request.done += count
        page_table[i, : len(request.pages)] = request.pages
        kv_lens[i], cu_q_lens[i + 1 :] = request.done, start + count

    result = mla.attention_layer(x, weights, cache, page_table, kv_lens, cu_q_lens)

    outputs = list(zip(batch, np.split(np.asarray(result.out), cu_q_lens[1:]), strict=False))
    for request, rows in outputs:
        request.outputs.append(rows)
    print("  step:", ", ".join(f"{request.name} +{len(rows)}" for request, rows in outputs))
    return result.cache


def error_against_one_prefill(weights: mla.Weights, request: Request) -> float:
    tokens = len(request.x)
    x = np.pad(request.x, [(0, MAX_PAGES * PAGE_SIZE - tokens), (0, 0)])
    cache = mla.init_cache(weights.config, MAX_PAGES, PAGE_SIZE)
    alone = mla.attention_layer(x, weights, cache, [range(MAX_PAGES)], [tokens], [0, tokens])
    want = np.asarray(alone.out, np.float32)[:tokens]
    return float(np.linalg.norm(np.concatenate(request.outputs) - want) / np.linalg.norm(want))


def main() -> int:
    parser = argparse.ArgumentParser(description="Serves a few requests through one MLA layer.")
    parser.add_argument("--checkpoint", help="a folder or hub id; by default, random weights")
    parser.add_argument("--layer", type=int, default=0, help="of the checkpoint")
    options = parser.parse_args()
    if options.checkpoint is None:
        weights = mla.random_weights(jax.random.key(0), mla.preset("deepseek-v2-lite"), "int8")
    else:
        weights = mla.load_layer(options.checkpoint, options.layer)

    rng, hidden = np.random.default_rng(0), weights.config.hidden_size
    requests = [
        Request(name, prompt, rng.normal(size=(prompt + decoded, hidden)).astype(jnp.bfloat16))
        for name, (prompt, decoded) in zip("ABCDEF", LENGTHS, strict=True)
    ]
    serve(weights, requests)
    worst = max(error_against_one_prefill(weights, request) for request in requests)
    print(f"Worst relative difference from a request served alone: {worst:.1e}")
    return 0 if worst < 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
