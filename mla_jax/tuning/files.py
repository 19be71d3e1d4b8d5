"""The JSON file of winners. Nothing in it is ever run or imported."""

import functools
import hashlib
import json
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib

from mla_jax.runtime import checks, winners
from mla_jax.runtime.winners import Entry, Key

FORMAT, VERSION = "mla_jax tuning", 1


class Versions(NamedTuple):
    """What a winner was found with. XLA is a contender, and compiles all the others."""

    mla_jax: str
    jax: str
    jaxlib: str


_Stored = dict[tuple[Key, Versions], Entry]
_FIELD_TYPES = {
    **dict.fromkeys(Key._fields + Versions._fields, (str,)),
    "tiling": (dict, type(None)),
    "prefers_xla": (bool,),
}


class _Unreadable(Exception):
    """The message says what is wrong with a file, or an entry."""


def load_tuning(path: str | os.PathLike[str]) -> int:
    """Takes the winners that `autotune(...).save` stored into use.

    A corrupt file or entry is ignored with a warning. So is an entry from another version of
    mla_jax or JAX, unless the file also has it for these.

    Args:
      path: the JSON file.

    Returns:
      How many winners were taken.

    Raises:
      OSError: the file is missing or cannot be read.
      TypeError: `path` is no string or path.
    """
    _check_path(path)
    try:
        stored = _parse(Path(path).read_bytes(), path)
    except _Unreadable as cause:
        warnings.warn(f"{path} is ignored: {cause}", stacklevel=2)
        return 0
    ours = _current_versions()
    entries = {key: entry for (key, versions), entry in stored.items() if versions == ours}
    stale = [versions for key, versions in stored if key not in entries]
    for versions in dict.fromkeys(stale):
        changes = " and ".join(
            f"{name} {then}, not {now}"
            for name, then, now in zip(Versions._fields, versions, ours, strict=True)
            if then != now
        )
        warnings.warn(
            f"{path} has stale entries, which are ignored: {stale.count(versions)} tuned with "
            f"{changes}. Run autotune again",
            stacklevel=2,
        )
    winners.remember(entries)
    return len(entries)


def save(path: str | os.PathLike[str], entries: Mapping[Key, Entry]) -> None:
    _check_path(path)
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path is {str(path)!r}, expected a regular file or a new one")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path is {str(path)!r}, expected one in a folder that exists")
    content = target.read_bytes() if target.exists() else b""
    try:
        stored = _parse(content, path) if content else {}
    except _Unreadable as cause:
        raise ValueError(
            f"path is {str(path)!r}, expected a new file or one of tunings, but {cause}. "
            "Delete it, or save elsewhere"
        ) from None
    stored |= {(key, _current_versions()): entry for key, entry in entries.items()}
    rows = [_to_row(*place, stored[place]) for place in sorted(stored)]
    document = {"format": FORMAT, "version": VERSION, "entries": rows}
    _replace(target, json.dumps(document, indent=1) + "\n")


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {checks.describe(path)}, expected a str or a Path")


def _replace(target: Path, text: str) -> None:
    """A rename within one file system is atomic, so a reader never sees half a file."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _parse(content: bytes, path: str | os.PathLike[str]) -> _Stored:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _Unreadable(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _Unreadable("it is not a tuning file of mla_jax")
    if document.get("version") != VERSION:
        raise _Unreadable(f"its format has version {document.get('version')!r}, not {VERSION}")
    if not isinstance(document.get("entries"), list):
        raise _Unreadable("it has no list of entries")
    stored = {}
    for number, row in enumerate(document["entries"]):
        try:
            key, versions, entry = _from_row(row)
        except _Unreadable as cause:
            warnings.warn(f"entry {number} of {path} is ignored: {cause}", stacklevel=3)
        else:
            stored[key, versions] = entry
    return stored


def _to_row(key: Key, versions: Versions, entry: Entry) -> dict[str, object]:
    tiling = None if entry.tiling is None else json.loads(entry.tiling)
    return key._asdict() | versions._asdict() | {"tiling": tiling, "prefers_xla": entry.prefers_xla}


def _from_row(row: object) -> tuple[Key, Versions, Entry]:
    if not isinstance(row, dict):
        raise _Unreadable(f"it is {checks.describe(row)}, expected an object")
    for name, types in _FIELD_TYPES.items():
        if name not in row:
            raise _Unreadable(f"it has no {name}")
        if not isinstance(row[name], types):
            found = checks.describe(row[name])
            raise _Unreadable(f"its {name} is {found}, expected a {types[0].__name__}")
    if row["tiling"] is None and not row["prefers_xla"]:
        raise _Unreadable("neither a tiling nor XLA won it")
    tiling = None if row["tiling"] is None else winners.fields_to_json(row["tiling"])
    key = Key(*(row[name] for name in Key._fields))
    versions = Versions(*(row[name] for name in Versions._fields))
    return key, versions, Entry(tiling, row["prefers_xla"])


def _current_versions() -> Versions:
    # The package imports this module, so this module cannot import the package.
    release = sys.modules["mla_jax"].__version__
    return Versions(f"{release}+{_source_digest()}", jax.__version__, jaxlib.__version__)


@functools.cache
def _source_digest() -> str:
    """A kernel, or an op's XLA form, can change in a clone while the release's number stays."""
    digest = hashlib.sha256()
    for package in ("mla_jax", "pallas_kernels"):
        for source in _sources(resources.files(package)):
            digest.update(source.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]


def _sources(folder: Traversable) -> Iterator[Traversable]:
    """Hidden files, such as an editor's, are not installed and must not count."""
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.name.startswith("."):
            continue
        if child.is_dir():
            yield from _sources(child)
        elif child.name.endswith(".py"):
            yield child
