"""The whole layer of DeepSeek-V3, for one prompt."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.layers.attention_layer.cases import layer_call, prompt_operations
from mla_jax.models.mla import MlaWeights
from mla_jax.tools.bench import plain
from mla_jax.tools.bench.workloads import Benchmark, Call, Setup, Workload, count_operations
from mla_jax.tools.cases import PAGE_SIZE, with_heads
from pallas_kernels.common.records import nbytes


def cases() -> Iterator[Benchmark]:
    for name, heads in (("prefill-layer", 128), ("prefill-layer-16", 16)):
        yield Benchmark(name, functools.partial(_layer, heads), "prompt", is_modelled=False)


def _layer(heads: int, setup: Setup, tokens: int) -> Workload:
    config = with_heads(heads)
    weights, theirs = setup.weights(config)
    assert isinstance(weights, MlaWeights)
    indices, batch = setup.batch([(tokens, tokens)])
    cache, pages = setup.caches(config, indices[0].size, is_full=False)
    x, positions = setup.normal(tokens, config.hidden_size), np.arange(tokens, dtype=np.int32)
    tables = setup.build(lambda: mla.rope_tables(config, positions))
    slots = indices[0][0, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    matrices = *weights.down.projections, *weights.up.projections, weights.output
    baseline = functools.partial(
        plain.layer, cache_dtype=setup.plain_cache, sm_scale=config.softmax_scale
    )
    return Workload(
        layer_call(setup, x, weights, cache, batch),
        Call(
            baseline, (x, theirs, *tables, pages, setup.build(jnp.asarray, slots), batch[0]), (4,)
        ),
        nbytes(x, x, weights, pages),
        count_operations(tokens, *matrices) + prompt_operations(weights, tokens),
        indices,
    )
