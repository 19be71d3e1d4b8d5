"""Replaces the files of `save_layers` so that a crash at any point leaves one whole save.

Each save gives its shards and index names of their own, and config.json names the index. So the
one step that changes what a reader sees is the rename of config.json.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mla_jax.checkpoint.files import ADAPTER, CONFIG, blaming, read_json
from mla_jax.checkpoint.saved_key import OWN_FILE, read_saved

_DRAFT = ".mla-draft"


class Draft(NamedTuple):
    path: Path
    generation: int

    @property
    def index_file(self) -> Path:
        return self.path / f"mla-{self.generation}.safetensors.index.json"

    def shard(self, layer: int, layers: int) -> Path:
        return self.path / f"mla-{self.generation}-{layer + 1:05}-of-{layers:05}.safetensors"


def check_folder(root: Path) -> None:
    if (root / ADAPTER).exists():
        raise FileExistsError(f"{root} has {ADAPTER}, which would be applied to the saved weights")
    if not (path := root / CONFIG).exists():
        return
    fields = read_json(path)
    with blaming(path):
        saved = read_saved(fields)
    if saved is None:
        raise FileExistsError(
            f"{root} has a {CONFIG} that save_layers did not write, expected a new folder or an "
            "earlier save: the rest of that model would be lost"
        )


@contextlib.contextmanager
def drafting(root: Path) -> Iterator[Draft]:
    """A folder for the new files, which replace the earlier ones if the block ends well."""
    root.mkdir(parents=True, exist_ok=True)
    earlier = [found for name in os.listdir(root) if (found := OWN_FILE.fullmatch(name))]
    draft = Draft(root / _DRAFT, 1 + max((int(found[1]) for found in earlier), default=0))
    shutil.rmtree(draft.path, ignore_errors=True)  # A process that was killed leaves one.
    draft.path.mkdir()
    try:
        yield draft
        for path in sorted(draft.path.iterdir()):
            shutil.copymode(draft.path / CONFIG, path)  # safetensors lets only the owner read.
            _flush(path)
            if path.name != CONFIG:
                path.replace(root / path.name)
        _flush(root)
        (draft.path / CONFIG).replace(root / CONFIG)
        _flush(root)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    for found in earlier:
        (root / found[0]).unlink()


def _flush(path: Path) -> None:
    """Without this, a loss of power could keep a rename and lose what was written before it."""
    if os.name == "posix":  # Windows can neither open a folder nor flush what is only read.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
