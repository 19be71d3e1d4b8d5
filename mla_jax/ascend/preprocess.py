"""The preprocess operator's calls and cache modes."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from mla_jax import checks
from mla_jax.ascend.modes import CACHE_MODES, mode_name, require
from mla_jax.ascend.weights import prepare_preprocess
from mla_jax.backends import Backend
from mla_jax.cache import wrap_cache
from mla_jax.checks import F32, FLOATS, INT8
from mla_jax.config import row_widths
from mla_jax.dispatch import Op
from mla_jax.layouts import array_dims, array_widths, nz_block
from mla_jax.ops.front import host_arguments, run_front
from mla_jax.weights import Weights

_LAYOUTS = {"kvcache": "rows", "krope_ctkv": "split", "int8_nzcache": "nz", "nzcache": "nz"}
_CACHE_NAMES = "kv_cache", "kv_cache_rope"
# For a flat buffer of rows, where any page size that divides them addresses the same bytes.
_FLAT_PAGE_SIZE = 128


def mla_preprocess(
    hidden_states: Any,
    wdqkv: Any,
    de_scale0: Any,
    gamma1: Any,
    beta1: Any,
    wuq: Any,
    de_scale1: Any,
    gamma2: Any,
    cos: Any,
    sin: Any,
    wuk: Any,
    kv_cache: Any,
    kv_cache_rope: Any,
    slot_mapping: Any,
    *,
    quant_scale0: Any = None,
    quant_offset0: Any = None,
    bias0: Any = None,
    quant_scale1: Any = None,
    quant_offset1: Any = None,
    bias1: Any = None,
    ctkv_scale: Any = None,
    q_nope_scale: Any = None,
    cache_mode: str | int = "krope_ctkv",
    quant_mode: str | int = "per_token_quant_symm",
    enable_inner_out: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Any, ...]:
    """vllm-ascend's call, for input that is already normalised. Returns as `preprocess_prepared`.

    It unpacks the weights each time; a serving loop calls `prepare_preprocess` once instead.
    """
    return _prepare_and_run(**locals())


def npu_mla_preprocess(
    input: Any,
    gamma0: Any,
    beta0: Any,
    wdqkv: Any,
    de_scale0: Any,
    gamma1: Any,
    beta1: Any,
    wuq: Any,
    de_scale1: Any,
    gamma2: Any,
    cos: Any,
    sin: Any,
    wuk: Any,
    kv_cache: Any,
    kv_cache_rope: Any,
    slot_mapping: Any,
    *,
    quant_scale0: Any = None,
    quant_offset0: Any = None,
    bias0: Any = None,
    quant_scale1: Any = None,
    quant_offset1: Any = None,
    bias1: Any = None,
    ctkv_scale: Any = None,
    q_nope_scale: Any = None,
    cache_mode: str | int = "krope_ctkv",
    quant_mode: str | int = "per_token_quant_symm",
    enable_inner_out: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Any, ...]:
    """torch_npu's call: `mla_preprocess` after an RMSNorm of the input."""
    arguments = dict(locals())
    require("gamma0", gamma0, "npu_mla_preprocess")
    return _prepare_and_run(arguments.pop("input"), **arguments)


def _prepare_and_run(hidden_states: Any, **arguments: Any) -> tuple[Any, ...]:
    each_step = (
        "cos",
        "sin",
        *_CACHE_NAMES,
        "slot_mapping",
        *(preprocess_prepared.__kwdefaults__ or ()),
    )
    step = {name: arguments.pop(name) for name in each_step}
    return preprocess_prepared(hidden_states, prepare_preprocess(**arguments), **step)


