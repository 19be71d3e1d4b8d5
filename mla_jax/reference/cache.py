"""Cache writes, a token at a time, on copies."""

import dataclasses
from typing import Any

import numpy as np

from mla_jax.cache import Cache
from mla_jax.reference.linear import f32, saturate


def write_cache(cache: Cache, latent: Any, k_rope: Any, slots: Any) -> Cache:
    arrays = tuple(np.array(array) for array in cache.arrays)
    parts = [latent] if k_rope is None else [latent, k_rope]
    stored = [
        _store(part, arrays[i % len(arrays)].dtype, cache.scale) for i, part in enumerate(parts)
    ]
    if cache.layout in ("packed", "transposed"):
        stored = [np.pad(part, [(0, 0), (0, -part.shape[1] % 128)]) for part in stored]
    if len(arrays) == 1:
        stored = [np.concatenate(stored, axis=1)]
    for array, rows in zip(arrays, stored, strict=True):
        _write(array, cache.layout, cache.page_size, rows, slots)
    scale = None if cache.scale is None else f32(cache.scale)
    return dataclasses.replace(cache, arrays=arrays, scale=scale)  # type: ignore[arg-type]


def read_cache(cache: Cache, slots: Any) -> tuple[np.ndarray, np.ndarray | None]:
    parts = []
    for array in map(np.asarray, cache.arrays):
        rows = np.zeros((len(slots), array[0].size // cache.page_size), array.dtype)
        for token, slot in enumerate(np.asarray(slots).tolist()):
            if 0 <= slot < len(array) * cache.page_size:
                rows[token] = _row(array, cache.layout, *divmod(slot, cache.page_size)).ravel()
        if cache.scale is not None:
            rows = f32(rows) * (f32(cache.scale) if array.itemsize == 1 else 1)
        parts.append(rows)
    latent, *rope = cache.widths
    if len(parts) == 2 or not rope:
        return parts[0][:, :latent], parts[1] if rope else None
    start = latent if cache.layout == "rows" else latent + -latent % 128
    return parts[0][:, :latent], parts[0][:, start : start + rope[0]]


def copy_pages(cache: Cache, sources: Any, targets: Any) -> Cache:
    arrays = tuple(np.array(array) for array in cache.arrays)
    layers = () if cache.num_layers is None else (slice(None),)
    for array, before in zip(arrays, map(np.asarray, cache.arrays), strict=True):
        for source, target in zip(np.asarray(sources), np.asarray(targets), strict=True):
            if 0 <= source < cache.num_pages and 0 <= target < cache.num_pages:
                array[*layers, target] = before[*layers, source]
    return dataclasses.replace(cache, arrays=arrays)  # type: ignore[arg-type]


def reshape_and_cache(
    key: Any, value: Any, key_cache: Any, value_cache: Any, slot_mapping: Any, *, layout: str
) -> tuple[np.ndarray, np.ndarray | None]:
    def written(source: Any, cache: Any) -> np.ndarray:
        cache = np.array(cache)
        _write(
            cache, layout, cache.shape[2 if layout == "nz" else 1], np.asarray(source), slot_mapping
        )
        return cache

    return written(key, key_cache), None if value is None else written(value, value_cache)


def _store(values: Any, dtype: np.dtype, scale: Any) -> np.ndarray:
    if dtype.itemsize == 1:
        return saturate(f32(values) / f32(scale), dtype)
    return f32(values).astype(dtype)


def _write(array: np.ndarray, layout: str, page_size: int, rows: np.ndarray, slots: Any) -> None:
    for row, slot in zip(rows, np.asarray(slots).tolist(), strict=True):
        if 0 <= slot < len(array) * page_size:
            place = _row(array, layout, *divmod(slot, page_size))
            place[...] = row.reshape(place.shape)


def _row(array: np.ndarray, layout: str, page: int, offset: int) -> np.ndarray:
    """A view of one token's channels."""
    if layout == "packed":
        return array[page, offset // array.shape[2], offset % array.shape[2]]
    return array[page, :, offset] if layout in ("transposed", "nz") else array[page, offset]
