"""The result of a layer of either family."""

from typing import Annotated

from jax import Array

from mla_jax.cache.batch import in_missing_layer, nan_in_rows
from mla_jax.cache.cache import Cache
from mla_jax.ops.paged_attention.selection import Selected
from mla_jax.ops.prepare_batch.prepared import PreparedBatch
from mla_jax.runtime.partitioning import specs_of
from mla_jax.runtime.specs import leading_spec
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import record


@record
class LayerResult:
    """What `attention_layer` returns.

    Attributes:
      out: `[T, hidden]`, in x's dtype.
      cache: the one given, with the new tokens.
      indices: in a sparse model, int32 `[T, k]`: the positions that each token attended to, rising,
        and then -1. k is that of `indexer`, or of the `indices` given. Otherwise None.
    """

    out: Annotated[Array, "tokens hidden"]
    cache: Cache
    indices: Annotated[Array, "tokens k"] | None = None


def result_specs(x: Array, cache: Cache, *, has_indices: bool) -> LayerResult:
    """The partition specs of a call outside a `shard_map`."""
    return LayerResult(specs_of(x), specs_of(cache), leading_spec(x) if has_indices else None)


def layer_result(
    out: Array,
    cache: Cache,
    prepared: PreparedBatch,
    selected: Selected | None,
    layer: LayerIndex | None,
    is_lost: Array | bool = False,
) -> LayerResult:
    """Marks the rows that are faulty, by their sequence, their layer or their selection."""
    is_faulty = (prepared.is_faulty != 0) | in_missing_layer(prepared.positions, layer) | is_lost
    if selected is None:
        return LayerResult(nan_in_rows(is_faulty, out), cache)
    selected = selected.with_faults(is_faulty)
    return LayerResult(nan_in_rows(selected.is_faulty, out), cache, selected.marked())
