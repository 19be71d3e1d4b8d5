"""`expand_kv` on a mesh."""

from jax import P

from mla_jax.models.weights import Weights, split_weights
from mla_jax.ops.expand_kv.op import check_has_value_up, expand_kv
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Tensor


def rule(axes: MeshAxes, latent: Tensor, weights: Weights, layer: Index | None) -> Sharding:
    check_has_value_up(weights)
    checks.array("latent", latent)
    arguments = [
        by_token(axes, "latent", latent),
        split_weights(axes, weights),
        whole("layer", host_layer(layer, weights.num_layers)),
    ]
    return Sharding(arguments, result_specs=P(axes.data, axes.heads))


on_mesh = mesh_method(expand_kv, rule)
