"""`mla_preprocess` on a mesh."""

from jax import P

from mla_jax.cache.cache import Cache
from mla_jax.models.weights import Weights
from mla_jax.ops.mla_preprocess.op import PreprocessResult, mla_preprocess
from mla_jax.ops.qkv.sharding import split_arguments
from mla_jax.runtime import checks
from mla_jax.runtime.mesh import MeshAxes, Sharding, mesh_method, whole
from mla_jax.runtime.types import Index, Indices, Scale, Tensor
from pallas_kernels.common.types import PyTree


def rule(
    axes: MeshAxes,
    x: Tensor,
    weights: Weights,
    cos: Tensor | None,
    sin: Tensor | None,
    cache: Cache | None,
    slots: Indices | None,
    layer: Index | None,
    kv_scale: Scale | None,
    head_major: bool,
) -> Sharding:
    arguments, cache_specs = split_arguments(axes, x, weights, cos, sin, cache, slots, layer)
    if kv_scale is not None:
        arguments.append(whole("kv_scale", checks.step_scale("kv_scale", kv_scale)))
    tokens: PyTree = P(axes.data)
    heads: PyTree = P(axes.data, axes.heads)
    q_nope: PyTree = P(axes.heads, axes.data) if head_major else heads
    specs = PreprocessResult(
        q_nope=q_nope,
        q_rope=heads,
        cache=cache_specs,
        latent=tokens,
        k_rope=tokens,
        q_latent=tokens,
    )
    return Sharding(arguments, specs, donated=("cache",))


on_mesh = mesh_method(mla_preprocess, rule)
