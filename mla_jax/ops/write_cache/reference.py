"""`write_cache` in NumPy: a token at a time, on a copy."""

from collections.abc import Sequence

import jax
import numpy as np

from mla_jax.cache.cache import Cache, parts_of, row_format_of
from mla_jax.cache.row_formats import Field, OwnScales
from mla_jax.ops.quant_matmul.reference import f32, saturate
from mla_jax.runtime.types import BF16, FP8, Indices, Tensor


def write_cache(cache: Cache, latent: Tensor, k_rope: Tensor | None, slots: Indices) -> Cache:
    arrays = [np.array(array) for array in cache.arrays]
    values = [latent] if k_rope is None or not k_rope.shape[1] else [latent, k_rope]
    row_format = row_format_of(cache)
    if row_format.own_scales is OwnScales.BY_TILE and len(cache.widths) == 1:
        stored = _scaled_vector(f32(latent), cache.unscaled_channels, cache.layout)
        if cache.layout == "rows":
            for *parts, slot in zip(*stored, np.asarray(slots).tolist(), strict=True):
                if 0 <= slot < cache.num_pages * cache.page_size:
                    row, scales = vector_bytes(arrays[0], cache.page_size, slot)
                    row[:], scales[:] = parts
            return with_arrays(cache, arrays)
    elif row_format.own_scales is OwnScales.BY_TILE:
        stored = _scaled_row(f32(latent), f32(values[-1])[:, : cache.widths[1]], cache.layout)
    elif row_format.own_scales is OwnScales.BY_TOKEN:
        scales = _power_of_two(np.maximum(np.abs(f32(latent)).max(axis=1), 1e-4) / 448)[:, None]
        write_rows(arrays[1][..., None], "rows", cache.page_size, scales, slots)
        stored = [saturate(f32(latent) / scales, FP8)]
    else:
        fields = zip(values, row_format.fields, strict=False)
        stored = [_store(field_values, field, cache.scale) for field_values, field in fields]
    if cache.layout in ("packed", "transposed"):
        stored = [np.pad(field, [(0, 0), (0, -field.shape[1] % 128)]) for field in stored]
    if cache.layout not in ("split", "nz"):
        stored = [np.concatenate(stored, axis=1)]
    for array, rows in zip(arrays, stored, strict=False):
        write_rows(array, cache.layout, cache.page_size, rows, slots)
    return with_arrays(cache, arrays)


def with_arrays(cache: Cache, arrays: Sequence[np.ndarray]) -> Cache:
    """The cache on the host, with other arrays."""
    scale = [] if cache.scale is None else [f32(cache.scale)]
    parts = map(np.array, jax.tree.leaves([*parts_of(cache).values(), cache.ends]))
    return jax.tree.unflatten(jax.tree.structure(cache), [*arrays, *scale, *parts])


def write_rows(
    array: np.ndarray, layout: str, page_size: int, rows: np.ndarray, slots: Indices
) -> None:
    for row, slot in zip(rows, np.asarray(slots).tolist(), strict=True):
        if 0 <= slot < len(array) * page_size:
            place = row_view(array, layout, *divmod(slot, page_size))
            place[...] = row.reshape(place.shape)


def row_view(array: np.ndarray, layout: str, page: int, offset: int) -> np.ndarray:
    """One token's channels."""
    if layout == "packed":
        return array[page, offset // array.shape[2], offset % array.shape[2]]
    return array[page, :, offset] if layout in ("transposed", "nz") else array[page, offset]


def _scaled_row(latent: np.ndarray, k_rope: np.ndarray, layout: str) -> list[np.ndarray]:
    tiles = latent.reshape(len(latent), latent.shape[1] // 128, 128)
    scales = _power_of_two(np.maximum(np.abs(tiles).max(axis=2) / 448, 1e-4))
    codes = saturate(tiles / scales[..., None], FP8).reshape(latent.shape).view(np.uint8)
    if layout == "rows":
        return [codes, scales.view(np.uint8), k_rope.astype(BF16).view(np.uint8)]
    pairs = np.stack(np.split(codes, 2, axis=1), axis=2).view(np.int16)[..., 0]
    return [pairs, np.concatenate([k_rope, scales], axis=1).astype(BF16).view(np.int16)]


def vector_bytes(array: np.ndarray, page_size: int, slot: int) -> tuple[np.ndarray, np.ndarray]:
    """Views of a token's codes and rope channels, and of its scales, in V4's "fp8_ds_mla"."""
    (page, offset), width = divmod(slot, page_size), array.shape[2]
    flat = array[page].reshape(-1)
    return flat[width * offset :][:width], flat[width * page_size + 8 * offset :][:8]


def _scaled_vector(vectors: np.ndarray, rope: int, layout: str) -> list[np.ndarray]:
    plain, turned = np.split(vectors, [vectors.shape[1] - rope], axis=1)
    tiles = plain.reshape(len(plain), plain.shape[1] // 64, 64)
    scales = _power_of_two(np.maximum(np.abs(tiles).max(axis=2), 1e-4) / 448)
    codes = saturate(tiles / scales[..., None], FP8).reshape(plain.shape).view(np.uint8)
    if layout == "rows":
        exponents = np.zeros((len(scales), 8), np.uint8)
        exponents[:, : scales.shape[1]] = np.log2(scales) + 127
        return [np.concatenate([codes, turned.astype(BF16).view(np.uint8)], axis=1), exponents]
    pairs = np.stack(np.split(np.pad(codes, [(0, 0), (0, rope)]), 2, axis=1), axis=2)
    scales = np.pad(scales, [(0, 0), (0, -(scales.shape[1] + rope) % 128)])
    rest = np.concatenate([scales, turned], axis=1).astype(BF16)
    return [pairs.view(np.int16)[..., 0], rest.view(np.int16)]


def _power_of_two(least: np.ndarray) -> np.ndarray:
    return f32(2 ** np.ceil(np.log2(least.astype(np.float64))))


def _store(values: Tensor, field: Field, scale: Tensor | None) -> np.ndarray:
    if field.is_scaled and scale is not None and values.dtype != field.dtype:
        return saturate(f32(values) / f32(scale), field.dtype)
    return f32(values).astype(field.dtype)
