"""One step of the preprocess operator on unpacked weights, in each of its cache modes."""

import dataclasses
import math
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.ascend.modes import CACHE_MODES, check_has_ascends_steps, mode_name, require
from mla_jax.ascend.shapes import flat_table, nz_block_size
from mla_jax.cache.cache import check_two_arrays
from mla_jax.cache.layouts import array_dims, array_widths
from mla_jax.cache.wrap import wrap_cache
from mla_jax.models.config import input_width, row_widths
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.mla_preprocess.steps import run_preprocess
from mla_jax.ops.qkv import kv_rows
from mla_jax.ops.qkv.arguments import Input, make_rope
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import FLOATS, INT8, Indices, Scale, Tensor

_LAYOUTS = {"kvcache": "rows", "krope_ctkv": "split", "int8_nzcache": "nz", "nzcache": "nz"}
_CACHE_NAMES = "kv_cache", "kv_cache_rope"
# In a flat buffer of rows, any page size that divides them addresses the same bytes.
_FLAT_PAGE_SIZE = 128


def preprocess_prepared(
    hidden_states: Annotated[Tensor, "tokens hidden"],
    weights: Weights,
    cos: Annotated[Tensor, "tokens ... rope"],
    sin: Annotated[Tensor, "tokens ... rope"],
    kv_cache: Tensor,
    kv_cache_rope: Tensor | None,
    slot_mapping: Annotated[Indices, "tokens"],
    *,
    ctkv_scale: Scale | None = None,
    q_nope_scale: Annotated[Tensor, "heads"] | None = None,
    cache_mode: str | int | None = "krope_ctkv",
    enable_inner_out: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array | None, ...]:
    """One step with weights from `prepare_preprocess`. The caches are donated.

    Args:
      hidden_states: floats `[T, hidden]`.
      weights: from `prepare_preprocess`.
      cos: floats `[T, rope]` or `[T, 1, 1, rope]`, for channels that pair by halves.
      sin: floats of the same shape.
      kv_cache: the latents `[blocks, block size, 1, latent]`, or in `"kvcache"` the whole rows. In
        NZ it is `[blocks, latent / C0, block size, C0]`. It has the hidden states' dtype, or int8.
      kv_cache_rope: the rope keys, likewise, but never int8. `"kvcache"` leaves it alone, and takes
        None.
      slot_mapping: int32 `[T]`, with the rules of `mla_jax.write_cache`.
      ctkv_scale: in `"int8_nzcache"`, the one value that the latent is divided by.
      q_nope_scale: in that mode, floats `[heads]`: what the absorbed q is multiplied by.
      cache_mode: `"kvcache"`, `"krope_ctkv"`, `"int8_nzcache"` or `"nzcache"`, or its code.
        None is the default.
      enable_inner_out: also return the normed q latent.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      `(q_out0, kv_cache, q_out1, kv_cache_rope)`, and `inner_out`, `[T, q rank]`, last if it is
      enabled. `q_out0` is `[T, heads, latent]`, which is int8 in `"int8_nzcache"`, and `q_out1` is
      `[T, heads, rope]`. In `"kvcache"` the first has both, and `q_out1` is None. The caches come
      back in the shapes they had.

    Raises:
      ValueError: a shape, a scale, `cache_mode` or a slot on the host is wrong; a scale that the
        mode needs is missing; the weights are V4's, or stacked; the caches are one array, or cannot
        be donated; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_weights(weights, MlaWeights)
    host_layer(None, weights.num_layers)
    mode = mode_name("cache_mode", cache_mode, CACHE_MODES)
    check_has_ascends_steps(config := weights.config)
    checks.array("hidden_states", hidden_states, FLOATS, tokens=None, hidden=input_width(config))
    if enable_inner_out:
        require("a q rank", weights.down.q_down, "enable_inner_out")
    check_two_arrays(kv_cache=kv_cache, kv_cache_rope=kv_cache_rope)
    if mode == "int8_nzcache":
        ctkv_scale = checks.scale(
            "ctkv_scale", require("ctkv_scale", ctkv_scale, mode), signed=True
        )
        q_nope_scale, heads = require("q_nope_scale", q_nope_scale, mode), weights.num_heads
        checks.array("q_nope_scale", q_nope_scale, FLOATS, heads=heads)
        q_nope_scale = checks.scale("q_nope_scale", q_nope_scale, (heads,), signed=True)
    else:
        ctkv_scale = q_nope_scale = None
    views, pages, page_size = _views((kv_cache, kv_cache_rope), mode, weights, hidden_states.dtype)
    size = f"kv_cache's {pages} blocks of {page_size}"
    return _OP(
        Request(implementation, bool(interpret)),
        x=hidden_states,
        weights=weights,
        cos=cos,
        sin=sin,
        kv_cache=kv_cache,
        kv_cache_rope=kv_cache_rope,
        slot_mapping=checks.host_indices("slot_mapping", slot_mapping, pages * page_size, size),
        ctkv_scale=ctkv_scale,
        q_nope_scale=q_nope_scale,
        mode=mode,
        views=views,
        return_q_latent=bool(enable_inner_out),
    )


def _views(
    buffers: tuple[Tensor, Tensor | None], mode: str, weights: Weights, dtype: np.dtype
) -> tuple[tuple[tuple[int, ...], ...], int, int]:
    """The mode's shape for each buffer, which Ascend treats as flat; then pages and their size."""
    layout = _LAYOUTS[mode]
    widths = array_widths(layout, row_widths(weights.config))
    dtypes = INT8 if mode == "int8_nzcache" else dtype, dtype
    used = []
    for name, buffer, width, expected in zip(_CACHE_NAMES, buffers, widths, dtypes, strict=False):
        checks.array(f"{name} (for {mode})", buffer, (expected,))
        assert buffer is not None
        used.append((name, buffer, width))

    first, rows = buffers[0], buffers[0].size // widths[0]
    if layout == "nz":
        page_size = nz_block_size(used)
    elif first.ndim >= 3 and math.prod(first.shape[2:]) == widths[0]:
        page_size = first.shape[1]
    else:
        page_size = math.gcd(rows, _FLAT_PAGE_SIZE)
    pages = max(rows // max(page_size, 1), 1)
    for name, buffer, width in used:
        if buffer.size != pages * page_size * width or not buffer.size:
            raise ValueError(
                f"{name} has shape {buffer.shape}, expected {pages} whole blocks of {page_size} "
                f"rows of {width} for {mode}"
            )
    dims = (array_dims(layout, width, own.dtype, pages, page_size, 1) for _, own, width in used)
    return tuple(tuple(named.values()) for named in dims), pages, page_size


def _ascend_preprocess(
    dispatcher: Dispatcher,
    x: Array,
    weights: MlaWeights,
    cos: Array | None,
    sin: Array | None,
    kv_cache: Array,
    kv_cache_rope: Array | None,
    slot_mapping: Array,
    ctkv_scale: Array | None,
    q_nope_scale: Array | None,
    mode: str,
    views: tuple[tuple[int, ...], ...],
    return_q_latent: bool,
) -> tuple[Array | None, ...]:
    config = weights.config
    arrays = [kv_cache.reshape(views[0])]
    if kv_cache_rope is not None and len(views) == 2:
        arrays.append(kv_cache_rope.reshape(views[1]))
    magnitude = None if ctkv_scale is None else abs(ctkv_scale)
    cache = wrap_cache(config, *arrays, layout=_LAYOUTS[mode], scale=magnitude)
    if ctkv_scale is not None:  # The operator takes a negative one too.
        cache = dataclasses.replace(cache, scale=ctkv_scale[0])
    slots = checks.indices("slot_mapping", slot_mapping, tokens=len(x))
    rows = kv_rows.to_cache(config, cache, slots, len(x), layer=None)
    rows = rows._replace(codecs=tuple(dataclasses.replace(c, via_fp16=True) for c in rows.codecs))
    if q_nope_scale is not None:
        by_channel = jnp.repeat(q_nope_scale, weights.up.absorb.shape[-1])[None]
        up = dataclasses.replace(weights.up, q_code_scale=by_channel)
        weights = dataclasses.replace(weights, up=up)

    if cos is not None and sin is not None:
        cos, sin = flat_table("cos", cos), flat_table("sin", sin)
    rope = make_rope(cos, sin, len(x), config)
    result, _ = run_preprocess(
        dispatcher, Input(x), weights, rope, rows, None, return_q_latent=return_q_latent
    )
    assert result.cache is not None
    kv_cache = result.cache.arrays[0].reshape(kv_cache.shape)
    outputs: tuple[Array | None, ...]
    if kv_cache_rope is not None and len(views) == 2:
        kv_cache_rope = result.cache.arrays[1].reshape(kv_cache_rope.shape)
        outputs = result.q_nope, kv_cache, result.q_rope, kv_cache_rope
    else:
        outputs = jnp.concatenate([result.q_nope, result.q_rope], -1), kv_cache, None, kv_cache_rope
    return (*outputs, result.q_latent) if return_q_latent else outputs


_OP = Op(_ascend_preprocess, donated=_CACHE_NAMES, static=("mode", "views", "return_q_latent"))
