"""`indexer` on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import mesh_batch, split_batch, split_cache
from mla_jax.models.weights import Weights, split_weights
from mla_jax.ops.indexer.op import IndexerResult, indexer
from mla_jax.ops.qkv.arguments import count_layers
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices, Tensor


def rule(
    axes: MeshAxes,
    x: Tensor,
    q_latent: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    layer: Index | None,
) -> Sharding:
    """Along `heads`, every device makes the same selection, so there is no collective."""
    checks.array("x", x, tokens=None, hidden_size=None)
    tokens, pages = by_token(axes, "x", x), split_cache(axes, cache)
    description = x.shape[0], cache, page_table, kv_lens, cu_q_lens
    arguments = [
        tokens,
        by_token(axes, "q_latent", q_latent),
        split_weights(axes, weights),
        pages,
        *split_batch(axes, mesh_batch(axes, *description)),
        whole("layer", host_layer(layer, count_layers(weights, cache))),
    ]
    return Sharding(arguments, IndexerResult(tokens.specs, pages.specs), donated=("cache",))


on_mesh = mesh_method(indexer, rule)
