"""`project_out` on a mesh."""

from jax import P

from mla_jax.models.weights import Weights, check_has_output, split_weights
from mla_jax.ops.project_out.op import project_out
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import (
    MeshAxes,
    Sharding,
    by_token,
    by_token_and_head,
    mesh_method,
    sum_over_heads,
    whole,
)
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Tensor


def rule(
    axes: MeshAxes,
    latents: Tensor,
    weights: Weights,
    cos: Tensor | None,
    sin: Tensor | None,
    layer: Index | None,
) -> Sharding:
    """Its only collective is the sum over `heads`."""
    check_has_output(weights)
    checks.array("latents", latents)
    arguments = [
        by_token_and_head(axes, "latents", latents),
        split_weights(axes, weights),
        by_token(axes, "cos", cos),
        by_token(axes, "sin", sin),
        whole("layer", host_layer(layer, weights.num_layers)),
    ]
    return Sharding(arguments, result_specs=P(axes.data), combine=sum_over_heads)


on_mesh = mesh_method(project_out, rule)
