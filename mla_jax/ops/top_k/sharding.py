"""`top_k` on a mesh."""

from jax import P

from mla_jax.ops.top_k.op import host_lengths, top_k
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method
from mla_jax.runtime.types import Indices, Tensor


def rule(axes: MeshAxes, scores: Tensor, lengths: Indices | None) -> Sharding:
    lengths = host_lengths(scores, lengths)
    arguments = [by_token(axes, "scores", scores), by_token(axes, "lengths", lengths)]
    return Sharding(arguments, result_specs=P(axes.data))


on_mesh = mesh_method(top_k, rule)
