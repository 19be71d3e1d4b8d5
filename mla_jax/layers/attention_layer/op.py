"""`attention_layer`."""

from typing import Annotated

import jax
from jax import Array

from mla_jax.cache.cache import Cache, check_rows_fit
from mla_jax.cache.sparsity import check_dense
from mla_jax.layers.attention_layer import forms, mla, sparse, v4
from mla_jax.layers.attention_layer.result import LayerResult, result_specs
from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, check_has_output
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.prepare_batch.op import check_takes_indices, host_description
from mla_jax.ops.prepare_batch.prepared import Described, PreparedBatch, any_indices
from mla_jax.ops.prepare_batch.xla import prepare
from mla_jax.ops.qkv.arguments import check_x, count_layers
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.stacking import host_layer, layer_index
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import Index, Indices, Tensor
from pallas_kernels.common.layer_index import LayerIndex


def attention_layer(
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
    dense: bool = False,
    layer: Index | None = None,
    form: str | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> LayerResult:
    """A whole attention module, from hidden states to hidden states.

    Runs `mla_preprocess` or V4's `mla_prolog` and `compressor`, then a sparse model's `indexer`,
    `paged_attention` and `project_out`. Each token's position and slot follow from the batch's
    description. Padding rows write nothing and get zeros. A description that contradicts itself
    raises if it is on the host. Otherwise the sequences at fault write nothing, and get NaN. On a
    shard of the heads, `out` is that shard's term of a sum over the shards.

    Args:
      x: `[T, hidden]` bfloat16, float16 or float32. The result has its dtype. With
        `config.input_size`, x has that many channels.
      weights: from `load_layer`, `random_weights`, or `make_weights` with the output projection.
      cache: donated, and returned in the result with the new tokens' rows. V4's is made with
        `window_pages`.
      page_table: int32 `[B, max_pages]`, as for `paged_attention`, with the new tokens' pages too.
        In V4 it has the pages of the entries, and a layer with only a window ignores it.
      kv_lens: int32 `[B]`, as for `paged_attention`.
      cu_q_lens: int32 `[B + 1]`, likewise.
      indices: int32 `[T, k]`: the keys to attend to, as for `paged_attention`. A shared layer needs
        the `indices` in the result of the nearest full layer before it.
      window_table: int32 `[B, max_window_pages]`, for V4: the page of `cache.window_rows` for each
        run of its page size in a sequence. A step touches only those from a window before its
        first token, so a few pages may take turns.
      batch: from `prepare_batch`, in the place of the tables and lengths, and of any `indices`
        that it was given. It spares a GPU many small launches in each layer.
      dense: attend to all keys of a sparse model, and return no `indices`. Otherwise a layer that
        cannot select is refused if it may see more than `index_topk` keys.
      layer: indexes stacked weights and a stacked cache; it may be traced.
      form: None attends to each sequence in the cheaper form: long chunks over expanded K and V,
        and the others absorbed. `"absorbed"` or `"expanded"` takes all of them in that one.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernels in their interpreter, on the CPU.

    Returns:
      A `LayerResult`: `out`, `[T, hidden]`, the cache, and in a sparse model `indices`, `[T, k]`.

    Raises:
      ValueError: a shape, `layer` or `form` is wrong; the weights have no output projection; the
        cache is for other weights, or cannot be donated; the batch is on the host and faulty;
        `batch` is for another call, or comes with tables or lengths; V4 lacks a table, or another
        model gets `window_table`; the call needs `indices`, or gets them with `dense` or in a layer
        with only a window; `"expanded"` is asked of V4, of a selection, of sinks or of over 2**30
        keys; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_has_output(weights)
    forms.check_form(form, weights.config)
    given = host_description(x, weights, cache, page_table, kv_lens, cu_q_lens, window_table, batch)
    indices, dense = host_selection(indices, x.shape[0]), bool(dense)
    selection = any_indices(given, indices)
    check_dense(dense, selection)
    check_takes_indices(weights, indices)
    if isinstance(weights, V4Weights):
        v4.check_form(form)
    elif not dense:
        sparse.check_selection(weights, cache, given, selection, form)
    return _OP(
        Request(implementation, bool(interpret)),
        x=x,
        weights=weights,
        cache=cache,
        given=given,
        indices=indices,
        layer=host_layer(layer, count_layers(weights, cache)),
        form=form,
        dense=dense,
    )


def has_indices(weights: Weights, cache: Cache, indices: Tensor | None, dense: bool) -> bool:
    """Whether the result has them."""
    if isinstance(weights, V4Weights):
        return indices is not None or (weights.index_q_up is not None and not dense)
    return sparse.has_indices(weights, cache, indices, dense)


def _attention_layer(
    dispatcher: Dispatcher,
    x: Array,
    weights: Weights,
    cache: Cache,
    given: Described,
    indices: Array | None,
    layer: Array | None,
    form: str | None,
    dense: bool,
) -> LayerResult:
    check_x(x, weights.config)
    check_rows_fit(cache, weights.config)

    def run(
        x: Array,
        weights: Weights,
        cache: Cache,
        given: Described,
        indices: Array | None,
        layer: LayerIndex | None,
    ) -> LayerResult:
        with jax.named_scope("locate"):
            prepared = prepare(len(x), weights.config, cache, given, indices)
        if isinstance(weights, V4Weights):
            return v4.run_layer(dispatcher, x, weights, cache, prepared, layer, dense)
        assert isinstance(weights, MlaWeights)
        return mla.run_layer(dispatcher, x, weights, cache, prepared, layer, dense, form)

    index = layer_index(layer, count_layers(weights, cache))
    selects = has_indices(weights, cache, any_indices(given, indices), dense)
    specs = result_specs(x, cache, has_indices=selects)
    return partitioned_by_xla(run, specs, x, weights, cache, given, indices, index)


_OP = Op(_attention_layer, donated=("cache",), static=("form", "dense"))
