"""What `check` and `bench` run of `mla_preprocess`."""

import functools
from collections.abc import Iterator

import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.ops.mla_preprocess import reference
from mla_jax.ops.qkv.shared_cases import qkv_checks, qkv_workload
from mla_jax.tools.bench.workloads import Benchmark
from mla_jax.tools.cases import (
    Backend,
    Case,
    Trial,
    layer_weights,
    limit_for,
    platforms_without_kernel,
    with_heads,
)
from mla_jax.tools.compare import draw_without_ties

# Each has the kind of weights, the heads and the tokens.
_UNABSORBED = ((None, 16, 3), ("int8", 16, 8), ("int8", 128, 300), ("fp8_block_w8a8", 128, 300))


def checks() -> Iterator[Case]:
    yield from qkv_checks("mla_preprocess", "deepseek-v3")
    for quant, heads, tokens in _UNABSORBED:
        yield Case(
            f"mla_preprocess {quant or 'bf16'}, unabsorbed, {heads} heads, {tokens} tokens",
            limit_for(quant),
            functools.partial(_unabsorbed_trial, with_heads(heads), quant, tokens),
            has_no_kernel_on=platforms_without_kernel(quant),
        )


def _unabsorbed_trial(
    config: mla.Config, quant: str | None, tokens: int, seed: int, backend: Backend
) -> Trial:
    weights = layer_weights(config, quant, 0)
    x = draw_without_ties(weights, tokens, seed)
    cos, sin = mla.rope_tables(config, np.arange(tokens) * 37 + seed)
    want = reference.mla_preprocess(x, weights, cos, sin, absorbed=False)

    def run() -> list[Array]:
        got = backend.bind(mla.mla_preprocess)(x, weights, cos, sin, absorbed=False)
        return [got.q_nope, got.q_rope]

    return Trial(run, [want.q_nope, want.q_rope])


BENCHMARKS = {
    "v3": Benchmark(functools.partial(qkv_workload, "deepseek-v3", 128)),
    "v3-16": Benchmark(functools.partial(qkv_workload, "deepseek-v3", 16)),
}