def preprocess_prepared(
    hidden_states: Any,
    weights: Weights,
    cos: Any,
    sin: Any,
    kv_cache: Any,
    kv_cache_rope: Any,
    slot_mapping: Any,
    *,
    ctkv_scale: Any = None,
    q_nope_scale: Any = None,
    cache_mode: str | int = "krope_ctkv",
    enable_inner_out: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Any, ...]:
    """One step with weights from `prepare_preprocess`.

    Returns `(q_out0, kv_cache, q_out1, kv_cache_rope)`, and `inner_out` last if it is enabled.
    The caches are donated, and come back in the shapes they had.
    """
    host_arguments(weights, None, None, None, for_v4=False)
    mode = mode_name("cache_mode", cache_mode, CACHE_MODES)
    checks.array(
        "hidden_states", hidden_states, FLOATS, tokens=None, hidden=weights.config.hidden_size
    )
    if enable_inner_out:
        require("a q rank", weights.front.q_down, "enable_inner_out")
    if kv_cache is kv_cache_rope is not None:
        raise ValueError("kv_cache and kv_cache_rope are one array, expected two: both are donated")
    if mode == "int8_nzcache":
        ctkv_scale = checks.scale("ctkv_scale", require("ctkv_scale", ctkv_scale, mode))
        require("q_nope_scale", q_nope_scale, mode)
    else:
        ctkv_scale = q_nope_scale = None
    views, pages, page_size = _views((kv_cache, kv_cache_rope), mode, weights, hidden_states.dtype)
    size = f"kv_cache's {pages} blocks of {page_size}"
    return _OP(
        implementation,
        interpret,
        x=hidden_states,
        weights=weights,
        cos=cos,
        sin=sin,
        kv_cache=kv_cache,
        kv_cache_rope=kv_cache_rope,
        slots=checks.host_indices("slot_mapping", slot_mapping, pages * page_size, size),
        ctkv_scale=ctkv_scale,
        q_nope_scale=q_nope_scale,
        mode=mode,
        views=views,
        return_q_latent=bool(enable_inner_out),
    )


def _views(
    buffers: tuple[Any, Any], mode: str, weights: Weights, dtype: Any
) -> tuple[tuple[tuple[int, ...], ...], int, int]:
    """The mode's shape for each buffer, which Ascend treats as flat; then pages and their size."""
    layout = _LAYOUTS[mode]
    widths = array_widths(layout, row_widths(weights.config))
    dtypes = INT8 if mode == "int8_nzcache" else dtype, dtype
    used = list(zip(_CACHE_NAMES, buffers, widths, dtypes, strict=False))
    for name, buffer, _, expected in used:
        checks.array(f"{name} (for {mode})", buffer, (expected,))

    first, rows = buffers[0], buffers[0].size // widths[0]
    if layout == "nz" and first.ndim == 4 and first.shape[-1] == nz_block(first.dtype):
        page_size = first.shape[2]
    elif first.ndim >= 3 and math.prod(first.shape[2:]) == widths[0]:
        page_size = first.shape[1]
    elif layout != "nz":
        page_size = math.gcd(rows, _FLAT_PAGE_SIZE)
    else:
        raise ValueError(
            f"kv_cache has shape {first.shape}, which does not show its block size: expected "
            f"[blocks, {widths[0] // nz_block(first.dtype)}, block_size, {nz_block(first.dtype)}]"
        )
    pages = max(rows // max(page_size, 1), 1)
    for name, buffer, width, _ in used:
        if buffer.size != pages * page_size * width or not buffer.size:
            raise ValueError(
                f"{name} has shape {buffer.shape}, expected {pages} whole blocks of {page_size} "
                f"rows of {width} for {mode}"
            )
    dims = (array_dims(layout, width, part, pages, page_size, 1) for _, _, width, part in used)
    return tuple(tuple(named.values()) for named in dims), pages, page_size


def _ascend_preprocess(
    backend: Backend,
    weights: Weights,
    kv_cache: Array,
    kv_cache_rope: Array,
    slots: Array,
    ctkv_scale: Array | None,
    q_nope_scale: Array | None,
    mode: str,
    views: tuple[tuple[int, ...], ...],
    **arguments: Any,
) -> tuple[Any, ...]:
    buffers = [kv_cache, kv_cache_rope]
    arrays = (buffer.reshape(view) for buffer, view in zip(buffers, views, strict=False))
    cache = wrap_cache(weights.config, *arrays, layout=_LAYOUTS[mode], scale=ctkv_scale)
    if q_nope_scale is not None and weights.front.absorb is not None:
        heads, _, latent = weights.front.absorb.shape
        checks.array("q_nope_scale", q_nope_scale, FLOATS, heads=heads)
        by_channel = jnp.repeat(q_nope_scale.astype(F32), latent)[None]
        front = dataclasses.replace(weights.front, q_code_scale=by_channel)
        weights = dataclasses.replace(weights, front=front)
    slots = checks.indices("slot_mapping", slots, tokens=len(arguments["x"]))

    results, written = run_front(
        backend, weights=weights, cache=cache, slots=slots, kv_via_fp16=True, **arguments
    )
    assert written is not None
    for i, array in enumerate(written.arrays):
        buffers[i] = array.reshape(buffers[i].shape)
    q = (jnp.concatenate(results.q, -1), None) if mode == "kvcache" else results.q
    inner_out = () if results.q_latent is None else (results.q_latent.values,)
    return q[0], buffers[0], q[1], buffers[1], *inner_out


_OP = Op(_ascend_preprocess, donated=_CACHE_NAMES, static=("mode", "views", "return_q_latent"))
