"""What the commands' options have in common."""

import argparse
import json
from collections.abc import Collection
from pathlib import Path

from mla_jax.cache.row_formats import next_dtypes
from mla_jax.runtime.types import FP8
from mla_jax.tools.bench.workloads import CONTEXT
from mla_jax.tools.cases import SCALED_ROWS, CacheDtype

CACHE_DTYPES: dict[str, CacheDtype] = {
    **{str(dtype): dtype for dtype in next_dtypes()},
    "fp8": FP8,
    SCALED_ROWS: SCALED_ROWS,
}


def add_workloads(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    add = parser.add_argument
    add("--ops", nargs="+", choices=names, help="default: all")
    add("--tokens", nargs="+", type=positive, metavar="T", help="default: 1 to 4096")
    add("--context", type=positive, metavar="KEYS", help=f"a sequence (dense default: {CONTEXT})")
    add("--json", type=new_file, metavar="FILE", help="also save the figures")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a positive integer")
    return int(text)


def new_file(text: str) -> Path:
    """Checked ahead of a run that takes minutes."""
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a file in a folder that exists")
    return Path(text)


def save(rows: object, path: Path | None) -> None:
    if path is not None:
        path.write_text(json.dumps(rows, indent=1) + "\n")


def how_to_install(extra: str) -> str:
    """It names the clone, since the package of our name on an index is somebody else's."""
    return f"run pip install -e '.[{extra}]' in your clone of mla_jax"
