"""`python -m mla_jax demo | check | bench`."""

import argparse
import sys
from collections.abc import Sequence

from mla_jax.bench import cache_write, quantization_error
from mla_jax.cli import check, demo
from mla_jax.quantization import CODES

_BENCHMARKS = {"cache": cache_write, "error": quantization_error}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "bench":
        _BENCHMARKS[options.suite].run()
        return 0
    if options.command == "check":
        return int(not check.run(options.interpret))
    if options.checkpoint is None:
        if options.layer is not None:
            parser.error("--layer needs --checkpoint")
        return int(not demo.run(options.quant or "int8"))
    try:
        weights = demo.load(options.checkpoint, options.layer or 0, options.quant)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    return int(not demo.show_all({options.checkpoint: weights}))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mla_jax")
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("demo", help="run a prefill and some decode steps").add_argument
    add("--checkpoint", metavar="PATH", help="a folder or hub id; by default, random weights")
    add("--layer", type=int, help="of the checkpoint (default: 0)")
    add("--quant", choices=[*CODES, "float"], help="default: the checkpoint's own, or int8")

    add = commands.add_parser("check", help="compare every op with the reference").add_argument
    add(
        "--interpret",
        action="append",
        nargs="?",
        const="tpu",
        default=[],
        choices=("tpu", "gpu"),
        help="also check these kernels in their interpreter, which takes minutes (default: tpu)",
    )

    add = commands.add_parser("bench", help="measure on the device at hand").add_argument
    add(
        "suite",
        nargs="?",
        choices=_BENCHMARKS,
        default="cache",
        help="cache: a write at two cache sizes; error: what each quantisation costs",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
