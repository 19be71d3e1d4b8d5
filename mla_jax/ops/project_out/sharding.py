"""`project_out` on a mesh."""

from jax import P

from mla_jax.models.weights import Weights, check_has_output, split_weights
from mla_jax.ops.project_out.op import project_out
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import (
    MeshAxes,
    Sharding,
    Split,
    by_token,
    by_token_and_head,
    divide,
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
    gate: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    layer: Index | None,
    head_major: bool,
) -> Sharding:
    """Its only collective is the sum over `heads`."""
    check_has_output(weights)
    checks.array("latents", latents)
    split_latents = _by_head_and_token if head_major else by_token_and_head
    arguments = [
        split_latents(axes, "latents", latents),
        split_weights(axes, weights),
        by_token_and_head(axes, "gate", gate),
        by_token(axes, "cos", cos),
        by_token(axes, "sin", sin),
        whole("layer", host_layer(layer, weights.num_layers)),
    ]
    return Sharding(arguments, result_specs=P(axes.data), combine=sum_over_heads)


def _by_head_and_token(axes: MeshAxes, name: str, array: Tensor) -> Split:
    checks.array(name, array, heads=None, tokens=None, width=None)
    divide(axes, axes.heads, array.shape[0], f"{name} has {array.shape[0]} heads")
    divide(axes, axes.data, array.shape[1], f"{name} has {array.shape[1]} rows")
    return Split(name, array, P(axes.heads, axes.data))


on_mesh = mesh_method(project_out, rule)
