"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from mla_jax.checkpoint.fields import Fields
from mla_jax.checkpoint.hub import Hub, open_hub
from mla_jax.runtime import checks

CONFIG = "config.json"
ADAPTER = "adapter_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LFS_POINTER = b"version https://git-lfs"
# The largest real indexes are about 30 MB.
_MAX_JSON_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class Folder:
    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def find(self, name: str) -> Path | None:
        path = self.root / name
        if not path.is_file():
            return None
        if not any(path.resolve().is_relative_to(allowed) for allowed in self._allowed()):
            raise ValueError(
                f"{path} is a link to {path.resolve()}, expected a file inside the checkpoint"
            )
        return path

    def find_optional(self, name: str) -> Path | None:
        return self.find(name)

    def check_is_reachable(self, wanted: str) -> None:
        """A folder always is."""

    def _allowed(self) -> list[Path]:
        """The hub's cache links each file of `snapshots/<commit>` into a folder of blobs."""
        root = self.root.resolve()
        repos = [folder.parent for folder in root.parents if folder.name == "snapshots"]
        return [root, *((at / "blobs").resolve() for repo in repos for at in (repo, repo.parent))]

    def names(self) -> list[str]:
        return sorted(path.name for path in self.root.iterdir())


Files = Folder | Hub


def open_files(source: object, revision: str | None, name: str = "path_or_hub_id") -> Files:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{name} must be a path or a string, got {checks.describe(source)}")
    path = Path(source).expanduser()
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision was given, but {path} is a local path: drop it")
        if not path.is_dir():
            raise ValueError(f"{path} is a file, expected the folder that holds {CONFIG}")
        return Folder(path)
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise FileNotFoundError(f"{path} does not exist, and is not a hub id such as 'owner/model'")
    return open_hub(source, revision, CONFIG, ADAPTER)  # An adapter may come with no config.


def find_config(files: Files) -> Path:
    if (path := files.find(CONFIG)) is not None:
        return path
    if (adapter := files.find_optional(ADAPTER)) is not None:
        base = read_json(adapter).get("base_model_name_or_path")
        raise ValueError(
            f"{files} has an adapter but no {CONFIG}, expected a base model: pass that"
            f"{f', which it calls {base!r},' if base else ''} with this as adapter="
        )
    raise FileNotFoundError(f"{files} has no {CONFIG}")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Errors name the file whose settings are being read."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def is_inside(name: object) -> bool:
    """Whether a name from an index stays under the folder that it is joined to."""
    if not isinstance(name, str) or re.search(r"[\\:\0]", name):
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull`")


def read_json(path: Path) -> Fields:
    refuse_lfs_pointer(path)
    if (size := path.stat().st_size) > _MAX_JSON_BYTES:
        raise ValueError(f"{path} has {size} bytes, expected at most {_MAX_JSON_BYTES}")
    try:
        found = json.loads(path.read_bytes())  # from bytes it reads a BOM, and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds a {type(found).__name__}, expected a JSON object")
    return found
