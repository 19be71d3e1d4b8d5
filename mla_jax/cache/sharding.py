"""A cache and a batch on a mesh. Along `data`, each device has its own pages and sequences."""

import dataclasses

import jax
from jax import Array, P

from mla_jax.cache.cache import Cache, check_cache, host_slots, map_parts
from mla_jax.cache.host_batch import GivenBatch, host_batch
from mla_jax.cache.step import GivenStep, host_step
from mla_jax.models.config import Config
from mla_jax.quant.sharding import replicated
from mla_jax.runtime.mesh import MeshAxes, Split, by_token, count_shards, divide
from mla_jax.runtime.types import Indices, MeshAxis
from pallas_kernels.common.types import placeholder


def cache_specs(cache: Cache, data: MeshAxis) -> Cache:
    """The cache, with a `PartitionSpec` in the place of each array."""
    pages = P(data) if cache.num_layers is None else P(None, data)
    arrays, ends = jax.tree.map(lambda _: pages, (cache.arrays, cache.ends))
    with_parts = map_parts(lambda part: cache_specs(part, data), cache)
    return dataclasses.replace(with_parts, arrays=arrays, scale=replicated(cache.scale), ends=ends)


def split_cache(axes: MeshAxes, cache: Cache) -> Split:
    check_cache(cache)
    divide(axes, axes.data, cache.num_pages, f"cache has {cache.num_pages} pages")
    if cache.window_rows is not None:
        pages = cache.window_rows.num_pages
        divide(axes, axes.data, pages, f"cache has {pages} window pages")
    return Split("cache", cache, cache_specs(cache, axes.data))


def cache_share(axes: MeshAxes, cache: Cache) -> Cache:
    """One device's part of a cache, as shapes. Slots and page ids count within it."""

    def share(array: Array, spec: P) -> Array:
        return placeholder(jax.NamedSharding(axes.mesh, spec).shard_shape(array.shape), array.dtype)

    return jax.tree.map(share, cache, split_cache(axes, cache).specs)


def split_slots(axes: MeshAxes, slots: Indices, cache: Cache) -> Split:
    return by_token(axes, "slots", host_slots(slots, cache_share(axes, cache)))


def mesh_batch(
    axes: MeshAxes,
    tokens: int,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
) -> GivenBatch:
    """`host_batch` for a call that writes, with a share on each device along `data`."""
    shares, share = count_shards(axes, axes.data), cache_share(axes, cache)
    return host_batch(tokens // shares, share, page_table, kv_lens, cu_q_lens, shares, writes=True)


def mesh_step(
    axes: MeshAxes,
    tokens: int,
    config: Config,
    cache: Cache,
    page_table: Indices | None,
    kv_lens: Indices,
    cu_q_lens: Indices,
    window_table: Indices | None,
) -> GivenStep:
    """The same for `host_step`."""
    shares, share = count_shards(axes, axes.data), cache_share(axes, cache)
    return host_step(
        tokens // shares, config, share, page_table, kv_lens, cu_q_lens, window_table, shares
    )


def split_batch(axes: MeshAxes, given: GivenBatch | GivenStep) -> list[Split]:
    return [by_token(axes, name, array) for name, array in given._asdict().items()]
