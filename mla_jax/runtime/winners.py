"""The winners of tuning that this process uses."""

import dataclasses
import hashlib
import json
import threading
import warnings
from collections.abc import Mapping
from typing import NamedTuple, Protocol, Self, TypeVar, runtime_checkable

import jax

from mla_jax.runtime.types import SomeTiling
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.device import Device
from pallas_kernels.common.records import summary
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.common.types import placeholder

Operands = TypeVar("Operands")


@runtime_checkable
class _WithExtras(Protocol):
    def for_tuning(self) -> object: ...


class Key(NamedTuple):
    """What a winner holds for. It is all text, so that a file stores it as it is."""

    stage: str
    device: str
    shapes: str  # of the operands' arrays, with their dtypes
    options: str  # a digest of the operands' structure and static fields

    @classmethod
    def of(cls, stage: str, operands: object, device: Device) -> Self:
        if isinstance(operands, _WithExtras):
            operands = operands.for_tuning()
        leaves, structure = jax.tree.flatten(jax.tree.map(_one_page, operands, is_leaf=_is_cache))
        if device.interpret:
            where = f"{device.platform} interpreter"
        else:
            where = f"{device.kind}, cores={device.cores}"
        options = hashlib.sha256(str(structure).encode()).hexdigest()[:16]
        return cls(stage, where, " ".join(map(summary, leaves)), options)


def _is_cache(node: object) -> bool:
    return isinstance(node, CacheArray)


def _one_page(node: object) -> object:
    """A cache's page count is left out, so that a small one can stand in for one that fills HBM."""
    if not isinstance(node, CacheArray):
        return node
    shape = *node.array.shape[: node.layer_axes], 1, *node.shape[1:]
    return dataclasses.replace(node, array=placeholder(shape, node.array.dtype))


class Entry(NamedTuple):
    """A winner as it is remembered."""

    tiling: str | None  # from `to_json`
    prefers_xla: bool


class Winner(NamedTuple):
    """The best kernel is kept even where XLA won, for the calls that name an implementation."""

    tiling: SomeTiling | None  # None if every one was dropped
    prefers_xla: bool

    def choose(self, *, is_named: bool) -> SomeTiling | None:
        """None is XLA."""
        return None if self.prefers_xla and not is_named else self.tiling

    def entry(self) -> Entry:
        return Entry(None if self.tiling is None else to_json(self.tiling), self.prefers_xla)


@dataclasses.dataclass(frozen=True, eq=False)
class _Table:
    """It hashes by identity, since every call of a jitted function hashes it."""

    entries: Mapping[Key, Entry]


# Its value is part of every jit's cache key, so programs are traced again when winners arrive.
_in_use = jax.make_user_context(default_value=_Table({}))
_lock = threading.Lock()


def fields_to_json(fields: Mapping[str, object]) -> str:
    """Equal fields give equal text, which is how a stored tiling is recognised."""
    return json.dumps(fields, sort_keys=True, default=str)


def to_json(tiling: SomeTiling) -> str:
    assert dataclasses.is_dataclass(tiling)
    return fields_to_json(dataclasses.asdict(tiling))


def remember(entries: Mapping[Key, Entry]) -> None:
    """Takes these into use, on every thread."""
    with _lock:
        known = _in_use.get_global().entries
        if (merged := {**known, **entries}) != known:
            _in_use.set_global(_Table(merged))


def find(
    stage: str, kind: type[Tiling[Operands]], operands: Operands, device: Device
) -> Winner | None:
    """An entry only picks among the kernel's own candidates, so a file cannot make up a tiling."""
    entries = _in_use.value.entries
    if not entries or (entry := entries.get(key := Key.of(stage, operands, device))) is None:
        return None
    if entry.tiling is None:
        return Winner(None, entry.prefers_xla)
    for tiling in kind.candidates(operands, device):
        if to_json(tiling) == entry.tiling:
            return Winner(tiling, entry.prefers_xla)
    warnings.warn(
        f"the tuning of {stage} for {key.shapes} is ignored: its tiling, {entry.tiling}, is not "
        "among the candidates that pass the kernel's check. Run autotune again",
        stacklevel=2,
    )
    return None
