"""The benchmarks of the wheel, and those of this folder."""

from benchmarks import prefill, sparse, v4
from mla_jax.tools import catalog

BENCHMARKS = catalog.BENCHMARKS | {
    case.name: case for module in (prefill, sparse, v4) for case in module.cases()
}
