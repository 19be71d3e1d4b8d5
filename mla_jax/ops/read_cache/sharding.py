"""`read_cache` on a mesh."""

from jax import P

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import split_cache, split_slots
from mla_jax.ops.read_cache.op import read_cache
from mla_jax.runtime.mesh import MeshAxes, Sharding, mesh_method, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices


def rule(axes: MeshAxes, cache: Cache, slots: Indices, layer: Index | None) -> Sharding:
    arguments = [
        split_cache(axes, cache),
        split_slots(axes, slots, cache),
        whole("layer", host_layer(layer, cache.num_layers)),
    ]
    return Sharding(arguments, result_specs=P(axes.data))


on_mesh = mesh_method(read_cache, rule)
