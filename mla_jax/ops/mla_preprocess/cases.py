"""What `check` and `bench` run of `mla_preprocess`."""

import functools
from collections.abc import Iterator

import numpy as np
from jax import Array

import mla_jax as mla
from mla_jax.ops.mla_preprocess import reference
from mla_jax.ops.mla_preprocess.eight_bit_cases import eight_bit_cases
from mla_jax.ops.qkv.shared_cases import qkv_checks, qkv_workload
from mla_jax.tools.bench.workloads import Benchmark
from mla_jax.tools.cases import (
    Backend,
    Case,
    Trial,
    layer_weights,
    limits_for,
    platforms_without_kernel,
    with_float_inputs,
    with_heads,
)
from mla_jax.tools.compare import draw_without_ties
from mla_jax.tuning import limits

# Each has the kind of weights, the heads and the tokens.
_UNABSORBED = ((None, 16, 3), ("int8", 16, 8), ("int8", 128, 300), ("fp8_block_w8a8", 128, 300))


def cases() -> Iterator[Case | Benchmark]:
    yield from qkv_checks("mla_preprocess", "deepseek-v3")
    for quant, heads, tokens in _UNABSORBED:
        yield Case(
            f"mla_preprocess {quant or 'bf16'}, unabsorbed, {heads} heads, {tokens} tokens",
            limits_for(quant),
            functools.partial(_unabsorbed_trial, with_heads(heads), quant, tokens),
            has_no_kernel_on=platforms_without_kernel(quant),
        )
    for quant in ("int8", "fp8"):
        trial = functools.partial(_weights_alone_trial, with_heads(16), quant)
        yield Case(f"mla_preprocess {quant} weights alone, 16 heads, 8 tokens", limits.HALF, trial)
    yield Benchmark("v3", functools.partial(qkv_workload, "deepseek-v3", 128))
    yield Benchmark("v3-16", functools.partial(qkv_workload, "deepseek-v3", 16))
    yield from eight_bit_cases()


def _unabsorbed_trial(
    config: mla.Config, quant: str | None, tokens: int, seed: int, backend: Backend
) -> Trial:
    return _q_trial(layer_weights(config, quant, 0), tokens, seed, backend, absorbed=False)


def _weights_alone_trial(config: mla.Config, quant: str, seed: int, backend: Backend) -> Trial:
    weights = with_float_inputs(layer_weights(config, quant, 0))
    return _q_trial(weights, 8, seed, backend, absorbed=True)


def _q_trial(
    weights: mla.Weights, tokens: int, seed: int, backend: Backend, *, absorbed: bool
) -> Trial:
    x = draw_without_ties(weights, tokens, seed)
    cos, sin = mla.rope_tables(weights.config, np.arange(tokens) * 37 + seed)
    want = reference.mla_preprocess(x, weights, cos, sin, absorbed=absorbed)

    def run() -> list[Array]:
        got = backend.bind(mla.mla_preprocess)(x, weights, cos, sin, absorbed=absorbed)
        return [got.q_nope, got.q_rope]

    return Trial(run, [want.q_nope, want.q_rope])
