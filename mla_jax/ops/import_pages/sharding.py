"""`import_pages` on a mesh."""

from mla_jax.cache.cache import Cache
from mla_jax.cache.sharding import cache_specs, split_cache
from mla_jax.ops.import_pages.fit import check_part
from mla_jax.ops.import_pages.op import import_pages
from mla_jax.ops.pages.lists import host_lists, split_lists
from mla_jax.runtime.mesh import MeshAxes, Sharding, Split, mesh_method
from mla_jax.runtime.types import Indices


def rule(
    axes: MeshAxes, cache: Cache, part: Cache, pages: Indices | None, window_pages: Indices | None
) -> Sharding:
    """Pages count over all shares: page p of share s is `s * pages of a share + p`.

    Every device gets the whole part, and writes the pages that are its own.
    """
    own, lists = split_cache(axes, cache), host_lists(cache, pages, window_pages)
    check_part(cache, part, lists)
    whole = Split("part", part, cache_specs(part, None))
    arguments = [own, whole, *split_lists(axes, cache, lists)]
    return Sharding(arguments, result_specs=own.specs, donated=("cache",))


on_mesh = mesh_method(import_pages, rule)
