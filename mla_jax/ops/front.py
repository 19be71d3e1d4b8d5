"""What preprocess and prolog have in common: their checks, and the route of the kv rows."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, for_tokens
from mla_jax.cache import Cache, check_scale_given, planes, row_formats
from mla_jax.checks import FLOATS, FP8
from mla_jax.config import V4, row_widths
from mla_jax.layouts import LAYOUTS
from mla_jax.ops.cache_access import host_layer, host_slots, layer_index, write_encoded
from mla_jax.weights import Weights, check_weights, count_heads
from pallas_kernels.operands import Encoding, Job, Results, Rope, Write


def host_arguments(
    weights: Weights, cache: Cache | None, slots: Any, layer: Any, *, for_v4: bool
) -> dict[str, Any]:
    """Checks what a trace cannot see, and returns these arguments as `Op` takes them."""
    check_weights(weights)
    if (weights.config.model_type == V4) != for_v4:
        right_op = "mla_preprocess" if for_v4 else "mla_prolog"
        raise ValueError(f"weights are of type {weights.config.model_type!r}: call {right_op}")
    check_paired(cache, slots)
    return {
        "weights": weights,
        "cache": cache,
        "slots": None if cache is None else host_slots(slots, cache),
        "layer": host_layer_of(weights, cache, layer),
    }


def check_paired(cache: Cache | None, slots: Any) -> None:
    if (cache is None) != (slots is None):
        missing = "cache" if cache is None else "slots"
        raise ValueError(f"{missing} is None: pass both cache and slots, or neither")


def host_layer_of(weights: Weights, cache: Cache | None, layer: Any) -> Any:
    """The weights may be stacked, or the cache, or both."""
    down = weights.front.kv_down.weight
    of_weights = down.shape[0] if down.ndim == 3 else None
    of_cache = None if cache is None else cache.num_layers
    if of_weights and of_cache and of_weights != of_cache:
        raise ValueError(f"cache has {of_cache} layers, expected the weights' {of_weights}")
    return host_layer(layer, of_weights or of_cache)


def host_kv_format(cache: Cache | None, kv_dtype: Any, kv_scale: Any) -> dict[str, Any]:
    if cache is not None and (kv_dtype is not None or kv_scale is not None):
        raise ValueError(
            "kv_dtype or kv_scale was given with a cache, which has its own: drop them"
        )
    if kv_dtype is not None:
        kv_dtype = checks.dtype("kv_dtype", kv_dtype, (*FLOATS, FP8))
        check_scale_given("kv_scale", kv_scale, kv_dtype)
    elif kv_scale is not None:
        raise ValueError("kv_scale was given without kv_dtype: pass kv_dtype=jnp.float8_e4m3fn")
    if kv_scale is not None:
        kv_scale = checks.scale("kv_scale", kv_scale)
    return {"kv_dtype": kv_dtype, "kv_scale": kv_scale}


def run_front(
    backend: Backend,
    x: Array,
    weights: Weights,
    cos: Array | None,
    sin: Array | None,
    cache: Cache | None = None,
    slots: Any = None,
    layer: Any = None,
    kv_dtype: np.dtype | None = None,
    kv_scale: Array | None = None,
    head_major: bool = False,
    return_q_latent: bool = False,
    kv_via_fp16: bool = False,
) -> tuple[Results, Cache | None]:
    """With a cache, the results have no `kv`."""
    config, layer = weights.config, layer_index(layer)
    checks.array("x", x, FLOATS, tokens=None, hidden_size=config.hidden_size)
    if cache is None:
        scale = None if kv_scale is None else kv_scale.reshape(1, 1)
        dtype = x.dtype if kv_dtype is None else kv_dtype
        formats = tuple(Encoding(dtype, scale) for _ in row_widths(config))
    else:
        _check_fit(weights, cache)
        slots, formats = checks.indices("slots", slots, tokens=len(x)), row_formats(cache, layer)
    job = Job(
        x,
        weights.front,
        _rope(cos, sin, len(x), config.qk_rope_head_dim),
        tuple(dataclasses.replace(part, via_fp16=kv_via_fp16) for part in formats),
        layer,
        heads=count_heads(weights),
        rope_pairs=config.rope_order == "pairs",
        head_major=head_major,
        return_q_latent=return_q_latent,
    )
    backend = for_tokens(backend, len(x))
    if cache is None:
        return backend.run_job(job, None), None
    results = backend.run_job(job, Write(tuple(planes(cache)), slots, LAYOUTS[cache.layout].align))
    if results.kv is None:
        return results, dataclasses.replace(cache, arrays=results.cache)  # type: ignore[arg-type]
    return results._replace(kv=None), write_encoded(backend, cache, results.kv, slots, layer)


def _rope(cos: Array | None, sin: Array | None, tokens: int, width: int) -> Rope | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        missing = "cos" if cos is None else "sin"
        raise ValueError(f"{missing} is None: pass both tables, or cos=sin=None for no RoPE")
    checks.array("cos", cos, FLOATS, tokens=tokens, rope=width)
    checks.array("sin", sin, FLOATS, tokens=tokens, rope=width)
    return Rope(cos, sin)


def _check_fit(weights: Weights, cache: Cache) -> None:
    config = weights.config
    if cache.widths != row_widths(config):
        raise ValueError(
            f"cache holds rows of widths {cache.widths}, but weights give {row_widths(config)}: "
            "make the cache from weights.config"
        )
    if cache.rope_order != config.rope_order:
        raise ValueError(
            f"cache has rope_order={cache.rope_order!r}, but weights have {config.rope_order!r}: "
            "make the cache from weights.config"
        )
