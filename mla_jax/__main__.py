"""`python -m mla_jax demo | check | bench | report`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Each module's `configure` adds its options, and sets `run`.
_COMMANDS = {
    "demo": ("mla_jax.tools.demo", "run a prefill and some decode steps"),
    "check": ("mla_jax.tools.check", "compare every op with the reference"),
    "bench": ("mla_jax.tools.bench.command", "measure on the device at hand"),
    "report": ("mla_jax.tools.bench.report", "compile for a chip that need not be here"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="python -m mla_jax")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:  # Only the command that runs is imported.
            importlib.import_module(module).configure(subparser)
    options = parser.parse_args(arguments)
    return int(not options.run(options, parser))


if __name__ == "__main__":
    sys.exit(main())
