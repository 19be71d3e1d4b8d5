"""`write_cache` and `read_cache`."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, Xla, for_tokens
from mla_jax.cache import Cache, check_cache, key_parts, planes, row_formats
from mla_jax.checks import F32, FLOATS
from mla_jax.dispatch import Op
from mla_jax.layouts import LAYOUTS
from mla_jax.xla.cache_write import read_rows
from pallas_kernels.operands import Unsupported
from pallas_kernels.tile_math import encode, join_row


def write_cache(
    cache: Cache,
    latent: Any,
    k_rope: Any,
    slots: Any,
    *,
    layer: Any = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Cache:
    """Writes one row for each token, in place. `cache` is donated: use the one returned.

    Args:
      cache: from `init_cache` or `wrap_cache`.
      latent: floats `[T, latent]`, cast or quantised to the cache's dtype.
      k_rope: floats `[T, rope]`; None for a V4 cache.
      slots: int32 `[T]`, each `page * page_size + offset`. Negative slots are skipped, and of
        equal slots the last wins. Too-large slots raise if they are on the host, and are
        skipped otherwise.
      layer: which layer of a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.
    """
    return _WRITE(
        implementation,
        interpret,
        cache=cache,
        latent=latent,
        k_rope=k_rope,
        slots=host_slots(slots, cache),
        layer=host_layer(layer, cache.num_layers),
    )


def read_cache(
    cache: Cache,
    slots: Any,
    *,
    layer: Any = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array, Array | None]:
    """The `latent` and `k_rope` (None for V4) at `slots`, with zeros for skipped slots.

    They have the cache's dtype; 8-bit caches are dequantised to float32. The cache is not donated.
    This is a gather, which always runs on XLA.
    """
    slots = host_slots(slots, cache)
    checks.alive("cache", cache)
    layer = host_layer(layer, cache.num_layers)
    return _READ(implementation, interpret, cache=cache, slots=slots, layer=layer)


def host_slots(slots: Any, cache: Cache) -> Any:
    check_cache(cache)
    size = f"the cache's {cache.num_pages} pages of {cache.page_size}"
    return checks.host_indices("slots", slots, cache.num_pages * cache.page_size, size)


def host_layer(layer: Any, num_layers: int | None) -> Any:
    """`num_layers` is None where nothing is stacked."""
    if num_layers is None:
        if layer is not None:
            raise ValueError(
                "layer was given, but nothing is stacked: drop it, or add a layer axis"
            )
        return None
    if layer is None:
        raise ValueError(f"layer is missing: {num_layers} layers are stacked, so pass layer=")
    layer = checks.host_indices("layer", layer, num_layers, "the number of layers")
    if isinstance(layer, np.ndarray) and np.any(layer < 0):
        raise ValueError(f"layer is {layer}, expected 0 to {num_layers - 1}")
    return layer


def layer_index(layer: Any) -> Array | None:
    if layer is None:
        return None
    layer = checks.indices("layer", layer)
    if layer.ndim:
        raise ValueError(f"layer has shape {layer.shape}, expected a scalar")
    return layer


def write_encoded(
    backend: Backend, cache: Cache, parts: tuple[Array, ...], slots: Array, layer: Array | None
) -> Cache:
    """Writes the parts of each row, which already have their stored dtypes."""
    layout = LAYOUTS[cache.layout]
    rows = (join_row(parts, layout.align),) if layout.joined else parts
    pairs, backend = zip(planes(cache), rows, strict=True), for_tokens(backend, len(slots))
    arrays = tuple(backend.write_rows(plane, part, slots, layer) for plane, part in pairs)
    return dataclasses.replace(cache, arrays=arrays)


def _write_cache(
    backend: Backend, cache: Cache, latent: Array, k_rope: Array | None, slots: Any, layer: Any
) -> Cache:
    checks.array("latent", latent, FLOATS, tokens=None, latent=cache.widths[0])
    if len(cache.widths) == 2:
        checks.array("k_rope", k_rope, FLOATS, tokens=len(latent), rope=cache.widths[1])
    elif k_rope is not None:
        raise ValueError("k_rope was given, but a V4 cache holds one vector a token: pass None")
    slots, layer = checks.indices("slots", slots, tokens=len(latent)), layer_index(layer)
    values = (latent,) if k_rope is None else (latent, k_rope)
    parts = tuple(map(encode, values, row_formats(cache, layer)))
    return write_encoded(backend, cache, parts, slots, layer)


def _read_cache(
    backend: Backend, cache: Cache, slots: Any, layer: Any
) -> tuple[Array, Array | None]:
    if not isinstance(backend, Xla):
        raise Unsupported("read_cache is a gather, and has no kernel")
    slots, layer = checks.indices("slots", slots, tokens=None), layer_index(layer)
    rows = [read_rows(plane, slots, layer) for plane in planes(cache)]
    parts = [rows[part.plane][:, part.channels] for part in key_parts(cache)]
    if cache.scale is not None:
        scales = (1 if f.scale is None else f.scale for f in row_formats(cache, layer))
        parts = [part.astype(F32) * scale for part, scale in zip(parts, scales, strict=True)]
    return parts[0], parts[1] if len(parts) == 2 else None


_WRITE = Op(_write_cache, donated=("cache",))
_READ = Op(_read_cache)
