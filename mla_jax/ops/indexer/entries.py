"""V4's indexer, which selects among entries. Its keys are the compressor's to make."""

import dataclasses

from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.cache.sparsity import may_be_sparse
from mla_jax.cache.step import check_state
from mla_jax.models.compressor import Pooling
from mla_jax.models.v4 import V4Weights
from mla_jax.ops.compressor.steps import project_rows
from mla_jax.ops.indexer.scoring import Queries, select_all, select_keys
from mla_jax.ops.indexer.steps import Indexing
from mla_jax.ops.paged_attention.selection import Selected
from mla_jax.ops.qkv.xla import rotate_end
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
    head_weights: tuple[Array, int],
    weights: V4Weights,
    cache: Cache,
    indexing: Indexing,
    layer: LayerIndex | None,
) -> Selected:
    """`[tokens, index_topk]`. The cache already has the keys of the step's own entries.

    `head_weights` has an array, and their first column in it.
    """
    config, q_up, keys = weights.config, weights.index_q_up, cache.indexer
    scoring = indexing.scoring
    assert q_up is not None and keys is not None and config.index_topk is not None
    if not may_be_sparse(config.index_topk, scoring.bounded.page_table, cache):
        return select_all(scoring, config.index_topk)
    q = dispatcher.run(QUANT_MATMUL, MatmulOperands(q_latent, q_up, weights.own_layer(layer)))
    q = q.reshape(len(q), q_up.fan_out // keys.widths[0], *keys.widths)
    q = rotate_end(q, indexing.rope, bool(config.indexer_rope_interleave))
    queries = Queries(q, *head_weights, weight_factor=q_up.fan_out**-0.5)
    return select_keys(dispatcher, queries, keys, scoring, config.index_topk, layer)
