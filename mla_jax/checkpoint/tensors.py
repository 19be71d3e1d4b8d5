"""A checkpoint's tensors by name. A shard is fetched, and a tensor's rows read, only on demand."""

import bisect
import dataclasses
import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mla_jax.checkpoint.fields import Fields
from mla_jax.checkpoint.files import CONFIG, Files, is_inside, read_json, refuse_lfs_pointer
from mla_jax.runtime import checks

_SINGLE, _INDEX = ".safetensors", ".safetensors.index.json"
_DTYPES: dict[str, DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I64": np.int64,
    "U64": np.uint64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def read(self, rows: slice | None = None) -> np.ndarray:
        """Read from the file, since safetensors gives NumPy no 8-bit floats."""
        shape, skipped = self.shape, 0
        if rows is not None:
            shape = (rows.stop - rows.start, *shape[1:])
            skipped = rows.start * math.prod(shape[1:]) * self.dtype.itemsize
        size = math.prod(shape) * self.dtype.itemsize
        data = np.fromfile(self.path, np.uint8, size, offset=self.start + skipped)
        return data.view(self.dtype).reshape(shape)


class Tensors:
    def __init__(self, files: Files, named_file: object) -> None:
        """`named_file` is config.json's `transformers_weights`, or None."""
        self._files = files
        self._shards: dict[str, _Shard] = {}
        self._shard_names = self._read_index(*_find_weights(files, named_file))
        # A mixture of experts has 100,000 names, and each layer asks for dozens of prefixes.
        self._sorted = sorted(self._shard_names)

    def __str__(self) -> str:
        return str(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._shard_names

    def under(self, prefix: str) -> list[str]:
        """What follows the prefix, in each name that has it."""
        start, stop = (
            find(self._sorted, prefix, key=lambda name: name[: len(prefix)])
            for find in (bisect.bisect_left, bisect.bisect_right)
        )
        return [name[len(prefix) :] for name in self._sorted[start:stop]]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise ValueError(f"{self._files} has no tensor {name}")
        shard = self._shard_names[name]
        if not is_inside(shard):
            raise ValueError(
                f"the index of {self._files} puts {name} in {shard!r}, "
                "expected a file inside the checkpoint"
            )
        if shard not in self._shards:
            if (path := self._files.find(shard)) is None:
                raise FileNotFoundError(
                    f"{shard}, which holds {name}, is missing from {self._files}"
                )
            self._shards[shard] = _Shard(path)
        return self._shards[shard].tensor(name)

    def _read_index(self, name: str, path: Path) -> Fields:
        if name.endswith(_SINGLE):
            self._shards[name] = _Shard(path)
            return dict.fromkeys(self._shards[name].header, name)
        if not isinstance(shard_names := read_json(path).get("weight_map"), dict):
            raise ValueError(f"{path} has no weight_map from tensors to files")
        return shard_names


def _find_weights(files: Files, named_file: object) -> tuple[str, Path]:
    """The one file or the index, in transformers' order of preference."""
    if named_file is not None:
        return _find_named(files, named_file)
    for name in (f"model{_SINGLE}", f"model{_INDEX}"):
        if path := files.find_optional(name):
            return name, path
    if (path := files.find(name := _only_candidate(files))) is None:
        raise FileNotFoundError(f"{name} in {files} is not a readable file")
    return name, path


def _find_named(files: Files, name: object) -> tuple[str, Path]:
    found = f"transformers_weights is {checks.describe(name)} in the {CONFIG} of {files}"
    if not (isinstance(name, str) and is_inside(name) and name.endswith((_SINGLE, _INDEX))):
        raise ValueError(f"{found}, expected a *{_SINGLE} or *{_INDEX} inside the checkpoint")
    if (path := files.find(name)) is None:
        raise FileNotFoundError(f"{found}, which has no such file")
    return name, path


def _only_candidate(files: Files) -> str:
    """For tools that choose their own names, such as msmodelslim."""
    names = [name for name in files.names() if not name.startswith(".")]
    # Its export may have other tensors beside the weights, and a shorter name for the index.
    own = [name for name in names if name.startswith("quant_model_weight")]
    index_ending = ".index.json" if own else _INDEX
    indexes = [name for name in own or names if name.endswith(index_ending)]
    found = indexes or [name for name in own or names if name.endswith(_SINGLE)]
    if len(found) == 1 and "-of-" not in found[0]:
        return found[0]
    files.check_is_reachable(f"model{_SINGLE} or model{_INDEX}")
    if found:
        raise FileNotFoundError(f"{files} has {found[:3]}, but no model{_INDEX}")
    if pickles := [name for name in names if name.endswith((".bin", ".pt", ".pth"))]:
        raise ValueError(
            f"{files} has only pickled weights, such as {pickles[0]}. Those can run code "
            "as they load: read them with torch.load(weights_only=True), and write "
            f"model{_SINGLE} with safetensors.torch.save_file"
        )
    if any(name.endswith(".gguf") for name in names):
        raise FileNotFoundError(f"{files} is in GGUF, expected model{_SINGLE}")
    raise FileNotFoundError(f"{files} has no model{_SINGLE} or model{_INDEX}")


class _Shard:
    def __init__(self, path: Path) -> None:
        refuse_lfs_pointer(path)
        import safetensors  # here, so that the ops need only JAX and chex

        try:
            with safetensors.safe_open(path, framework="numpy"):
                pass  # it has checked every shape and offset against the file's size
        except (safetensors.SafetensorError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated, or is not a safetensors file: {error}"
            ) from None
        with path.open("rb") as file:
            self.header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._path, self._data_start = path, file.tell()
        self.header.pop("__metadata__", None)

    def tensor(self, name: str) -> Tensor:
        if name not in self.header:
            raise ValueError(f"{self._path} has no tensor {name}, though the index says so")
        entry = self.header[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(
                f"{name} in {self._path} has dtype {entry['dtype']}, which we do not read"
            )
        dtype = np.dtype(_DTYPES[entry["dtype"]])
        start = self._data_start + entry["data_offsets"][0]
        return Tensor(name, self._path, dtype, tuple(entry["shape"]), start)
