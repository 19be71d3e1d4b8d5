"""A call that attends to a selection of keys: where that comes from, and the attention."""

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache
from mla_jax.cache.row_blocks import in_row_blocks, rows_at_a_time
from mla_jax.cache.sparsity import dense_refused, may_be_sparse, may_pass_top_k
from mla_jax.cache.step import GivenStep
from mla_jax.layers.attention_layer.absorbed import absorb, attention_operands
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights
from mla_jax.ops.indexer.op import why_no_indexer
from mla_jax.ops.paged_attention.selection import Selected, attend_to_selection
from mla_jax.ops.prepare_batch.prepared import Described, table_and_lengths
from mla_jax.ops.project_out.op import run_project_out
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.types import Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.varying import varying_axes, varying_over

# Absorbed q and its result take 0.3 MB a token in V3.2, so a longer call absorbs a part at a time.
_MOST_ABSORBED_TOKENS = 256


def is_sparse(weights: Weights, cache: Cache, page_table: Tensor, indices: Tensor | None) -> bool:
    """Whether the call attends to a selection. If its own would have every key, it runs dense."""
    if indices is not None:
        return True
    may_leave_out = may_be_sparse(weights.config.index_topk, page_table, cache)
    return may_leave_out and why_no_indexer(weights, cache) is None


def check_selection(
    weights: Weights, cache: Cache, given: Described, indices: Tensor | None, form: str | None
) -> None:
    """For a call that has not asked for dense attention."""
    assert not isinstance(given, GivenStep)
    table, kv_lens = table_and_lengths(given)
    index_topk = weights.config.index_topk
    if form == "expanded" and is_sparse(weights, cache, table, indices):
        raise ValueError(
            'form is "expanded", but a selection of keys is attended to absorbed: pass form=None'
        )
    if indices is not None or (cure := why_no_indexer(weights, cache)) is None:
        return
    if weights.config.indexer_type == "shared" and may_be_sparse(index_topk, table, cache):
        cure = (
            "indices is None, but this is a shared layer, which has no indexer, so pass the "
            "result.indices of the nearest full layer before it"
        )
        raise dense_refused(index_topk, cure)
    if may_pass_top_k(index_topk, table, kv_lens, cache):
        raise dense_refused(index_topk, cure)


def has_indices(weights: Weights, cache: Cache, indices: Tensor | None, dense: bool) -> bool:
    """Whether the result has them."""
    makes_some = weights.config.indexer_type == "shared" or why_no_indexer(weights, cache) is None
    return indices is not None or (makes_some and not dense)


def absorbed_rows(cache: Cache, batch: Batch) -> int:
    """How many rows are absorbed at a time."""
    return min(_MOST_ABSORBED_TOKENS, rows_at_a_time(batch.page_table.shape[1] * cache.page_size))


def attend_and_project(
    dispatcher: Dispatcher,
    q: tuple[Array, Array],
    gate: Array | None,
    weights: MlaWeights,
    cache: Cache,
    batch: Batch,
    selected: Selected,
    layer: LayerIndex | None,
) -> Array:
    """From q to `[T, hidden]`. q has been absorbed only if it has at most `absorbed_rows`."""
    tokens, size, config = len(selected.indices), absorbed_rows(cache, batch), weights.config

    def run(mask: RaggedMask, rows: tuple[Array, Array, Array, Array | None]) -> Array:
        (q_nope, q_rope, own, own_gate), block = rows, Batch(batch.page_table, mask)
        if tokens > size:
            q_nope = absorb(q_nope, weights, layer, dispatcher.target)
        dense = attention_operands((q_nope, q_rope), weights, cache, block, layer)
        ahead = selected.gathered if tokens <= size else None
        latents = attend_to_selection(dispatcher, dense, own, ahead).out
        return run_project_out(dispatcher, latents, weights, layer, own_gate)

    def padding() -> Array:
        zeros = jnp.zeros((tokens, config.hidden_size), q[0].dtype)
        return varying_over(varying_axes(weights, cache, batch, layer), zeros)

    return in_row_blocks(run, batch.mask, (*q, selected.indices, gate), size, padding)
