"""What `check` and `bench` run of `mla_prolog`."""

import functools
from collections.abc import Iterator

from mla_jax.ops.qkv.shared_cases import qkv_checks, qkv_workload
from mla_jax.tools.bench.workloads import Benchmark
from mla_jax.tools.cases import Case


def cases() -> Iterator[Case | Benchmark]:
    yield from qkv_checks("mla_prolog", "deepseek-v4")
    workload = functools.partial(qkv_workload, "deepseek-v4", 64)
    yield Benchmark("v4", workload)
    # Ascend's prolog keeps its down projections in bfloat16.
    yield Benchmark("v4-mixed", functools.partial(workload, has_float_down=True))
