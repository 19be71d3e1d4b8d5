"""`python -m mla_jax demo | check | bench`."""

import argparse
import sys
from collections.abc import Sequence

from mla_jax.bench import cache_write
from mla_jax.cli import check, demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mla_jax")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run a prefill and some decode steps at DeepSeek's sizes")
    checker = commands.add_parser("check", help="compare every op with the NumPy reference")
    checker.add_argument(
        "--interpret", action="store_true", help="also check the TPU kernels in the interpreter"
    )
    commands.add_parser("bench", help="time a cache write into a small and a large cache")
    options = parser.parse_args(arguments)
    if options.command == "bench":
        cache_write.run()
        return 0
    passed = demo.run() if options.command == "demo" else check.run(interpret=options.interpret)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
