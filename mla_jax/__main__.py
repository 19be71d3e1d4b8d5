"""`python -m mla_jax demo | check | bench | report`."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mla_jax.bench import cache_write, quantization_error, report, speed, workloads
from mla_jax.bench.hardware import HARDWARE
from mla_jax.cli import check, demo
from mla_jax.quantization import CODES

_TABLES = {"cache": cache_write, "error": quantization_error}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    return int(not options.run(options, parser))


def _demo(options: Any, parser: argparse.ArgumentParser) -> bool:
    if options.checkpoint is None:
        if options.layer is not None:
            parser.error("--layer needs --checkpoint")
        return demo.run(options.quant or "int8")
    try:
        weights = demo.load(options.checkpoint, options.layer or 0, options.quant)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    return demo.show_all({options.checkpoint: weights})


def _bench(options: Any, parser: argparse.ArgumentParser) -> bool:
    if options.suite in _TABLES:
        if options.json or options.plot or options.tokens or options.ops:
            parser.error(f"bench {options.suite} takes no options")
        _TABLES[options.suite].run()
        return True
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error('--plot needs matplotlib: pip install "mla-jax[notebooks]"')
    rows = speed.run(options.ops or workloads.NAMES, options.tokens, not options.no_torch)
    _save(rows, options.json)
    if options.plot:
        speed.plot(rows, options.plot)
    return True


def _report(options: Any, parser: argparse.ArgumentParser) -> bool:
    if problem := report.missing_compiler(options.target):
        parser.error(problem)
    names = options.ops or workloads.NAMES
    _save(report.run(options.target, names, options.tokens, options.quant), options.json)
    return True


def _save(rows: Any, path: Path | None) -> None:
    if path is not None:
        path.write_text(json.dumps(rows, indent=1) + "\n")


def _token_count(text: str) -> int:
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

    def command(name: str, run: Any, summary: str) -> Any:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    def add_workloads(add: Any) -> None:
        add("--ops", nargs="+", choices=workloads.NAMES, help="default: all")
        add("--tokens", nargs="+", type=_token_count, metavar="T", help="default: 1 to 4096")
        add("--json", type=_new_file, metavar="FILE", help="also save the figures")

    add = command("demo", _demo, "run a prefill and some decode steps")
    add("--checkpoint", metavar="PATH", help="a folder or hub id; by default, random weights")
    add("--layer", type=int, help="of the checkpoint (default: 0)")
    add("--quant", choices=[*CODES, "float"], help="default: the checkpoint's own, or int8")

    add = command(
        "check", lambda o, _: check.run(o.interpret), "compare every op with the reference"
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
        "error: what each quantisation costs",
    )
    add_workloads(add)
    add("--plot", type=_new_file, metavar="FILE", help="also draw the times")
    add("--no-torch", action="store_true", help="leave PyTorch out")

    add = command("report", _report, "compile for a chip that need not be here")
    add("--target", required=True, choices=HARDWARE)
    add("--quant", choices=CODES, default="int8", help="of our weights; plain JAX always has int8")
    add_workloads(add)
    return parser


if __name__ == "__main__":
    sys.exit(main())
