"""A cache and a batch on a mesh. Along `data`, each device has its own pages and sequences."""

import dataclasses

import jax
from jax import Array, P

from mla_jax.cache.cache import Cache, check_cache, parts_of
from mla_jax.cache.host_batch import GivenBatch, host_batch
from mla_jax.cache.step import GivenStep, host_step
from mla_jax.models.config import Config
from mla_jax.runtime.mesh import MeshAxes, Split, by_token, count_shards, divide
from mla_jax.runtime.types import Indices, MeshAxis
from pallas_kernels.common.types import PyTree, placeholder


def cache_specs(cache: Cache, data: MeshAxis) -> PyTree:
    pages = P(data) if cache.num_layers is None else P(None, data)
    replicated = jax.tree.map(lambda _: P(), cache)
    parts = {name: cache_specs(part, data) for name, part in parts_of(cache).items()}
    ends = None if cache.ends is None else pages
    return dataclasses.replace(replicated, arrays=(pages,) * len(cache.arrays), ends=ends, **parts)


def split_cache(axes: MeshAxes, cache: Cache) -> Split:
    check_cache(cache)
    divide(axes, axes.data, cache.num_pages, f"cache has {cache.num_pages} pages")
    if (window := cache.window_rows) is not None:
        divide(axes, axes.data, window.num_pages, f"cache has {window.num_pages} window pages")
    return Split("cache", cache, cache_specs(cache, axes.data))


def cache_share(axes: MeshAxes, cache: Cache) -> Cache:
    """One device's part of a cache, as shapes. Slots and page ids count within it."""

    def share(array: Array, spec: P) -> Array:
        return placeholder(jax.NamedSharding(axes.mesh, spec).shard_shape(array.shape), array.dtype)

    return jax.tree.map(share, cache, split_cache(axes, cache).specs)


def mesh_batch(
    axes: MeshAxes,
    tokens: int,
    cache: Cache,
    page_table: Indices,
    kv_lens: Indices,
    cu_q_lens: Indices,
    *,
    writes: bool,
    causal: bool = True,
    window: int | None = None,
) -> GivenBatch:
    """`host_batch`, for a share on each device along `data`."""
    shares, share = count_shards(axes, axes.data), cache_share(axes, cache)
    return host_batch(
        tokens // shares,
        share,
        page_table,
        kv_lens,
        cu_q_lens,
        shares,
        writes=writes,
        causal=causal,
        window=window,
    )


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
