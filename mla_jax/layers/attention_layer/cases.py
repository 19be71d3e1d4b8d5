"""What `check` and `bench` run of `attention_layer`."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

import mla_jax as mla
from mla_jax.layers.attention_layer import bench_cases, reference, sparse_cases, v4_cases
from mla_jax.models.synthetic import random_batch
from mla_jax.runtime.types import BF16
from mla_jax.tools.cases import (
    MIXED_BATCH,
    PAGE_SIZE,
    Backend,
    Case,
    Trial,
    full_cache,
    layer_weights,
    on_device,
    stack,
    with_heads,
)
from mla_jax.tools.compare import draw_without_ties
from mla_jax.tuning import limits

BENCHMARKS = bench_cases.BENCHMARKS | sparse_cases.BENCHMARKS | v4_cases.BENCHMARKS

# Two chunks share a tile, one of them over three pieces of its context, among short sequences.
_CHUNKS = (1, 300), (330, 2200), (200, 200), (3, 130)
_LONG = 200


def checks() -> Iterator[Case]:
    for quant, heads, layers in (("int8", 16, 1), ("fp8_block", 128, 1), ("int8", 16, 3)):
        name = f"attention_layer {quant}, {heads} heads"
        yield Case(
            f"{name}, a scan over stacked layers" if layers > 1 else name,
            limits.CODES,
            functools.partial(_trial, with_heads(heads), quant, layers, MIXED_BATCH),
        )
    no_rope = dataclasses.replace(with_heads(16), qk_rope_head_dim=0)
    trial = functools.partial(_trial, no_rope, "int8", 1, MIXED_BATCH)
    yield Case("attention_layer int8, 16 heads, no rope channels", limits.CODES, trial)
    for name, config in (("", with_heads(16)), (", no rope channels", no_rope)):
        yield Case(
            f"attention_layer int8, 16 heads, long chunks{name}",
            limits.CODES,
            functools.partial(_trial, config, "int8", 1, _CHUNKS),
            is_large=True,
        )
    yield from sparse_cases.checks()
    yield from v4_cases.checks()


def _trial(
    config: mla.Config,
    quant: str,
    count: int,
    sequences: Sequence[tuple[int, int]],
    seed: int,
    backend: Backend,
) -> Trial:
    """Every one of `count` layers takes the same x, so that their errors do not compound."""
    page_table, kv_lens, cu_q_lens = random_batch(sequences, PAGE_SIZE, seed)
    layers = [layer_weights(config, quant, layer) for layer in range(count)]
    x = draw_without_ties(layers[0], int(cu_q_lens[-1]) + 1, seed, others=layers[1:])
    caches = [full_cache(config, page_table.size, BF16, seed * count + n) for n in range(count)]
    chunks = [i for i, (new, _) in enumerate(sequences) if new >= _LONG]
    want = [
        reference.attention_layer(x, weights, cache, page_table, kv_lens, cu_q_lens, chunks).out
        for weights, cache in zip(layers, caches, strict=True)
    ]

    def attend(
        weights: mla.Weights, cache: mla.Cache, layer: Array | None
    ) -> tuple[mla.Cache, Array]:
        result = backend.bind(mla.attention_layer)(
            x, weights, cache, page_table, kv_lens, cu_q_lens, layer=layer
        )
        return result.cache, result.out

    if count == 1:
        return Trial(lambda: [attend(layers[0], on_device(caches[0]), None)[1]], want)

    @jax.jit
    def scan(weights: mla.Weights, cache: mla.Cache) -> list[Array]:
        return list(jax.lax.scan(functools.partial(attend, weights), cache, jnp.arange(count))[1])

    return Trial(functools.partial(scan, stack(layers), stack(caches)), want)
