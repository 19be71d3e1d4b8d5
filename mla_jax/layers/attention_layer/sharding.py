"""`attention_layer` on a mesh."""

import dataclasses

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import mesh_batch, mesh_step, split_batch, split_cache
from mla_jax.layers.attention_layer import sparse, v4
from mla_jax.layers.attention_layer.op import attention_layer, only_table
from mla_jax.layers.attention_layer.result import LayerResult
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights, split_weights
from mla_jax.ops.paged_attention.selection import host_selection
from mla_jax.ops.qkv.arguments import count_layers
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method, sum_over_heads, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices, Tensor


def rule(
    axes: MeshAxes,
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices,
    cu_q_lens: Indices,
    indices: Indices | None,
    window_table: Indices | None,
    dense: bool,
    layer: Index | None,
    form: str | None,
) -> Sharding:
    """Its only collective is the sum of the output projection over `heads`."""
    checks.array("x", x, tokens=None, hidden_size=None)
    tokens, pages = by_token(axes, "x", x), split_cache(axes, cache)
    indices = host_selection(indices, x.shape[0])
    own_weights, lengths = split_weights(axes, weights), (kv_lens, cu_q_lens)
    if isinstance(weights, V4Weights):
        config = weights.config
        step = mesh_step(axes, x.shape[0], config, cache, page_table, *lengths, window_table)
        sequences, selects = split_batch(axes, step), v4.has_indices(weights, indices, dense)
    else:
        table = only_table(page_table, window_table)
        batch = mesh_batch(axes, x.shape[0], cache, table, *lengths, writes=True)
        sequences = split_batch(axes, batch)
        selects = sparse.has_indices(weights, cache, indices, dense)
        if not dense and not selects:
            # Inside the shard_map, lengths are traced, and could not show that they are short.
            sparse.check_selection(weights, cache, batch, indices, form)
            dense = True
    arguments = [
        tokens,
        own_weights,
        pages,
        *sequences,
        by_token(axes, "indices", indices),
        whole("layer", host_layer(layer, count_layers(weights, cache))),
    ]
    selection = tokens.specs if selects else None
    specs = LayerResult(out=tokens.specs, cache=pages.specs, indices=selection)
    return Sharding(arguments, specs, ("cache",), {"dense": bool(dense)}, _sum_outputs)


def _sum_outputs(result: LayerResult, axes: MeshAxes) -> LayerResult:
    return dataclasses.replace(result, out=sum_over_heads(result.out, axes))


on_mesh = mesh_method(attention_layer, rule)
