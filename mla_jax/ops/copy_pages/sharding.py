"""`copy_pages` on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import cache_share, split_cache
from mla_jax.ops.copy_pages.op import copy_pages, host_pages
from mla_jax.runtime.mesh import MeshAxes, Sharding, by_token, mesh_method
from mla_jax.runtime.types import Indices


def rule(
    axes: MeshAxes, cache: Cache, sources: Indices, targets: Indices, in_window: bool
) -> Sharding:
    """Each share has an equal part of the pairs, and copies within its own pages."""
    pages = split_cache(axes, cache)
    sources, targets = host_pages(sources, targets, cache_share(axes, cache), in_window)
    arguments = [pages, by_token(axes, "sources", sources), by_token(axes, "targets", targets)]
    return Sharding(arguments, result_specs=pages.specs, donated=("cache",))


on_mesh = mesh_method(copy_pages, rule)
