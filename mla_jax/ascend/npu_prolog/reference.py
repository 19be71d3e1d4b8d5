"""The operator in NumPy, on its own arguments. It shares nothing with the repacked weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mla_jax.ops.quant_matmul.reference import f32, matmul, rounded, saturate
from mla_jax.runtime.types import BF16, E8M0, INT8


class Settings(NamedTuple):
    """The arguments of `npu_mla_prolog_v3` that are numbers."""

    weight_quant_mode: int = 0
    kv_cache_quant_mode: int = 0
    rmsnorm_epsilon_cq: float = 1e-5
    rmsnorm_epsilon_ckv: float = 1e-5
    qc_qr_scale: float = 1.0
    kc_scale: float = 1.0


def npu_mla_prolog(given: Mapping[str, np.ndarray], settings: Settings) -> dict[str, np.ndarray]:
    """The results that the modes have, by name, with flat tokens, and each field of their rows."""
    mode, codes = settings.weight_quant_mode, given["weight_uq_qr"].dtype
    x = given["token_x"].reshape(-1, given["token_x"].shape[-1])
    heads, nope, latent = given["weight_uk"].shape

    def project(values: np.ndarray, scale: np.ndarray | None, name: str) -> np.ndarray:
        weight_scale = given.get(f"dequant_scale_w_{name}")
        if weight_scale is not None and weight_scale.dtype != E8M0:
            weight_scale = weight_scale.T
        weight = _dequantised(given[f"weight_{name}"].T, weight_scale)
        return f32(matmul(_dequantised(values, scale), weight.T))

    def rope(values: np.ndarray) -> np.ndarray:
        cos, sin = (f32(given[t]).reshape(len(x), 1, -1) for t in ("rope_cos", "rope_sin"))
        even, odd = values[..., 0::2], values[..., 1::2]
        return np.concatenate([even, odd], 2) * cos + np.concatenate([-odd, even], 2) * sin

    down, kv = (project(x, given.get("dequant_scale_x"), name) for name in ("dq", "dkv_kr"))
    if mode < 2:
        down, kv = rounded(down, BF16), rounded(kv, BF16)
    c = _norm(down, settings.rmsnorm_epsilon_cq) * f32(given["rmsnorm_gamma_cq"])
    c *= settings.qc_qr_scale * f32(given.get("smooth_scales_cq", np.ones(1)))
    results = {"query_norm": c.astype(BF16)}
    if mode:
        quantize = _microscale if mode == 3 else _by_peak
        results["query_norm"], results["dequant_scale_q_norm"] = quantize(c, codes)

    q = project(results["query_norm"], results.get("dequant_scale_q_norm"), "uq_qr")
    q = rounded(q, BF16).reshape(len(x), heads, -1)
    absorbed = matmul(q[..., :nope].transpose(1, 0, 2), given["weight_uk"]).transpose(1, 0, 2)
    results["query"] = f32(absorbed).astype(BF16)
    results["query_rope"] = rope(q[..., nope:]).astype(BF16)
    if settings.kv_cache_quant_mode == 1:
        results["query"], scale = _by_peak(f32(results["query"]), codes)
        q_rope = f32(results["query_rope"]) * given["quant_scale_ckv"].flat[0] / scale
        results["query_rope"], results["dequant_scale_q_nope"] = q_rope.astype(BF16), scale

    normed = _norm(kv[:, :latent], settings.rmsnorm_epsilon_ckv) * f32(given["rmsnorm_gamma_ckv"])
    fields = normed * np.float32(settings.kc_scale), rope(kv[:, None, latent:])[:, 0]
    return results | _rows(*fields, given, settings.kv_cache_quant_mode)


def _rows(
    latent: np.ndarray, k_rope: np.ndarray, given: Mapping[str, np.ndarray], mode: int
) -> dict[str, np.ndarray]:
    codes = given["weight_uq_qr"].dtype
    rows = {"latent": latent.astype(BF16), "k_rope": k_rope.astype(BF16)}
    if mode in (1, 2):
        rows["latent"] = saturate(latent * given["quant_scale_ckv"], codes)
    if mode == 2:
        rows["k_rope"] = saturate(k_rope * given["quant_scale_ckr"], codes)
    if mode == 3:
        tiles = latent.reshape(len(latent), -1, 128)
        peak = np.maximum(np.abs(tiles).max(axis=2, keepdims=True), np.float32(1e-4))
        peak *= given.get("k_nope_clip_alpha", np.float32(1))
        scales = peak / _top(codes)
        stored = saturate(np.clip(tiles, -peak, peak) / scales, codes)
        rows["latent"], rows["tile_scales"] = stored.reshape(latent.shape), scales[..., 0]
    return rows


def read_rows(
    kv_cache: np.ndarray, kr_cache: np.ndarray, slots: np.ndarray, latent: int, *, is_nz: bool
) -> dict[str, np.ndarray]:
    """The same fields, out of the caches."""
    if kr_cache.size:
        return {
            "latent": by_slot(kv_cache, is_nz)[slots],
            "k_rope": by_slot(kr_cache, is_nz)[slots],
        }
    rows = by_slot(kv_cache, is_nz)[slots]
    codes, k_rope, scales = map(np.copy, np.hsplit(rows, [latent, -4 * latent // 128]))
    return {"latent": codes, "k_rope": k_rope.view(BF16), "tile_scales": scales.view(np.float32)}


def by_slot(cache: np.ndarray, is_nz: bool) -> np.ndarray:
    """`[slots, width]`. In NZ, a page has 32 bytes of each of its tokens, and then the next 32."""
    width = cache.shape[-1]
    if is_nz:
        cache = cache.reshape(len(cache), -1, cache.shape[1], 32 // cache.itemsize).swapaxes(1, 2)
    return cache.reshape(-1, width)


def _dequantised(codes: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
    """A row has one scale, or one for each run of its values."""
    values = codes.astype(np.float64)
    if scales is None:
        return values
    return values * np.repeat(scales.astype(np.float64), codes.shape[1] // scales.shape[1], axis=1)


def _norm(values: np.ndarray, eps: float) -> np.ndarray:
    return f32(values / np.sqrt(np.square(values, dtype=np.float64).mean(1, keepdims=True) + eps))


def _top(codes: np.dtype) -> np.float32:
    return np.float32(127 if codes == INT8 else 448)


def _by_peak(values: np.ndarray, codes: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    scale = np.maximum(np.abs(values).max(-1, keepdims=True), np.float32(1e-12)) / _top(codes)
    return saturate(values / scale, codes), scale


def _microscale(values: np.ndarray, codes: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    blocks = rounded(values, BF16).reshape(len(values), -1, 32)
    scales = np.ldexp(np.float32(1), np.frexp(np.abs(blocks).max(2, keepdims=True))[1] - 9)
    return saturate(blocks / scales, codes).reshape(values.shape), scales[..., 0].astype(E8M0)
