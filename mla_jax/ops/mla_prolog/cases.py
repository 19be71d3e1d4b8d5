"""What `check` and `bench` run of `mla_prolog`."""

import functools
from collections.abc import Iterator

from mla_jax.ops.qkv.shared_cases import qkv_checks, qkv_workload
from mla_jax.tools.bench.workloads import Benchmark
from mla_jax.tools.cases import Case


def checks() -> Iterator[Case]:
    return qkv_checks("mla_prolog", "deepseek-v4")


BENCHMARKS = {
    "v4": Benchmark(functools.partial(qkv_workload, "deepseek-v4", 64)),
    # Ascend's prolog keeps its down projections in bfloat16.
    "v4-mixed": Benchmark(functools.partial(qkv_workload, "deepseek-v4", 64, has_float_down=True)),
}
