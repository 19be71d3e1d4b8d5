"""The paged cache: raw arrays, and what it takes to read them."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax import checks
from mla_jax.checks import BF16, F16, F32, FLOATS, FP8, INT8
from mla_jax.config import Config, check_config, row_widths
from mla_jax.layouts import LAYOUTS, array_dims, array_rank, array_widths, page_size_of
from mla_jax.target import find_target
from pallas_kernels.operands import Encoding, KeyPart, Plane, megabytes, record, static, summary
from pallas_kernels.tile_math import round_up

CACHE_DTYPES = (*FLOATS, FP8, INT8)


@record
class Cache:
    """A pytree from `init_cache` or `wrap_cache`. Ops donate it, and return its successor."""

    arrays: tuple[Array, ...]
    scale: Array | None  # float32; [num_layers] in a stacked cache
    layout: str = static()
    widths: tuple[int, ...] = static()  # of the latent and the rope key; V4 has one
    rope_order: str | None = static()
    index_topk: int | None = static(default=None)  # the config's, so that attention can warn

    @property
    def dtype(self) -> np.dtype:
        """Of the latent."""
        return self.arrays[0].dtype

    @property
    def num_layers(self) -> int | None:
        """None unless the cache is stacked."""
        shape = self.arrays[0].shape
        return shape[0] if len(shape) > array_rank(self.layout) else None

    @property
    def num_pages(self) -> int:
        return self.arrays[0].shape[-array_rank(self.layout)]

    @property
    def page_size(self) -> int:
        return page_size_of(self.layout, self.arrays[0].shape)

    def __repr__(self) -> str:
        arrays = ", ".join(map(summary, self.arrays))
        return f"Cache({self.layout!r}, {arrays}, {megabytes(self.arrays)})"


def init_cache(
    config: Config,
    num_pages: int,
    page_size: int = 128,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    layout: str | None = None,
    packing: int | None = None,
    scale: Any = None,
    num_layers: int | None = None,
) -> Cache:
    """A zeroed cache of `num_pages * page_size` slots.

    Args:
      config: the layer whose rows it holds.
      num_pages: how many pages.
      page_size: tokens a page.
      dtype: bfloat16, float16, float32, float8_e4m3fn, or int8 with the rope key in bfloat16.
      layout: `"packed"` (the default on TPU), `"rows"` (elsewhere), `"transposed"`, `"split"`
        (the default for int8) or `"nz"`.
      packing: tokens a group in `"packed"`. By default, as many as share a 32-bit word.
      scale: required for 8-bit dtypes, which store `value / scale`. One value, or one a layer.
      num_layers: adds a leading axis, which ops index with `layer=`.
    """
    check_config(config)
    dtype = checks.dtype("dtype", dtype, CACHE_DTYPES)
    num_pages, page_size = (
        checks.count("num_pages", num_pages),
        checks.count("page_size", page_size),
    )
    layers = () if num_layers is None else (checks.count("num_layers", num_layers),)
    if layout is None:
        on_tpu = packing is not None or find_target(()).platform == "tpu"
        layout = "split" if dtype == INT8 else "packed" if on_tpu else "rows"
    _check_layout(layout, dtype)
    if packing is not None and layout != "packed":
        raise ValueError(f'packing was given with layout={layout!r}, but only "packed" has one')
    packing = 4 // dtype.itemsize if packing is None else checks.count("packing", packing)
    _check_slot_count("num_pages * page_size", num_pages * page_size, num_layers)
    scale = _own_scale(scale, dtype, num_layers)

    widths, shapes = row_widths(config), []
    dtypes = dtype, BF16 if dtype == INT8 else dtype
    for width, part_dtype in zip(array_widths(layout, widths), dtypes, strict=False):
        dims = array_dims(layout, width, part_dtype, num_pages, page_size, packing)
        shapes.append(((*layers, *dims.values()), part_dtype))
    _check_memory(num_pages, sum(math.prod(shape) * kind.itemsize for shape, kind in shapes))
    arrays = tuple(jnp.zeros(shape, part_dtype) for shape, part_dtype in shapes)
    return Cache(arrays, scale, layout, widths, config.rope_order, config.index_topk)


def wrap_cache(config: Config, *arrays: Any, layout: str, scale: Any = None) -> Cache:
    """An engine's own arrays as a `Cache`, with no copy. The first write donates them.

    Each array has its layout's shape, after an optional leading axis of layers.
    """
    check_config(config)
    checks.one_of("layout", layout, LAYOUTS)
    widths = row_widths(config)
    stored_widths = array_widths(layout, widths)
    if len(arrays) != len(stored_widths):
        raise ValueError(f"got {len(arrays)} arrays, expected {len(stored_widths)} for {layout=}")
    first, rank = arrays[0], array_rank(layout)
    checks.alive("arrays", arrays)
    checks.array("arrays[0]", first, CACHE_DTYPES)
    _check_layout(layout, first.dtype)
    if first.ndim not in (rank, rank + 1) or 0 in first.shape:
        raise ValueError(f"arrays[0] has shape {first.shape}, expected {rank} axes for {layout=}")
    num_layers = first.shape[0] if first.ndim > rank else None
    layers = {} if num_layers is None else {"layers": num_layers}
    pages, page_size = first.shape[-rank], page_size_of(layout, first.shape)
    for i, (array, width) in enumerate(zip(arrays, stored_widths, strict=True)):
        checks.array(
            f"arrays[{i}]", array, (BF16, F16) if i and first.dtype == INT8 else (first.dtype,)
        )
        dims = array_dims(layout, width, array.dtype, pages, page_size, first.shape[-2])
        checks.array(f"arrays[{i}]", array, **layers, **dims)
    _check_slot_count("the slot count of arrays[0]", pages * page_size, num_layers)
    scale = _own_scale(scale, first.dtype, num_layers)
    arrays = tuple(jnp.asarray(a) if isinstance(a, np.ndarray) else a for a in arrays)
    return Cache(arrays, scale, layout, widths, config.rope_order, config.index_topk)


def _check_layout(layout: str, dtype: np.dtype) -> None:
    checks.one_of("layout", layout, LAYOUTS)
    if dtype == INT8 and LAYOUTS[layout].joined:
        raise ValueError(
            f"layout is {layout!r}, expected 'split' or 'nz' for int8, whose rope key stays 16-bit"
        )


def _check_slot_count(name: str, slots: int, num_layers: int | None) -> None:
    if (total := slots * (num_layers or 1)) > checks.MAX_INT32:
        over = "" if num_layers is None else f" over {num_layers} layers"
        raise ValueError(f"{name} is {total}{over}, expected at most {checks.MAX_INT32}")


def _check_memory(num_pages: int, needed: int) -> None:
    """A host would otherwise swap, or kill the process, while it fills the cache with zeros."""
    probe = jnp.negative(np.ones(1, F32))
    if checks.is_traced(probe) or len(probe.devices()) > 1:
        return
    (device,) = probe.devices()
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if limit and needed > limit:
        raise ValueError(
            f"num_pages is {num_pages}, which takes {needed / 1e9:,.1f} GB, expected at most the "
            f"device's {limit / 1e9:,.1f} GB. Parallel.init_cache spreads pages over a mesh"
        )


def check_scale_given(name: str, scale: Any, dtype: np.dtype) -> None:
    if dtype.itemsize == 1 and scale is None:
        raise ValueError(f"{name} is missing: {dtype} stores value / {name}, so pass {name}=")
    if dtype.itemsize > 1 and scale is not None:
        raise ValueError(f"{name} was given, but {dtype} is stored unscaled: drop it")


def _own_scale(scale: Any, dtype: np.dtype, num_layers: int | None) -> Array | None:
    """A copy, so that donating this cache never deletes another's scale."""
    check_scale_given("scale", scale, dtype)
    if scale is None:
        return None
    values = checks.scale("scale", scale, (1, num_layers or 1))
    values = values.reshape(()) if num_layers is None else jnp.broadcast_to(values, (num_layers,))
    return jnp.array(values, F32, copy=True)


def check_cache(cache: Any) -> None:
    checks.instance("cache", cache, Cache, "init_cache or wrap_cache")


def planes(cache: Cache) -> list[Plane]:
    token_axes = LAYOUTS[cache.layout].token_axes
    return [Plane(array, token_axes, cache.num_layers is not None) for array in cache.arrays]


def key_parts(cache: Cache) -> tuple[KeyPart, ...]:
    layout = LAYOUTS[cache.layout]
    if not layout.joined:
        return tuple(KeyPart(i, 0, width) for i, width in enumerate(cache.widths))
    second = round_up(cache.widths[0], layout.align)
    return tuple(KeyPart(0, i * second, width) for i, width in enumerate(cache.widths))


def row_formats(cache: Cache, layer: Array | None) -> tuple[Encoding, ...]:
    """How each part of a row is stored."""
    scale = cache.scale
    if scale is not None:
        if scale.ndim and layer is not None:
            scale = jax.lax.dynamic_index_in_dim(scale, layer)
        scale = scale.reshape(1, 1)
    arrays = cache.arrays * len(cache.widths) if LAYOUTS[cache.layout].joined else cache.arrays
    return tuple(Encoding(a.dtype, scale if a.dtype.itemsize == 1 else None) for a in arrays)
