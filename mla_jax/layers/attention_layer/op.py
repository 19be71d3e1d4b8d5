"""`attention_layer`."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import make_batch, positions_and_slots
from mla_jax.cache.cache import Cache, check_cache
from mla_jax.cache.host_batch import GivenBatch, host_batch
from mla_jax.cache.sparsity import check_dense
from mla_jax.cache.step import host_step
from mla_jax.layers.attention_layer import forms, sparse, v4
from mla_jax.layers.attention_layer.result import LayerResult, layer_result, result_specs
from mla_jax.models.mla import MlaWeights
from mla_jax.models.rope import rope_tables
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, check_has_output
from mla_jax.ops.indexer.steps import Indexer
from mla_jax.ops.mla_preprocess.op import run_preprocess
from mla_jax.ops.paged_attention.selection import given_selection, host_selection
from mla_jax.ops.project_out.op import run_project_out
from mla_jax.ops.qkv import kv_rows
from mla_jax.ops.qkv.arguments import Input, check_x, count_layers, make_rope
from mla_jax.runtime import checks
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
    page_table: Annotated[Indices, "sequences max_pages"] | None,
    kv_lens: Annotated[Indices, "sequences"],
    cu_q_lens: Annotated[Indices, "sequences+1"],
    indices: Annotated[Indices, "tokens k"] | None = None,
    *,
    window_table: Annotated[Indices, "sequences max_window_pages"] | None = None,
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
      x: `[T, hidden]` bfloat16, float16 or float32. The result has its dtype.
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
        cache is for other weights, or cannot be donated; the batch is on the host and faulty; V4
        lacks a table, or another model gets `window_table`; the call needs `indices`, or gets them
        with `dense` or in a layer with only a window; `"expanded"` is asked of V4, of a selection
        or of over 2**30 keys; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_has_output(weights)
    check_cache(cache)
    checks.one_of("form", form, forms.FORMS)
    checks.array("x", x, tokens=None, hidden_size=weights.config.hidden_size)
    indices = host_selection(indices, x.shape[0])
    check_dense(dense, indices)
    layer = host_layer(layer, count_layers(weights, cache))
    request = Request(implementation, bool(interpret))
    shared = dict(x=x, weights=weights, cache=cache, indices=indices, layer=layer)
    if isinstance(weights, V4Weights):
        tables = page_table, kv_lens, cu_q_lens, window_table
        step = host_step(x.shape[0], weights.config, cache, *tables)
        v4.check_options(weights, indices, form)
        return v4.OP(request, step=step, dense=bool(dense), **shared)
    table = only_table(page_table, window_table)
    batch = host_batch(x.shape[0], cache, table, kv_lens, cu_q_lens, writes=True)
    if not dense:
        sparse.check_selection(weights, cache, batch, indices, form)
    return _OP(request, batch=batch, form=form, dense=bool(dense), **shared)


def only_table(page_table: Indices | None, window_table: Indices | None) -> Indices:
    """That of the V2/V3 family."""
    if window_table is not None:
        raise ValueError("window_table was given, but only V4 has a window: drop it")
    if page_table is None:
        raise TypeError("page_table must be an array, got None")
    return page_table


def _attention_layer(
    dispatcher: Dispatcher,
    x: Array,
    weights: MlaWeights,
    cache: Cache,
    batch: GivenBatch,
    indices: Array | None,
    layer: Array | None,
    form: str | None,
    dense: bool,
) -> LayerResult:
    check_x(x, weights.config)
    index = layer_index(layer, count_layers(weights, cache))
    specs = result_specs(x, cache, has_indices=sparse.has_indices(weights, cache, indices, dense))
    run = functools.partial(_run_stages, dispatcher, form, dense)
    return partitioned_by_xla(run, specs, x, weights, cache, batch, indices, index)


def _run_stages(
    dispatcher: Dispatcher,
    form: str | None,
    dense: bool,
    x: Array,
    weights: MlaWeights,
    cache: Cache,
    given: GivenBatch,
    indices: Array | None,
    layer: LayerIndex | None,
) -> LayerResult:
    assert weights.output is not None
    config, tokens = weights.config, len(x)
    is_sparse = not dense and sparse.is_sparse(weights, cache, given.page_table, indices)
    with jax.named_scope("locate"):
        batch = make_batch(tokens, cache, given, layer)
        positions, slots = positions_and_slots(batch, tokens, cache)
        rope = make_rope(*rope_tables(config, positions), tokens, config)
        if is_sparse:
            sizes, absorbed = None, tokens <= sparse.absorbed_rows(cache, batch)
        else:
            sizes = forms.expanded_sizes(dispatcher, form, x, weights, cache, batch, layer)
            absorbed = sizes is None
    with jax.named_scope("preprocess"):
        rows = kv_rows.to_cache(config, cache, slots, tokens, layer)
        selects = is_sparse and indices is None
        operands = Input(x), weights, rope, rows, layer
        qkv = run_preprocess(dispatcher, *operands, absorbed=absorbed, return_q_latent=selects)
        assert qkv.cache is not None
        q, cache, selection = (qkv.q_nope, qkv.q_rope), qkv.cache, None
    with jax.named_scope("select"):
        indexer = Indexer(dispatcher, x, weights, positions, layer)
        cache = sparse.write_keys(indexer, cache, slots)
        if indices is not None:
            selection = given_selection(indices, batch.mask, cache)
        elif sparse.has_indices(weights, cache, indices, dense):
            selection = indexer.select(qkv.q_latent, cache, batch)
    if is_sparse and selection is not None:
        with jax.named_scope("attend_to_selection"):
            chosen = selection.indices
            out = sparse.attend_and_project(dispatcher, q, weights, cache, batch, chosen, layer)
    else:
        with jax.named_scope("attend"):
            attended = forms.attend(dispatcher, form, sizes, q, weights, cache, batch, layer)
        with jax.named_scope("project_out"):
            out = run_project_out(dispatcher, attended, weights, layer, absorbed=absorbed)
    # Padding would otherwise get the constant terms.
    if weights.output.bias is not None or weights.output.code_bias is not None:
        out = jnp.where(positions[:, None] < 0, 0, out)
    return layer_result(out, cache, batch, selection)


_OP = Op(_attention_layer, donated=("cache",), static=("form", "dense"))
