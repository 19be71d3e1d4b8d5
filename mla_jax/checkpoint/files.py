"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from mla_jax import checks

CONFIG = "config.json"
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

    def _allowed(self) -> list[Path]:
        """The hub's cache links each file of `snapshots/<commit>` into a folder of blobs."""
        root = self.root.resolve()
        repos = [folder.parent for folder in root.parents if folder.name == "snapshots"]
        return [root, *((at / "blobs").resolve() for repo in repos for at in (repo, repo.parent))]

    def names(self) -> list[str]:
        return sorted(path.name for path in self.root.iterdir())


@dataclasses.dataclass(frozen=True)
class Hub:
    """Downloads each file when it is first asked for, with the hub's own progress bar."""

    repo_id: str
    commit: str

    def __str__(self) -> str:
        return f"the hub repository {self.repo_id}"

    def find(self, name: str) -> Path | None:
        import huggingface_hub  # slow to import, and folders do without it
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.repo_id, name, revision=self.commit))
        except errors.EntryNotFoundError:  # or it is not cached, and the hub is out of reach
            return None

    def names(self) -> list[str]:
        import huggingface_hub

        return huggingface_hub.list_repo_files(self.repo_id, revision=self.commit)


Files = Folder | Hub


def open_files(source: Any, revision: str | None) -> Files:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"path_or_hub_id must be a path or a string, got {checks.describe(source)}")
    path = Path(source).expanduser()
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision was given, but {path} is a local path: drop it")
        if not path.is_dir():
            raise ValueError(f"{path} is a file, expected the folder that holds {CONFIG}")
        return Folder(path)
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise FileNotFoundError(f"{path} does not exist, and is not a hub id such as 'owner/model'")
    return _open_hub(source, revision)


def _open_hub(repo_id: str, revision: str | None) -> Hub:
    import huggingface_hub

    try:
        config = huggingface_hub.hf_hub_download(repo_id, CONFIG, revision=revision)
    except (OSError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{repo_id} is not a folder, and the hub did not give its {CONFIG}: {error}"
        ) from error
    # Every file then comes from one commit, even if the branch moves meanwhile.
    return Hub(repo_id, Path(config).parent.name)


def is_inside(name: Any) -> bool:
    """Whether a name from an index stays under the folder that it is joined to."""
    if not isinstance(name, str) or re.search(r"[\\:\0]", name):
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file: run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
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
