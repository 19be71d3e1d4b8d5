"""`mla_prolog` on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.models.weights import Weights
from mla_jax.ops.mla_prolog.op import PrologResult, mla_prolog
from mla_jax.ops.qkv.sharding import split_arguments
from mla_jax.runtime.mesh import MeshAxes, Sharding, mesh_method
from mla_jax.runtime.specs import spec_field
from mla_jax.runtime.types import Index, Indices, Scale, Tensor


def rule(
    axes: MeshAxes,
    x: Tensor,
    weights: Weights,
    cos: Tensor | None,
    sin: Tensor | None,
    cache: Cache | None,
    slots: Indices | None,
    layer: Index | None,
    x_scale: Scale | None,
) -> Sharding:
    given = x, x_scale, weights, cos, sin, cache, slots, layer
    arguments, cache_specs = split_arguments(axes, *given)
    tokens, heads = spec_field(axes.data), spec_field(axes.data, axes.heads)
    specs = PrologResult(q=heads, kv=tokens, qr=tokens, qr_scale=tokens, cache=cache_specs)
    return Sharding(arguments, specs, donated=("cache",))


on_mesh = mesh_method(mla_prolog, rule)
