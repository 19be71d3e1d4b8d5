"""`merge_attention` on a mesh."""

from jax import P

from mla_jax.ops.merge_attention.op import check_parts, merge_attention
from mla_jax.runtime.mesh import MeshAxes, Sharding, Split, divide, mesh_method
from mla_jax.runtime.types import Tensor


def rule(axes: MeshAxes, out: Tensor, lse: Tensor) -> Sharding:
    """Each device has all parts of its own tokens and heads, so there is no collective."""
    check_parts(out, lse)
    _, tokens, heads, _ = out.shape
    divide(axes, axes.data, tokens, f"out has {tokens} rows in each part")
    divide(axes, axes.heads, heads, f"out has {heads} heads")
    spec = P(None, axes.data, axes.heads)
    arguments = [Split("out", out, spec), Split("lse", lse, spec)]
    return Sharding(arguments, result_specs=P(axes.data, axes.heads))


on_mesh = mesh_method(merge_attention, rule)
