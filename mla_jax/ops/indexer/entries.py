"""V4's indexer, which selects among entries. Its keys are the compressor's to make."""

import dataclasses

from jax import Array

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache, count_rows
from mla_jax.cache.sparsity import may_be_sparse
from mla_jax.cache.step import check_state
from mla_jax.models.compressor import Pooling
from mla_jax.models.v4 import V4Weights
from mla_jax.ops.compressor.steps import project_rows
from mla_jax.ops.indexer.steps import select_all, select_keys
from mla_jax.ops.paged_attention.selection import Selected
from mla_jax.ops.qkv.xla import rotate_end, tables_at
from mla_jax.ops.quant_matmul.op import QUANT_MATMUL
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.target import Target
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.quant_matmul.operands import MatmulOperands


def check_can_select(weights: V4Weights, cache: Cache) -> None:
    if weights.index_q_up is None:
        raise ValueError(
            "weights have no indexer, expected all tensors of a V4 layer of compress_ratio=4, "
            "loaded without prolog_only"
        )
    check_state(cache, weights.config)


def head_columns(weights: V4Weights) -> slice:
    """Where the compressors' projection gives the weights of the indexer's heads."""
    start = Pooling.of(weights.config).row_width
    return slice(start, start + (weights.config.index_n_heads or 0))


def project_head_weights(
    x: Array, weights: V4Weights, layer: LayerIndex | None, target: Target
) -> Array:
    """For the indexer alone. In a layer, they come from the prolog."""
    assert weights.compressor is not None
    whole, own = weights.compressor.projection, head_columns(weights)
    bias = None if whole.bias is None else whole.bias[..., own]
    projection = dataclasses.replace(whole, weight=whole.weight[..., own, :], bias=bias)
    return project_rows(x, weights, projection, layer, target)


def select(
    dispatcher: Dispatcher,
    q_latent: Array,
    head_weights: Array,
    weights: V4Weights,
    cache: Cache,
    batch: Batch,
    layer: LayerIndex | None,
) -> Selected:
    """`[tokens, index_topk]`. The cache already has the keys of the step's own entries."""
    config, q_up, keys = weights.config, weights.index_q_up, cache.indexer
    assert q_up is not None and keys is not None and config.index_topk is not None
    tokens, pairs = len(q_latent), bool(config.indexer_rope_interleave)
    seen_tokens = batch.mask.keys_of_rows(tokens)
    if not may_be_sparse(config.index_topk, batch.page_table, cache):
        return select_all(count_rows(seen_tokens, cache), config.index_topk)
    q = dispatcher.run(QUANT_MATMUL, MatmulOperands(q_latent, q_up, weights.own_layer(layer)))
    q = q.reshape(tokens, head_weights.shape[1], *keys.widths)
    q = rotate_end(q, tables_at(config, seen_tokens - 1, pairs), pairs)
    head_weights *= q_up.fan_out**-0.5
    return select_keys(dispatcher, q, head_weights, keys, batch, config.index_topk, layer)
