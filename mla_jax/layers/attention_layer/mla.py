"""A layer of the V2/V3 family, dense or sparse."""

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.layers.attention_layer import forms, sparse
from mla_jax.layers.attention_layer.result import LayerResult, layer_result
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.indexer.op import why_no_indexer
from mla_jax.ops.indexer.steps import Indexer, as_sides
from mla_jax.ops.mla_preprocess.steps import run_preprocess
from mla_jax.ops.prepare_batch.prepared import PreparedBatch
from mla_jax.ops.project_out.op import run_project_out
from mla_jax.ops.qkv import kv_rows
from mla_jax.ops.qkv.arguments import Input
from mla_jax.ops.write_cache.steps import outdate_the_rest
from mla_jax.runtime.stages import Dispatcher
from pallas_kernels.common.layer_index import LayerIndex


def run_layer(
    dispatcher: Dispatcher,
    x: Array,
    weights: MlaWeights,
    cache: Cache,
    prepared: PreparedBatch,
    layer: LayerIndex | None,
    dense: bool,
    form: str | None,
) -> LayerResult:
    assert weights.output is not None
    batch, selected, indexing = prepared.over_rows, prepared.selected, prepared.indexing
    tokens, indices = len(x), None if selected is None else selected.indices
    is_sparse = not dense and sparse.is_sparse(weights, cache, batch.page_table, indices)
    has_indexer = why_no_indexer(weights, cache) is None
    if is_sparse:
        sizes, absorbed = None, tokens <= sparse.absorbed_rows(cache, batch)
    else:
        sizes = forms.expanded_sizes(dispatcher, form, x, weights, cache, batch, layer)
        absorbed = sizes is None
    with jax.named_scope("preprocess"):
        rows = kv_rows.to_cache(weights.config, cache, prepared.slots, tokens, layer)
        # A GPU's `down` launch has room for them, and alone they would each leave it nearly idle.
        sides = as_sides(weights, x.dtype) if has_indexer and dispatcher.platform == "gpu" else ()
        qkv, projected = run_preprocess(
            dispatcher,
            Input(x),
            weights,
            prepared.rope,
            rows,
            layer,
            absorbed=absorbed,
            return_q_latent=is_sparse and selected is None,
            q_factors=prepared.q_factors,
            sides=sides,
        )
        assert qkv.cache is not None
        q, cache = (qkv.q_nope, qkv.q_rope), qkv.cache
    with jax.named_scope("select"):
        if not has_indexer:
            cache = outdate_the_rest(dispatcher, cache, prepared.slots, layer)
        if indexing is not None:
            indexer = Indexer(dispatcher, x, weights, indexing, layer, projected)
            if has_indexer:  # Later steps need the keys, even if this one selects nothing.
                cache = indexer.write_keys(cache, prepared.slots)
            if selected is None and sparse.has_indices(weights, cache, None, dense):
                selected = indexer.select(qkv.q_latent, cache)
    if is_sparse and selected is not None:
        with jax.named_scope("attend_to_selection"):
            out = sparse.attend_and_project(
                dispatcher, q, qkv.gate, weights, cache, batch, selected, layer
            )
    else:
        with jax.named_scope("attend"):
            attended = forms.attend(dispatcher, form, sizes, q, weights, cache, batch, layer)
        with jax.named_scope("project_out"):
            out = run_project_out(dispatcher, attended, weights, layer, qkv.gate, absorbed=absorbed)
    # Padding would otherwise get the constant terms, or the NaN of its own x through a gate.
    if any(term is not None for term in (weights.output.bias, weights.output.code_bias, qkv.gate)):
        out = jnp.where(prepared.positions[:, None] < 0, 0, out)
    return layer_result(out, cache, prepared, selected, layer)
