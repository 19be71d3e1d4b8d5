"""`prepare_batch`."""

from typing import Annotated

import jax
from jax import Array

from mla_jax.cache.cache import Cache, check_cache, check_rows_fit
from mla_jax.cache.host_batch import host_batch
from mla_jax.cache.step import check_state, host_step
from mla_jax.models.config import input_width
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.prepare_batch.plans import Planner
from mla_jax.ops.prepare_batch.prepared import Described, PreparedBatch, check_described_once
from mla_jax.ops.prepare_batch.xla import prepare
from mla_jax.ops.qkv.arguments import check_x
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import Indices, Tensor


def prepare_batch(
    x: Annotated[Tensor, "tokens hidden"],
    weights: Weights,
    cache: Cache,
    page_table: Annotated[Indices, "sequences max_pages"] | None = None,
    kv_lens: Annotated[Indices, "sequences"] | None = None,
    cu_q_lens: Annotated[Indices, "sequences+1"] | None = None,
    indices: Annotated[Indices, "tokens k"] | None = None,
    *,
    window_table: Annotated[Indices, "sequences max_window_pages"] | None = None,
    batch: PreparedBatch | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> PreparedBatch:
    """Does once what every layer of a step would do with the batch's description.

    That is its checks, positions, slots and RoPE tables, how a GPU shares out its keys, and the
    order of any `indices`. Pass the result as `batch=` to `attention_layer` or `paged_attention`,
    for every layer with this config and a cache of this size. Their results stay the same.

    Args:
      x: as for `attention_layer`. Only its shape and dtype count, as of `weights` and `cache`.
      weights: of any of those layers, or stacked. A full layer's also serve shared layers.
      cache: that layer's. It is not donated.
      page_table: as for `attention_layer`, like `kv_lens`, `cu_q_lens` and `window_table`.
      indices: int32 `[T, k]`: a full layer's result, for the shared layers after it.
      batch: one that is prepared already, in the place of the tables and lengths, to add `indices`.
      implementation: as the layers will get it, like `interpret`.

    Returns:
      A `PreparedBatch`.

    Raises:
      ValueError: a shape is wrong; the cache or `batch` is for other weights; the description is on
        the host and faulty, or comes with `batch`; V4 lacks a table, or another model gets
        `window_table`; or a layer with only a window gets `indices`.
      TypeError: an argument has the wrong type or dtype.
    """
    check_weights(weights)
    given = host_description(x, weights, cache, page_table, kv_lens, cu_q_lens, window_table, batch)
    checks.alive("cache", cache)
    check_takes_indices(weights, indices)
    request, indices = Request(implementation, bool(interpret)), host_selection(indices, x.shape[0])
    return _OP(request, x=x, weights=weights, cache=cache, given=given, indices=indices)


def host_description(
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices | None,
    cu_q_lens: Indices | None,
    window_table: Indices | None,
    batch: PreparedBatch | None,
    shares: int = 1,
) -> Described:
    """Checks what is on the host. On a mesh, `cache` is one of the `shares`."""
    check_cache(cache)
    config = weights.config
    checks.array("x", x, tokens=None, hidden_size=input_width(config))
    check_described_once(
        batch,
        page_table=page_table,
        kv_lens=kv_lens,
        cu_q_lens=cu_q_lens,
        window_table=window_table,
    )
    if batch is not None:
        if isinstance(weights, V4Weights):
            check_state(cache, config)
        return batch
    assert kv_lens is not None and cu_q_lens is not None
    tokens = x.shape[0] // shares
    if isinstance(weights, V4Weights):
        return host_step(
            tokens, config, cache, page_table, kv_lens, cu_q_lens, window_table, shares
        )
    if window_table is not None:
        raise ValueError("window_table was given, but only V4 has a window: drop it")
    if page_table is None:
        raise TypeError("page_table must be an array, got None")
    return host_batch(tokens, cache, page_table, kv_lens, cu_q_lens, shares, writes=True)


def check_takes_indices(weights: Weights, indices: Indices | None) -> None:
    if indices is not None and isinstance(weights, V4Weights) and not weights.config.compress_ratio:
        raise ValueError("indices was given, but this layer has only a window: drop it")


def _prepare_batch(
    dispatcher: Dispatcher,
    x: Array,
    weights: Weights,
    cache: Cache,
    given: Described,
    indices: Array | None,
) -> PreparedBatch:
    check_x(x, weights.config)
    check_rows_fit(cache, weights.config)

    def run(cache: Cache, given: Described, indices: Array | None) -> PreparedBatch:
        prepared = prepare(len(x), weights.config, cache, given, indices)
        return Planner(dispatcher, prepared, weights.num_heads, x.dtype, cache).with_plans()

    return partitioned_by_xla(run, jax.P(), cache, given, indices)


_OP = Op(_prepare_batch)
