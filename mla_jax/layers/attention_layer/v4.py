"""A layer of DeepSeek-V4. It attends to its window and to its entries apart, and merges the two."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache
from mla_jax.cache.entries import bounding_mask
from mla_jax.cache.row_blocks import in_row_blocks, rows_at_a_time
from mla_jax.cache.sparsity import may_be_sparse
from mla_jax.layers.attention_layer.result import LayerResult, layer_result
from mla_jax.models.v4 import V4Weights
from mla_jax.ops.compressor.steps import compress
from mla_jax.ops.indexer import entries
from mla_jax.ops.mla_prolog.op import run_prolog
from mla_jax.ops.page_ends.stage import check_and_mark
from mla_jax.ops.paged_attention.selection import Selected, attend_to_selection
from mla_jax.ops.paged_attention.stage import (
    PAGED_ATTENTION,
    WINDOW_ATTENTION,
    make_operands,
    run_attention,
)
from mla_jax.ops.prepare_batch.prepared import PreparedBatch
from mla_jax.ops.prepare_batch.xla import selectable
from mla_jax.ops.project_out.op import project_groups
from mla_jax.ops.qkv import kv_rows
from mla_jax.ops.qkv.arguments import Input
from mla_jax.runtime.stages import Dispatcher
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.page_ends.operands import Places
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands, Finish


def check_form(form: str | None) -> None:
    if form == "expanded":
        raise ValueError('form is "expanded", but V4 has no K and V to expand: pass form=None')


def run_layer(
    dispatcher: Dispatcher,
    x: Array,
    weights: V4Weights,
    cache: Cache,
    prepared: PreparedBatch,
    layer: LayerIndex | None,
    dense: bool,
) -> LayerResult:
    assert prepared.v4 is not None and weights.output is not None and weights.group_down is not None
    config, step, groups = weights.config, prepared.v4.step, prepared.v4.groups
    has_indexer = weights.index_q_up is not None
    # A selection that the layer returns does not narrow attention where it has every entry.
    selected = narrowing = prepared.selected
    with jax.named_scope("check_past"):
        places = [Places(prepared.slots, step.rows.sequences)]
        if groups is not None:
            places += [groups.entry_slots, groups.tail_slots]
        cache, is_lost, (slots, *pooled_slots) = check_and_mark(
            dispatcher, cache, step, places, layer, skips_lost=True
        )
    with jax.named_scope("prolog"):
        assert cache.window_rows is not None
        rows = kv_rows.to_cache(config, cache.window_rows, slots, len(x), layer)
        operands = Input(x), weights, prepared.rope, rows, layer
        qkv, window_rows = run_prolog(dispatcher, *operands, for_layer=True, float_qr=has_indexer)
        cache = dataclasses.replace(cache, window_rows=window_rows)
    if groups is not None:
        with jax.named_scope("compress"):
            cache = compress(dispatcher, qkv.sides[0], weights, cache, groups, pooled_slots, layer)
    if has_indexer and selected is None and not dense:
        assert qkv.q_latent is not None and prepared.indexing is not None
        with jax.named_scope("select"):
            inputs = qkv.q_latent.values, (qkv.sides[0], entries.head_columns(weights).start)
            selected = entries.select(dispatcher, *inputs, weights, cache, prepared.indexing, layer)
        if may_be_sparse(config.index_topk, selectable(prepared).page_table, cache):
            narrowing = selected
    # Elsewhere XLA undoes RoPE, which it does faster on the rope channels alone.
    rotation = prepared.v4.rotation if dispatcher.platform == "gpu" else None
    with jax.named_scope("attend"):
        attention = _Attention(dispatcher, weights, cache, layer)
        attended = attention.run(qkv.q[0], prepared, narrowing, rotation)
    with jax.named_scope("project_out"):
        rope = prepared.rope if rotation is None else None
        out = project_groups(dispatcher, attended, weights, rope, layer)
    # Padding would otherwise get the constant terms.
    terms = weights.group_down.bias, weights.output.bias, weights.output.code_bias
    if any(term is not None for term in terms):
        out = jnp.where(prepared.positions[:, None] < 0, 0, out)
    is_lost = is_lost[step.rows.sequences] & (prepared.positions >= 0)
    return layer_result(out, cache, prepared, selected, layer, is_lost)


@dataclasses.dataclass(frozen=True)
class _Attention:
    """The last part that it attends to takes in the other, and the sinks."""

    dispatcher: Dispatcher
    weights: V4Weights
    cache: Cache
    layer: LayerIndex | None

    def run(
        self, q: Array, prepared: PreparedBatch, selected: Selected | None, rotation: Rope | None
    ) -> Array:
        """Without a selection, a token sees all of its entries."""
        assert prepared.v4 is not None and self.cache.window_rows is not None
        window, all_entries = prepared.over_rows, prepared.v4.entries
        if all_entries is None:
            operands = self._operands(q, self.cache.window_rows, window, None, rotation)
            return run_attention(self.dispatcher, WINDOW_ATTENTION, operands).out
        if selected is None:
            operands = self._operands(q, self.cache, all_entries, self._window(q, window), rotation)
            return run_attention(self.dispatcher, PAGED_ATTENTION, operands).out
        table = selectable(prepared).page_table
        size = rows_at_a_time(table.shape[1] * self.cache.page_size)

        def attend(mask: RaggedMask, rows: tuple[Array, Array, Rope | None]) -> Array:
            own_q, selection, own_rotation = rows
            is_whole = len(own_q) == len(q)
            recent = self._window(own_q, window if is_whole else Batch(window.page_table, mask))
            bound = bounding_mask(dataclasses.replace(mask, sliding_window=None), self.cache)
            dense = self._operands(own_q, self.cache, Batch(table, bound), recent, own_rotation)
            ahead = selected.gathered if is_whole else None
            return attend_to_selection(self.dispatcher, dense, selection, ahead).out

        def padding() -> Array:
            axes = varying_axes(q, self.weights.sinks, self.cache, prepared, self.layer)
            return varying_over(axes, jnp.zeros_like(q))

        return in_row_blocks(attend, window.mask, (q, selected.indices, rotation), size, padding)

    def _window(self, q: Array, batch: Batch) -> Attended:
        assert self.cache.window_rows is not None
        keys, scale = self.cache.window_rows, self.weights.config.softmax_scale
        operands = make_operands(q, None, keys, batch, scale, self.layer, with_lse=True)
        return self.dispatcher.run(WINDOW_ATTENTION, operands)

    def _operands(
        self, q: Array, keys: Cache, batch: Batch, other: Attended | None, rotation: Rope | None
    ) -> AttentionOperands:
        weights, scale = self.weights, self.weights.config.softmax_scale
        finish = Finish(other, weights.sinks, weights.own_layer(self.layer), rotation)
        operands = make_operands(q, None, keys, batch, scale, self.layer, with_lse=False)
        return dataclasses.replace(operands, finish=finish)
