"""`python -m mla_jax demo | check | bench | report`."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from mla_jax.cache.row_formats import next_dtypes
from mla_jax.quant.schemes import SCHEMES
from mla_jax.runtime.types import FP8
from mla_jax.tools import catalog, check, demo
from mla_jax.tools.bench import cache_write, quantization_error, report, selection, speed, workloads
from mla_jax.tools.bench.hardware import HARDWARE
from mla_jax.tools.cases import SCALED_ROWS, CacheDtype

_TABLES = {"cache": cache_write, "error": quantization_error, "selection": selection}
_CACHE_DTYPES: dict[str, CacheDtype] = {
    **{str(dtype): dtype for dtype in next_dtypes()},
    "fp8": FP8,
    SCALED_ROWS: SCALED_ROWS,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    return int(not options.run(options, parser))


def _demo(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    if options.checkpoint is None:
        if options.layer is not None:
            parser.error("--layer needs --checkpoint")
        return demo.run(options.quant or "int8")
    try:
        weights = demo.load(options.checkpoint, options.layer or 0, options.quant)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    return demo.show_all({options.checkpoint: weights})


def _check(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    cases = catalog.all_checks()
    for text in options.only:
        if not any(text in case.name for case in cases):
            names = "".join(f"\n  {case.name}" for case in cases)
            parser.error(f"--only got {text!r}, expected a part of one of these names:{names}")
    if options.only:
        cases = [case for case in cases if any(text in case.name for text in options.only)]
    return check.run(cases, options.interpret, options.repeats, options.timeout)


def _bench(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    if options.suite in _TABLES:
        chosen = options.tokens, options.ops, options.quant, options.cache, options.with_xla
        if options.json or options.plot or options.context or any(chosen):
            parser.error(f"bench {options.suite} takes no options")
        _TABLES[options.suite].run()
        return True
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error('--plot needs matplotlib: pip install "mla-jax[notebooks]"')
    rows = []
    names = options.ops or list(catalog.BENCHMARKS)
    for row in speed.run(
        names,
        options.tokens,
        options.quant or ["int8"],
        [_CACHE_DTYPES[name] for name in options.cache or ["bfloat16"]],
        context=options.context,
        with_torch=not options.no_torch,
        with_xla=options.with_xla,
    ):
        rows.append(row)
        _save(rows, options.json)  # A run that is cut short keeps its rows.
    if options.plot and rows:
        speed.plot(rows, options.plot)
    return True


def _report(options: argparse.Namespace, parser: argparse.ArgumentParser) -> bool:
    known = report.names_for(options.target)
    names = options.ops or known
    cache_dtype = _CACHE_DTYPES[options.cache]
    if unknown := [name for name in names if name not in known]:
        parser.error(
            f"--ops has {unknown[0]}, expected one of {', '.join(known)}: "
            "the TPU model reads programs of one kernel"
        )
    if problem := report.missing_compiler(options.target):
        parser.error(problem)
    rows = report.run(
        options.target, names, options.tokens, options.quant, cache_dtype, options.context
    )
    _save(rows, options.json)
    return True


def _save(rows: object, path: Path | None) -> None:
    if path is not None:
        path.write_text(json.dumps(rows, indent=1) + "\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a positive integer")
    return int(text)


def _new_file(text: str) -> Path:
    """Checked ahead of a run that takes minutes."""
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a file in a folder that exists")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mla_jax")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., bool], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    def add_workloads(add: Callable[..., object]) -> None:
        add("--ops", nargs="+", choices=catalog.BENCHMARKS, help="default: all")
        add("--tokens", nargs="+", type=_count, metavar="T", help="default: 1 to 4096")
        add(
            "--context",
            type=_count,
            metavar="KEYS",
            help=f"a sequence (default: {workloads.CONTEXT}; sparse, {workloads.SPARSE_CONTEXT})",
        )
        add("--json", type=_new_file, metavar="FILE", help="also save the figures")

    add = command("demo", _demo, "run a prefill and some decode steps")
    add("--checkpoint", metavar="PATH", help="a folder or hub id; by default, random weights")
    add("--layer", type=int, help="of the checkpoint (default: 0)")
    add("--quant", choices=[*SCHEMES, "float"], help="default: the checkpoint's own, or int8")

    add = command("check", _check, "compare every op with the reference")
    add("--only", nargs="+", default=[], metavar="TEXT", help="the cases whose names have any TEXT")
    add(
        "--repeats",
        type=_count,
        default=check.REPEATS,
        metavar="N",
        help="on an accelerator, further runs of a case that must match (default: %(default)s)",
    )
    add(
        "--timeout",
        type=_count,
        metavar="SECONDS",
        help=f"for one case (default: {check.TIMEOUT}; interpreting, {check.INTERPRETER_TIMEOUT})",
    )
    add(
        "--interpret",
        action="append",
        nargs="?",
        const="tpu",
        default=[],
        choices=("tpu", "gpu"),
        help="also check these kernels in their interpreter, which takes minutes (default: tpu)",
    )

    add = command("bench", _bench, "measure on the device at hand")
    add(
        "suite",
        nargs="?",
        choices=("speed", *_TABLES),
        default="speed",
        help="speed: each op beside its baselines; cache: a write at two cache sizes; "
        "error: what each quantisation costs; selection: the indexer's scores and top-k",
    )
    add_workloads(add)
    add("--quant", nargs="+", choices=workloads.QUANTS, help="kinds of weights (default: int8)")
    add("--cache", nargs="+", choices=_CACHE_DTYPES, help="cache dtypes (default: bfloat16)")
    add("--with-xla", action="store_true", help='also time ours with implementation="xla"')
    add("--plot", type=_new_file, metavar="FILE", help="also draw the times")
    add("--no-torch", action="store_true", help="leave PyTorch out")

    add = command("report", _report, "compile for a chip that need not be here")
    add("--target", required=True, choices=HARDWARE)
    add("--quant", choices=workloads.QUANTS, default="int8", help="the kind of weights")
    add("--cache", choices=_CACHE_DTYPES, default="bfloat16", help="the cache's dtype")
    add_workloads(add)
    return parser


if __name__ == "__main__":
    sys.exit(main())
