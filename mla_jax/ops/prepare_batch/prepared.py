"""`PreparedBatch`, and whether one suits a call."""

import dataclasses
from typing import Annotated, NamedTuple, TypeVar

from jax import Array

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache
from mla_jax.cache.host_batch import GivenBatch
from mla_jax.cache.step import GivenStep, Step
from mla_jax.models.config import Config
from mla_jax.ops.compressor.steps import Groups
from mla_jax.ops.indexer.steps import Indexing
from mla_jax.ops.paged_attention.selection import Selected
from mla_jax.runtime import checks
from mla_jax.runtime.types import Tensor
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.records import record, static

Given = TypeVar("Given")


class V4Batch(NamedTuple):
    step: Step
    groups: Groups | None
    entries: Batch | None  # for attention to all of them
    rotation: Rope | None  # undoes RoPE, as attention's `Finish` takes it


@record
class PreparedBatch:
    """A pytree from `prepare_batch`. Its other fields are not for callers.

    Attributes:
      positions: int32 `[T]`: each row's place in its sequence, or -1 for padding and faulty rows.
      slots: int32 `[T]`: each row's slot in the cache, or in V4's window; likewise -1.
      cos: float32 `[T, rope]`: `rope_tables` of those positions.
      sin: likewise.
    """

    positions: Annotated[Array, "tokens"]
    slots: Annotated[Array, "tokens"]
    cos: Annotated[Array, "tokens rope"]
    sin: Annotated[Array, "tokens rope"]
    q_factors: Array | None  # [tokens], in a model that scales q by position
    over_rows: Batch  # over the cache's rows, or V4's window
    is_faulty: Array  # int32 [tokens]
    indexing: Indexing | None  # in a model that selects
    selected: Selected | None  # from a caller's indices
    v4: V4Batch | None
    config: Config = static()
    sizes: tuple[tuple[str, int | None], ...] = static()  # from `sizes_of`

    def __repr__(self) -> str:
        indices = "" if self.selected is None else ", with indices"
        return f"PreparedBatch({len(self.slots)} tokens, {self.config.model_type}{indices})"

    @property
    def rope(self) -> Rope | None:
        return Rope(self.cos, self.sin) if self.config.qk_rope_head_dim else None


Described = GivenBatch | GivenStep | PreparedBatch


def any_indices(given: Described, indices: Given | None) -> Given | Array | None:
    """The call's own, or else those of a prepared batch."""
    if indices is None and isinstance(given, PreparedBatch) and given.selected is not None:
        return given.selected.indices
    return indices


def table_and_lengths(given: GivenBatch | PreparedBatch) -> tuple[Tensor, Tensor]:
    if isinstance(given, GivenBatch):
        return given.page_table, given.kv_lens
    return given.over_rows.page_table, given.over_rows.mask.kv_lens


def sizes_of(cache: Cache) -> tuple[tuple[str, int | None], ...]:
    """All that slots and the checks of a batch take from a cache."""
    sizes = {
        "num_pages": cache.num_pages,
        "page_size": cache.page_size,
        "compress_ratio": cache.compress_ratio,
        "position_limit": cache.position_limit,
    }
    if (window := cache.window_rows) is not None:
        sizes |= {"window_pages": window.num_pages, "window_page_size": window.page_size}
    return tuple(sizes.items())


def check_described_once(batch: PreparedBatch | None, **description: object) -> None:
    """A call has a prepared `batch`, or else the arrays that describe one."""
    if batch is None:
        for name in ("kv_lens", "cu_q_lens"):
            if description[name] is None:
                raise TypeError(f"{name} must be an array, got None: pass it, or a prepared batch=")
        return
    checks.instance("batch", batch, PreparedBatch, "prepare_batch")
    for name, value in description.items():
        if value is not None:
            raise ValueError(f"{name} was given with batch, which has its own: drop it")


def check_suits(batch: PreparedBatch, tokens: int, cache: Cache, config: Config | None) -> None:
    """Full and shared layers may take the same batch."""
    cure = "call prepare_batch with this layer's own arguments"
    found, wanted = dict(batch.sizes, tokens=len(batch.slots)), dict(sizes_of(cache), tokens=tokens)
    if config is not None:
        for field in dataclasses.fields(config):
            if field.name != "indexer_type":
                found[field.name] = getattr(batch.config, field.name)
                wanted[field.name] = getattr(config, field.name)
    for name in reversed(found | wanted):
        if found.get(name) != wanted.get(name):
            raise ValueError(
                f"batch was prepared for {name}={found.get(name)}, but this call has "
                f"{wanted.get(name)}: {cure}"
            )
