"""The arguments of preprocess and prolog on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import split_cache, split_slots
from mla_jax.models.weights import Weights, split_weights
from mla_jax.ops.qkv.arguments import check_paired, count_layers
from mla_jax.quant.sharding import split_x
from mla_jax.runtime.mesh import MeshAxes, Split, by_token, whole
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.types import Index, Indices, Scale, Tensor


def split_arguments(
    axes: MeshAxes,
    x: Tensor,
    x_scale: Scale | None,
    weights: Weights,
    cos: Tensor | None,
    sin: Tensor | None,
    cache: Cache | None,
    slots: Indices | None,
    layer: Index | None,
) -> tuple[list[Split], Cache | None]:
    """Also returns the cache's specs, which are None without one."""
    check_paired(cache, slots)
    arguments = [
        *split_x(axes, x, x_scale),
        by_token(axes, "cos", cos),
        by_token(axes, "sin", sin),
        split_weights(axes, weights),
    ]
    cache_specs = None
    if cache is not None and slots is not None:
        pages = split_cache(axes, cache)
        arguments += [pages, split_slots(axes, slots, cache)]
        cache_specs = pages.specs
    arguments.append(whole("layer", host_layer(layer, count_layers(weights, cache))))
    return arguments, cache_specs
