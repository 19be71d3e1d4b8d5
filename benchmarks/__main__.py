"""`python -m benchmarks bench | report | kernels | moves | selection | survey`."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks import kernels, moves, selection, survey
from benchmarks.catalog import BENCHMARKS
from benchmarks.sparse import LONG_CONTEXT
from mla_jax.tools.bench import command, report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    note = f"In V3.2 and V4, --context is {LONG_CONTEXT} by default."
    for name, configure, summary in (
        ("bench", command.configure, "mla_jax's bench, with more --ops"),
        ("report", report.configure, "mla_jax's report, with more --ops"),
        ("kernels", kernels.configure, "each kernel's traffic and loops, compiled for an H100"),
    ):
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=note)
        configure(subparser, BENCHMARKS)
    moves.configure(commands.add_parser("moves", help="time pages that move, and save weights"))
    selection.configure(commands.add_parser("selection", help="time V3.2's scores and top-k"))
    survey.configure(commands.add_parser("survey", help="on a GPU: check, and time the peers"))
    options = parser.parse_args(arguments)
    return int(not options.run(options, parser))


if __name__ == "__main__":
    sys.exit(main())
