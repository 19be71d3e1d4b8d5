"""The options of `bench`."""

import argparse
import functools
import importlib.util
from collections.abc import Mapping

from mla_jax.tools.bench import cache_write, quantization_error, speed
from mla_jax.tools.bench.workloads import QUANTS, Benchmark
from mla_jax.tools.catalog import BENCHMARKS
from mla_jax.tools.options import CACHE_DTYPES, add_workloads, how_to_install, new_file, save

_TABLES = {"cache": cache_write.run, "error": quantization_error.run}


def configure(parser: argparse.ArgumentParser, known: Mapping[str, Benchmark] = BENCHMARKS) -> None:
    parser.set_defaults(run=functools.partial(_main, known))
    add = parser.add_argument
    add(
        "suite",
        nargs="?",
        choices=("speed", *_TABLES),
        default="speed",
        help="speed: each op beside its baselines; cache: a write at two cache sizes; "
        "error: what each quantisation costs",
    )
    add_workloads(parser, known)
    add("--quant", nargs="+", choices=QUANTS, help="kinds of weights (default: int8)")
    add("--cache", nargs="+", choices=CACHE_DTYPES, help="cache dtypes (default: bfloat16)")
    add("--with-xla", action="store_true", help='also time ours with implementation="xla"')
    add("--plot", type=new_file, metavar="FILE", help="also draw the times")
    add("--no-torch", action="store_true", help="leave PyTorch out")


def _main(
    known: Mapping[str, Benchmark], options: argparse.Namespace, parser: argparse.ArgumentParser
) -> bool:
    if options.suite in _TABLES:
        chosen = options.tokens, options.ops, options.quant, options.cache, options.with_xla
        if options.json or options.plot or options.context or any(chosen):
            parser.error(f"bench {options.suite} takes no options")
        _TABLES[options.suite]()
        return True
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error(f"--plot needs matplotlib: {how_to_install('notebooks')}")
    rows = []
    for row in speed.run(
        [known[name] for name in options.ops or known],
        options.tokens,
        options.quant or ["int8"],
        [CACHE_DTYPES[name] for name in options.cache or ["bfloat16"]],
        context=options.context,
        with_torch=not options.no_torch,
        with_xla=options.with_xla,
    ):
        rows.append(row)
        save(rows, options.json)  # A run that is cut short keeps its rows.
    if options.plot and rows:
        speed.plot(rows, options.plot)
    return True
