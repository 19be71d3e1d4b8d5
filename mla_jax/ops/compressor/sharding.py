"""`compressor` on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import mesh_step, split_batch, split_cache
from mla_jax.models.weights import Weights, split_weights
from mla_jax.ops.compressor.op import check_has_compressor, compressor
from mla_jax.ops.qkv.arguments import count_layers
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices, Tensor


def rule(
    axes: MeshAxes,
    x: Tensor,
    weights: Weights,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    window_table: Indices | None,
    layer: Index | None,
) -> Sharding:
    """Along `heads`, every device makes the same entries, so there is no collective."""
    check_has_compressor(weights)
    checks.array("x", x, tokens=None, hidden_size=None)
    pages, tables = split_cache(axes, cache), (page_table, kv_lens, cu_q_lens, window_table)
    arguments = [
        by_token(axes, "x", x),
        split_weights(axes, weights),
        pages,
        *split_batch(axes, mesh_step(axes, x.shape[0], weights.config, cache, *tables)),
        whole("layer", host_layer(layer, count_layers(weights, cache))),
    ]
    return Sharding(arguments, result_specs=pages.specs, donated=("cache",))


on_mesh = mesh_method(compressor, rule)
