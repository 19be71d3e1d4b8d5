"""`export_pages` on a mesh."""

import jax.numpy as jnp
from jax import Array, lax

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import cache_specs, split_cache
from mla_jax.ops.export_pages.op import export_pages
from mla_jax.ops.pages.lists import host_lists, split_lists
from mla_jax.ops.pages.steps import map_pages
from mla_jax.runtime.mesh import MeshAxes, Sharding, axis_names, mesh_method
from mla_jax.runtime.types import Indices
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.tile_math import to_bits


def rule(
    axes: MeshAxes, cache: Cache, pages: Indices | None, window_pages: Indices | None
) -> Sharding:
    """Pages count over all shares: page p of share s is `s * pages of a share + p`.

    The result is whole on every device.
    """
    arguments = [split_cache(axes, cache)]
    arguments += split_lists(axes, cache, host_lists(cache, pages, window_pages))
    return Sharding(arguments, result_specs=cache_specs(cache, None), combine=_join_shares)


def _join_shares(part: Cache, axes: MeshAxes) -> Cache:
    """All shares but a page's own have zeros for it, so a sum of the bits is exact."""

    def total(own: CacheArray) -> Array:
        if own.array.size == 0:
            return jnp.zeros(own.array.shape, own.array.dtype)
        bits = lax.psum(to_bits(own.array), axis_names(axes.data))
        return lax.bitcast_convert_type(bits, own.array.dtype)

    return map_pages(total, map_pages(total, part, in_window=False), in_window=True)


on_mesh = mesh_method(export_pages, rule)
