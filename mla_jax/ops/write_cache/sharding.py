"""`write_cache` on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import split_cache, split_slots
from mla_jax.ops.write_cache.op import write_cache
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices, Tensor


def rule(
    axes: MeshAxes,
    cache: Cache,
    latent: Tensor,
    k_rope: Tensor | None,
    slots: Indices,
    layer: Index | None,
) -> Sharding:
    pages = split_cache(axes, cache)
    arguments = [
        pages,
        by_token(axes, "latent", latent),
        by_token(axes, "k_rope", k_rope),
        split_slots(axes, slots, cache),
        whole("layer", host_layer(layer, cache.num_layers)),
    ]
    return Sharding(arguments, result_specs=pages.specs, donated=("cache",))


on_mesh = mesh_method(write_cache, rule)
