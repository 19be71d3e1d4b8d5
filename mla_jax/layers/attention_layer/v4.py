"""A layer of DeepSeek-V4. It attends to its window and to its entries apart, and merges the two."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch, positions_and_slots
from mla_jax.cache.cache import Cache
from mla_jax.cache.entries import bounding_mask, in_rows
from mla_jax.cache.page_ends import record_step
from mla_jax.cache.row_blocks import in_row_blocks, rows_at_a_time
from mla_jax.cache.sparsity import may_be_sparse
from mla_jax.cache.step import GivenStep, Step, make_step
from mla_jax.layers.attention_layer.result import LayerResult, layer_result, result_specs
from mla_jax.models.v4 import V4Weights
from mla_jax.ops.compressor.steps import compress
from mla_jax.ops.indexer import entries
from mla_jax.ops.merge_attention.xla import merge
from mla_jax.ops.mla_prolog.op import run_prolog
from mla_jax.ops.paged_attention.selection import attend_to_selection, given_selection
from mla_jax.ops.paged_attention.stage import PAGED_ATTENTION, WINDOW_ATTENTION, make_operands
from mla_jax.ops.project_out.op import project_groups
from mla_jax.ops.qkv import kv_rows
from mla_jax.ops.qkv.arguments import Input, check_x, count_layers
from mla_jax.ops.qkv.xla import tables_at
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.stacking import layer_index, one_layer
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.types import Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.paged_attention.operands import AttentionOperands


def check_options(weights: V4Weights, indices: Tensor | None, form: str | None) -> None:
    if form == "expanded":
        raise ValueError('form is "expanded", but V4 has no K and V to expand: pass form=None')
    if indices is not None and not weights.config.compress_ratio:
        raise ValueError("indices was given, but this layer has only a window: drop it")


def has_indices(weights: V4Weights, indices: Tensor | None, dense: bool) -> bool:
    """Whether the result has them."""
    return indices is not None or (weights.index_q_up is not None and not dense)


def _attention_layer(
    dispatcher: Dispatcher,
    x: Array,
    weights: V4Weights,
    cache: Cache,
    step: GivenStep,
    indices: Array | None,
    layer: Array | None,
    dense: bool,
) -> LayerResult:
    check_x(x, weights.config)
    index = layer_index(layer, count_layers(weights, cache))
    specs = result_specs(x, cache, has_indices=has_indices(weights, indices, dense))
    run = functools.partial(_run_stages, dispatcher, dense)
    return partitioned_by_xla(run, specs, x, weights, cache, step, indices, index)


def _run_stages(
    dispatcher: Dispatcher,
    dense: bool,
    x: Array,
    weights: V4Weights,
    cache: Cache,
    given: GivenStep,
    indices: Array | None,
    layer: LayerIndex | None,
) -> LayerResult:
    assert cache.window_rows is not None
    assert weights.output is not None and weights.group_down is not None
    config, tokens, selected, selection = weights.config, len(x), None, None
    with jax.named_scope("locate"):
        step = make_step(tokens, config, cache, given, layer).without_lost()
        positions, slots = positions_and_slots(step.window_batch, tokens, cache.window_rows)
        rope = tables_at(config, positions, config.rope_order == "pairs")
    with jax.named_scope("prolog"):
        rows = kv_rows.to_cache(config, cache.window_rows, slots, tokens, layer)
        has_indexer = weights.index_q_up is not None
        qkv, window_rows = run_prolog(
            dispatcher, Input(x), weights, rope, rows, layer, for_layer=True, float_qr=has_indexer
        )
        if window_rows is not None and window_rows.ends is not None:
            window_rows = record_step(window_rows, window_rows, step.window_batch, tokens, layer)
        cache = dataclasses.replace(cache, window_rows=window_rows)
    if step.entries is not None and qkv.side is not None:
        with jax.named_scope("compress"):
            cache = compress(dispatcher, qkv.side, weights, cache, step, layer)
        with jax.named_scope("select"):
            if indices is not None:
                selected = given_selection(indices, step.entries.mask, cache)
                selection = selected.indices
            elif has_indexer and not dense:
                assert qkv.q_latent is not None
                inputs = qkv.q_latent.values, qkv.side[:, entries.head_columns(weights)]
                selected = entries.select(dispatcher, *inputs, weights, cache, step.entries, layer)
                if may_be_sparse(config.index_topk, step.entries.page_table, cache):
                    selection = selected.indices
    with jax.named_scope("attend"):
        attended = _attend(dispatcher, qkv.q[0], weights, cache, step, selection, layer)
    with jax.named_scope("project_out"):
        out = project_groups(dispatcher, attended, weights, rope, layer)
    # Padding would otherwise get the constant terms.
    terms = weights.group_down.bias, weights.output.bias, weights.output.code_bias
    if any(term is not None for term in terms):
        out = jnp.where(positions[:, None] < 0, 0, out)
    return layer_result(out, cache, step.window_batch, selected)


def _attend(
    dispatcher: Dispatcher,
    q: Array,
    weights: V4Weights,
    cache: Cache,
    step: Step,
    selection: Array | None,
    layer: LayerIndex | None,
) -> Array:
    """Without a selection, a token sees all of its entries."""
    window_rows, over_entries = cache.window_rows, step.entries
    sinks, scale = one_layer(weights.sinks, weights.own_layer(layer)), weights.config.softmax_scale
    assert window_rows is not None

    def attend(mask: RaggedMask, rows: tuple[Array, Array | None]) -> Array:
        q, selection = rows

        def operands(keys: Cache, batch: Batch) -> AttentionOperands:
            return make_operands(q, None, keys, batch, scale, layer, with_lse=True)

        recent = step.window_batch._replace(mask=mask)
        parts = [dispatcher.run(WINDOW_ATTENTION, operands(window_rows, recent))]
        mask = dataclasses.replace(mask, sliding_window=None)
        if over_entries is not None and selection is None:
            exact = in_rows(over_entries._replace(mask=mask), len(q), cache)
            parts.append(dispatcher.run(PAGED_ATTENTION, operands(cache, exact)))
        elif over_entries is not None and selection is not None:
            bound = over_entries._replace(mask=bounding_mask(mask, cache))
            parts.append(attend_to_selection(dispatcher, operands(cache, bound), selection))
        outs, lses = zip(*parts, strict=True)
        return merge(outs, lses, sinks)[0]

    def padding() -> Array:
        return varying_over(varying_axes(q, sinks, cache, step, layer), jnp.zeros_like(q))

    if over_entries is None or selection is None:
        return attend(step.window_batch.mask, (q, None))
    size = rows_at_a_time(over_entries.page_table.shape[1] * cache.page_size)
    return in_row_blocks(attend, step.window_batch.mask, (q, selection), size, padding)


OP = Op(_attention_layer, donated=("cache",), static=("dense",))
