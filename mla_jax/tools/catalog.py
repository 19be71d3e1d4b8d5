"""Finds the `cases.py` of every op and layer, so that a new folder needs no line here."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Iterator
from types import ModuleType

from mla_jax import layers, ops
from mla_jax.tools.bench.workloads import Benchmark
from mla_jax.tools.cases import Case


def _modules() -> Iterator[ModuleType]:
    for package in (ops, layers):
        for folder in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if importlib.util.find_spec(f"{folder.name}.cases") is not None:
                yield importlib.import_module(f"{folder.name}.cases")


def all_checks() -> list[Case]:
    return [case for module in _modules() for case in module.checks()]


BENCHMARKS: dict[str, Benchmark] = {
    name: benchmark
    for module in _modules()
    for name, benchmark in getattr(module, "BENCHMARKS", {}).items()
}
