"""`read_cache` in NumPy."""

import math

import numpy as np
from jax.numpy import float8_e8m0fnu

from mla_jax.cache.cache import Cache, row_format_of
from mla_jax.cache.row_formats import OwnScales
from mla_jax.ops.quant_matmul.reference import f32
from mla_jax.ops.write_cache.reference import row_view, vector_bytes
from mla_jax.runtime.types import BF16, F32, FP8, Indices


def read_cache(cache: Cache, slots: Indices) -> tuple[np.ndarray, np.ndarray | None]:
    latent, own_scales = cache.widths[0], row_format_of(cache).own_scales
    if own_scales is OwnScales.BY_TILE and len(cache.widths) == 1:
        return _scaled_vectors(cache, slots), None
    stored = [_read_rows(np.asarray(array), cache, slots) for array in cache.arrays]
    if own_scales is OwnScales.BY_TILE:
        return _scaled_row(stored[0], *cache.widths)
    fields = [stored[0][:, :latent]]
    if own_scales is OwnScales.BY_TOKEN:
        return f32(fields[0]) * stored[1], None
    if len(stored) == 2:
        fields.append(stored[1])
    elif len(cache.widths) == 2:
        start = latent if cache.layout == "rows" else latent + -latent % 128
        fields.append(stored[0][:, start : start + cache.widths[1]])
    if cache.scale is not None:
        scales = [f32(cache.scale) if f.is_scaled else 1 for f in row_format_of(cache).fields]
        fields = [f32(field) * scale for field, scale in zip(fields, scales, strict=False)]
    return fields[0], fields[1] if len(fields) == 2 else None


def _scaled_row(rows: np.ndarray, latent: int, rope: int) -> tuple[np.ndarray, np.ndarray]:
    tiles = latent // 128
    if rows.dtype == np.uint8:
        codes, scales, k_rope = map(np.copy, np.split(rows, [latent, latent + 4 * tiles], axis=1))
        scales, k_rope = scales.view(F32), k_rope.view(BF16)
    else:
        pairs, rest = rows.view(np.uint8)[:, :latent], rows.view(BF16)[:, -(-tiles // 2) * 128 :]
        codes = np.concatenate([pairs[:, 0::2], pairs[:, 1::2]], axis=1)
        k_rope, scales = rest[:, :rope], f32(rest[:, rope : rope + tiles])
    return f32(codes.view(FP8)) * np.repeat(scales, 128, axis=1), f32(k_rope)


def _scaled_vectors(cache: Cache, slots: Indices) -> np.ndarray:
    array, (width,), rope = np.asarray(cache.arrays[0]), cache.widths, cache.unscaled_channels
    plain, tiles = width - rope, (width - rope) // 64
    if cache.layout == "rows":
        rows = np.zeros((len(slots), array.shape[2] + 8), np.uint8)
        for row, slot in zip(rows, np.asarray(slots).tolist(), strict=True):
            if 0 <= slot < cache.num_pages * cache.page_size:
                row[:] = np.concatenate(vector_bytes(array, cache.page_size, slot))
        codes, turned = rows[:, :plain], rows[:, plain:-8].copy().view(BF16)
        scales = f32(rows[:, -8:][:, :tiles].view(float8_e8m0fnu))
    else:
        rows = _read_rows(array, cache, slots)
        pairs, rest = rows.view(np.uint8)[:, :width], rows.view(BF16)[:, -(-width // 256) * 128 :]
        codes = np.concatenate([pairs[:, 0::2], pairs[:, 1::2]], axis=1)[:, :plain]
        scales, turned = f32(rest[:, :tiles]), rest[:, rest.shape[1] - rope :]
    return np.concatenate([f32(codes.view(FP8)) * np.repeat(scales, 64, axis=1), f32(turned)], 1)


def _read_rows(array: np.ndarray, cache: Cache, slots: Indices) -> np.ndarray:
    layout = "rows" if array.ndim == 2 else cache.layout  # Scales are `[pages, page_size]`.
    rows = np.zeros((len(slots), math.prod(array.shape[1:]) // cache.page_size), array.dtype)
    for token, slot in enumerate(np.asarray(slots).tolist()):
        if 0 <= slot < len(array) * cache.page_size:
            rows[token] = row_view(array, layout, *divmod(slot, cache.page_size)).ravel()
    return rows
