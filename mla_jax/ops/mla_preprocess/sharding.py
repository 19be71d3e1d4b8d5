"""`mla_preprocess` on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.models.weights import Weights
from mla_jax.ops.mla_preprocess.op import host_positions, mla_preprocess
from mla_jax.ops.mla_preprocess.result import PreprocessResult
from mla_jax.ops.qkv.sharding import split_arguments
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method, whole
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
    positions: Indices | None,
    x_scale: Scale | None,
    q_scale: Scale | None,
    kv_scale: Scale | None,
    head_major: bool,
) -> Sharding:
    given = x, x_scale, weights, cos, sin, cache, slots, layer
    arguments, cache_specs = split_arguments(axes, *given)
    arguments.append(by_token(axes, "positions", host_positions(positions)))
    if q_scale is not None:
        arguments.append(whole("q_scale", checks.kernel_scale("q_scale", q_scale)))
    if kv_scale is not None:
        arguments.append(whole("kv_scale", checks.step_scale("kv_scale", kv_scale)))
    tokens, heads = spec_field(axes.data), spec_field(axes.data, axes.heads)
    q_nope = spec_field(axes.heads, axes.data) if head_major else heads
    specs = PreprocessResult(
        q_nope=q_nope,
        q_rope=heads,
        cache=cache_specs,
        latent=tokens,
        k_rope=tokens,
        q_latent=tokens,
        q_scale=q_nope,
        gate=heads,
    )
    return Sharding(arguments, specs, donated=("cache",))


on_mesh = mesh_method(mla_preprocess, rule)
