"""`attention_layer` on a mesh."""

import dataclasses

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import cache_specs
from mla_jax.layers.attention_layer import sparse
from mla_jax.layers.attention_layer.op import attention_layer, has_indices
from mla_jax.layers.attention_layer.result import LayerResult
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.prepare_batch.prepared import PreparedBatch, any_indices
from mla_jax.ops.prepare_batch.sharding import split_arguments
from mla_jax.ops.qkv.arguments import count_layers
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method, sum_over_heads, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices, Tensor


def rule(
    axes: MeshAxes,
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices | None,
    cu_q_lens: Indices | None,
    indices: Indices | None,
    window_table: Indices | None,
    batch: PreparedBatch | None,
    dense: bool,
    layer: Index | None,
    form: str | None,
) -> Sharding:
    """Its only collective is the sum of the output projection over `heads`."""
    tables = page_table, kv_lens, cu_q_lens, window_table
    arguments, given = split_arguments(axes, x, weights, cache, *tables, batch, indices)
    arguments.append(whole("layer", host_layer(layer, count_layers(weights, cache))))
    selection = any_indices(given, host_selection(indices, x.shape[0]))
    selects = has_indices(weights, cache, selection, dense)
    if not dense and not selects and not isinstance(weights, V4Weights):
        # Inside the shard_map, lengths are traced, and could not show that they are short.
        sparse.check_selection(weights, cache, given, selection, form)
        dense = True
    tokens = by_token(axes, "x", x).specs
    specs = LayerResult(tokens, cache_specs(cache, axes.data), tokens if selects else None)
    return Sharding(arguments, specs, ("cache",), {"dense": bool(dense)}, _sum_outputs)


def _sum_outputs(result: LayerResult, axes: MeshAxes) -> LayerResult:
    return dataclasses.replace(result, out=sum_over_heads(result.out, axes))


on_mesh = mesh_method(attention_layer, rule)
