"""The one list of cases, for `check`, `bench`, `report` and the tests.

It is what `cases()` yields in the `cases.py` of every op, layer and Ascend operator.
A new one needs no line here.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Iterator

from mla_jax import ascend, layers, ops
from mla_jax.tools.bench.workloads import Benchmark
from mla_jax.tools.cases import Case


def all_cases() -> Iterator[Case | Benchmark]:
    for package in (ops, layers, ascend):
        for folder in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if folder.ispkg and importlib.util.find_spec(f"{folder.name}.cases") is not None:
                yield from importlib.import_module(f"{folder.name}.cases").cases()


def all_checks() -> list[Case]:
    return [case for case in all_cases() if isinstance(case, Case)]


BENCHMARKS = {case.name: case for case in all_cases() if isinstance(case, Benchmark)}
