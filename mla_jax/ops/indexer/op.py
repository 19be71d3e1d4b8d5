"""`indexer`."""

import functools
from typing import Annotated

from jax import Array

from mla_jax.cache.batch import in_missing_layer, locate_rows, make_batch
from mla_jax.cache.cache import Cache, check_cache, check_rows_fit
from mla_jax.cache.host_batch import GivenBatch, host_batch
from mla_jax.models.config import input_width
from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.indexer import entries
from mla_jax.ops.indexer.steps import Indexer, Indexing
from mla_jax.ops.qkv.arguments import check_x, count_layers
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.specs import leading_spec
from mla_jax.runtime.stacking import host_layer, layer_index
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import Index, Indices, Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.records import record


@record
class IndexerResult:
    """What `indexer` returns.

    Attributes:
      indices: int32 `[T, index_topk]`: rising positions in each token's sequence, and then -1.
        With `index_kpool`, there are `index_kpool - 1` more columns.
      cache: the one given, with the new tokens' keys.
    """

    indices: Annotated[Array, "tokens index_topk"]
    cache: Cache


def indexer(
    x: Annotated[Tensor, "tokens hidden"],
    q_latent: Annotated[Tensor, "tokens q_rank"],
    weights: Weights,
    cache: Cache,
    page_table: Annotated[Indices, "sequences max_pages"],
    kv_lens: Annotated[Indices, "sequences"],
    cu_q_lens: Annotated[Indices, "sequences+1"],
    *,
    layer: Index | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> IndexerResult:
    """Writes the new tokens' indexer keys, and selects the keys that each token attends to.

    The selection is exact, by the rules of `top_k`. Padding rows write nothing and get -1. A row
    that would be NaN is filled with the least int32, for which attention gives NaN. In V4 it
    selects entries, and writes nothing: `compressor` makes their keys, and must have run.

    Args:
      x: floats `[T, hidden]`, as `mla_preprocess` gets it.
      q_latent: `[T, q rank]` of x's dtype, from `mla_preprocess` with `return_q_latent`, or
        `mla_prolog`'s `qr` with `float_qr`.
      weights: of a sparse model, or of a V4 layer of ratio 4, with an indexer.
      cache: with indexer keys. It is donated, and returned in the result.
      page_table: int32 `[B, max_pages]`, as for `paged_attention`, with the new tokens' pages too.
      kv_lens: int32 `[B]`, likewise.
      cu_q_lens: int32 `[B + 1]`, likewise.
      layer: indexes stacked weights and a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernels in their interpreter, on the CPU.

    Returns:
      An `IndexerResult`: int32 `indices`, `[T, index_topk]` or wider for pooled keys, and the
      cache.

    Raises:
      ValueError: a shape or `layer` is wrong; the weights have no indexer; the cache has no keys,
        is for other weights, or cannot be donated; the batch is on the host and faulty; or the
        named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_weights(weights)
    check_cache(cache)
    if isinstance(weights, V4Weights):
        entries.check_can_select(weights, cache)
    elif (cure := why_no_indexer(weights, cache)) is not None:
        raise ValueError(cure)
    checks.array("x", x, tokens=None, hidden_size=input_width(weights.config))
    check_rows_fit(cache, weights.config)
    batch = host_batch(x.shape[0], cache, page_table, kv_lens, cu_q_lens, writes=True)
    return _OP(
        Request(implementation, bool(interpret)),
        x=x,
        q_latent=q_latent,
        weights=weights,
        cache=cache,
        batch=batch,
        layer=host_layer(layer, count_layers(weights, cache)),
    )


def why_no_indexer(weights: Weights, cache: Cache) -> str | None:
    """Why the indexer cannot run, with the cure. Keys of another width raise."""
    if not isinstance(weights, MlaWeights) or weights.indexer is None:
        if weights.config.indexer_type == "full":
            return "weights have no indexer, so load or make them with its tensors"
        return "weights have no indexer, expected those of a full layer of V3.2, GLM-5 or their kin"
    if cache.indexer is None:
        return "cache has no indexer keys, so make it from weights.config, or wrap it with indexer="
    if cache.indexer.widths != (width := weights.indexer.k_down.fan_out,):
        raise ValueError(
            f"cache holds indexer keys of width {cache.indexer.widths[0]}, but weights give "
            f"{width}: make the cache from weights.config"
        )
    if (pool := cache.indexer.compress_ratio or None) != weights.config.index_kpool:
        raise ValueError(
            f"cache holds indexer keys for index_kpool={pool}, but weights have "
            f"{weights.config.index_kpool}: make the cache from weights.config"
        )
    return None


def _indexer(
    dispatcher: Dispatcher,
    x: Array,
    q_latent: Array,
    weights: Weights,
    cache: Cache,
    batch: GivenBatch,
    layer: Array | None,
) -> IndexerResult:
    check_x(x, weights.config)
    checks.array("q_latent", q_latent, (x.dtype,), tokens=len(x), q_rank=weights.config.q_lora_rank)
    index = layer_index(layer, count_layers(weights, cache))
    specs = IndexerResult(leading_spec(x), specs_of(cache))
    run = functools.partial(_run, dispatcher)
    return partitioned_by_xla(run, specs, x, q_latent, weights, cache, batch, index)


def _run(
    dispatcher: Dispatcher,
    x: Array,
    q_latent: Array,
    weights: Weights,
    cache: Cache,
    given: GivenBatch,
    layer: LayerIndex | None,
) -> IndexerResult:
    batch = make_batch(len(x), cache, given)
    rows = locate_rows(batch, len(x), cache)
    indexing = Indexing.of(batch, rows, cache, weights.config)
    if isinstance(weights, V4Weights):
        head_weights = entries.project_head_weights(x, weights, layer, dispatcher.target), 0
        inputs = q_latent, head_weights
        selected = entries.select(dispatcher, *inputs, weights, cache, indexing, layer)
    else:
        assert isinstance(weights, MlaWeights)
        steps = Indexer(dispatcher, x, weights, indexing, layer)
        cache = steps.write_keys(cache, rows.slots)
        selected = steps.select(q_latent, cache)
    is_faulty = batch.faulty_rows(len(x)) | in_missing_layer(rows.positions, layer)
    return IndexerResult(selected.with_faults(is_faulty).marked(), cache)


_OP = Op(_indexer, donated=("cache",))
