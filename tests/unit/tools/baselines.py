"""Checks that a peer in `bench` does the work that we do."""

import jax
import numpy as np

from benchmarks.catalog import BENCHMARKS
from mla_jax.tools.bench import workloads
from tests.support import BF16, FP8, INT8, token_errors

# Each has the op, the weights, the cache, and a limit a little over its quantisers' noise.
BASELINES = [
    ("v3-16", "int8", BF16, 2e-2),
    ("v3-16", "int8_static", BF16, 2e-2),
    ("v4", "int8", BF16, 2e-2),
    ("v4-mixed", "fp8_block", BF16, 2e-2),
    ("matmul", "fp8", BF16, 2e-2),
    ("attention-16", "int8", FP8, 2e-2),
    ("prefill-16", "float", BF16, 2e-2),
    ("layer-16", "float", INT8, 3e-2),
    ("prefill-layer-16", "float", BF16, 2e-2),
    ("sparse-layer-16", "float", BF16, 2e-2),
    ("v4-layer-0", "fp8_block", BF16, 2e-2),
    ("v4-layer-4", "float", BF16, 2e-2),
    ("v4-layer-128", "float", BF16, 2e-2),
]
# These are plain JAX around our own op, and have no twin in PyTorch.
AROUND_OURS = [
    ("v3-x-codes", "int8", BF16, 2e-2),
    ("v3-q-fp8", "float", BF16, 1e-6),
    ("v3-q-int8", "float", BF16, 2e-3),
    ("v3-scaled-rows", "float", BF16, 1e-6),
]


def assert_baseline_agrees(ops, name, quant, cache_dtype, limit):
    setup = workloads.Setup("cpu", quant, cache_dtype, context=256)
    ours, base, *_ = BENCHMARKS[name].make(setup, 3)
    got = jax.tree.leaves(base.function(ops, *ops.load(base.arguments)))[0]
    want = jax.tree.leaves(ours.function(*ours.arguments))[0]
    assert token_errors(np.asarray(ops.cast(got, "float32")), want).max() < limit
