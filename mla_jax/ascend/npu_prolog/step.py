"""One step of the operator, on weights that have been repacked."""

import dataclasses
import math
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array

from mla_jax.ascend.modes import check_has_ascends_steps
from mla_jax.ascend.npu_prolog import caches
from mla_jax.ascend.npu_prolog.caches import Paging
from mla_jax.ascend.npu_prolog.modes import (
    RowMode,
    WeightMode,
    check_follows,
    check_given,
    check_pair,
    read_mode,
    weight_mode_of,
)
from mla_jax.cache.cache import check_two_arrays
from mla_jax.models.config import input_width, row_widths
from mla_jax.models.mla import MlaWeights
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.mla_preprocess.steps import preprocess_operands, run_stages
from mla_jax.ops.qkv.arguments import make_input
from mla_jax.ops.qkv.kv_rows import KvRows
from mla_jax.quant.codes import checked_x_scale, public_scale
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stacking import host_layer
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import BF16, E8M0, F32, FLOATS, INT8, Indices, Scale, Tensor
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.common.scaled_rows import TILE_CHANNELS
from pallas_kernels.mla_preprocess.q_codes import QCodes
from pallas_kernels.qkv.operands import QkvResults

Results = tuple[Array, Array, Array, Array, Array, Array, Array]


class _RowScales(NamedTuple):
    """Those that the mode uses, each flat."""

    latent: Tensor | None
    rope: Tensor | None
    clip: Tensor | None


def npu_prolog_prepared(
    token_x: Annotated[Tensor, "*tokens hidden"],
    weights: Weights,
    rope_sin: Annotated[Tensor, "*tokens rope"],
    rope_cos: Annotated[Tensor, "*tokens rope"],
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Indices | None = None,
    dequant_scale_x: Tensor | None = None,
    quant_scale_ckv: Scale | None = None,
    quant_scale_ckr: Scale | None = None,
    actual_seq_len: Indices | None = None,
    k_nope_clip_alpha: Scale | None = None,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    implementation: str | None = None,
    interpret: bool = False,
) -> Results:
    """One step of `npu_mla_prolog_v3`, with weights from `prepare_npu_prolog`.

    L is the shape of the tokens, `[T]` or `[B, S]`. Their scales are always flat, with T = B * S.

    Args:
      token_x: `[L, hidden]`, in the dtype of `weight_dq`.
      weights: from `prepare_npu_prolog`.
      rope_sin: floats `[L, rope]`, for channels that have been parted into halves.
      rope_cos: floats of the same shape.
      kv_cache: the latents: `[pages, page size, 1, latent]`, or `[L, 1, latent]` without pages. By
        tile, it has whole rows of bytes. It is donated.
      kr_cache: the rope keys, likewise. By tile, it has the shape `[0]`.
      cache_index: each token's slot, `[L]`, of which a negative one is skipped. In the `"PA_BLK_"`
        modes, a page for each run of a sequence's tokens: `[B, runs]`, or flat with flat tokens.
      dequant_scale_x: for codes, floats `[T, 1]`, or in MXFP8 float8_e8m0fnu `[T, hidden / 32]`.
      quant_scale_ckv: what the latent is multiplied by: `[1]`, or by channel `[1, latent]`.
      quant_scale_ckr: by channel, `[1, rope]`: what the rope key is multiplied by.
      actual_seq_len: in the `"PA_BLK_"` modes with flat tokens, `[B]`: where each sequence ends.
      k_nope_clip_alpha: for int8 by tile, `[1]`: the share of a tile's peak that is not clipped.
      cache_mode: `"PA_BSND"`, `"PA_NZ"`, `"PA_BLK_BSND"`, `"PA_BLK_NZ"`, `"BSND"` or `"TND"`.
      query_norm_flag: also return the q latent, as the up projection takes it.
      kv_cache_quant_mode: 0 for bfloat16, 1 for one scale, 2 by channel, and 3 by tile.
      query_quant_mode: 1 where that is 1, for a `query` in codes, and otherwise 0.
      ckvkr_repo_mode: 1 where that is 3, and otherwise 0.
      quant_scale_repo_mode: likewise.
      tile_size: 128, by tile.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      `query`, `[L, heads, latent]`; `query_rope`, `[L, heads, rope]`; `dequant_scale_q_nope`,
      `[T, heads, 1]`; `query_norm`, `[L, q rank]`; `dequant_scale_q_norm`, shaped like
      `dequant_scale_x`; `kv_cache`; and `kr_cache`. What the modes lack has the shape `[0]`.

    Raises:
      ValueError: a shape, a mode, or an index or scale on the host is wrong; the modes do not go
        together; something that they need is missing, or that they do not use is given; the caches
        are one array, or cannot be donated; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_weights(weights, MlaWeights)
    assert isinstance(weights, MlaWeights)
    host_layer(None, weights.num_layers)
    check_has_ascends_steps(weights.config)
    if weights.down.q_down is None or weights.up.q_rope_up is None:
        raise ValueError(
            "weights lack a q rank or rope channels: take them from prepare_npu_prolog"
        )
    mode = weight_mode_of(weights)
    rows = read_mode("kv_cache_quant_mode", kv_cache_quant_mode, RowMode)
    check_pair(mode, rows)
    check_follows("query_quant_mode", query_quant_mode, int(rows is RowMode.ONE_SCALE), rows)
    is_by_tile = int(rows is RowMode.BY_TILE)
    check_follows("ckvkr_repo_mode", ckvkr_repo_mode, is_by_tile, rows)
    check_follows("quant_scale_repo_mode", quant_scale_repo_mode, is_by_tile, rows)
    if is_by_tile:
        check_follows("tile_size", tile_size, TILE_CHANNELS, rows)

    leading = _check_tokens(token_x, dequant_scale_x, rope_sin, rope_cos, weights)
    check_two_arrays(kv_cache=kv_cache, kr_cache=kr_cache)
    fields = caches.stored_fields(weights.config, mode, rows)
    paging = caches.find_paging(cache_mode, leading, (kv_cache, kr_cache), fields)
    index, ends = caches.host_index(paging, leading, cache_index, actual_seq_len)
    return _OP(
        Request(implementation, bool(interpret)),
        token_x=token_x,
        dequant_scale_x=dequant_scale_x,
        weights=weights,
        rope_sin=rope_sin,
        rope_cos=rope_cos,
        kv_cache=kv_cache,
        kr_cache=kr_cache,
        cache_index=index,
        actual_seq_len=ends,
        scales=_row_scales(weights, rows, quant_scale_ckv, quant_scale_ckr, k_nope_clip_alpha),
        paging=paging,
        rows=rows,
        returns_latent=bool(query_norm_flag),
    )


def _check_tokens(
    x: Tensor, scale: Tensor | None, sin: Tensor, cos: Tensor, weights: MlaWeights
) -> tuple[int, ...]:
    """Returns their shape."""
    mode, config = weight_mode_of(weights), weights.config
    checks.array(f"token_x (for weight_quant_mode={mode})", x, (mode.down_dtype,))
    names = ("sequences", "tokens") if x.ndim == 3 else ("tokens",)
    checks.array("token_x", x, None, **dict.fromkeys(names), hidden=input_width(config))
    leading = dict(zip(names, x.shape, strict=False))
    checks.array("rope_sin", sin, FLOATS, **leading, rope=config.qk_rope_head_dim)
    checks.array("rope_cos", cos, FLOATS, **leading, rope=config.qk_rope_head_dim)
    check_given("dequant_scale_x", scale, mode.down_dtype != BF16, f"weight_quant_mode={mode}")
    if scale is not None:
        checks.array("dequant_scale_x", scale, tokens=math.prod(x.shape[:-1]), scales=None)
    return x.shape[:-1]


def _row_scales(
    weights: MlaWeights, rows: RowMode, ckv: Scale | None, ckr: Scale | None, alpha: Scale | None
) -> _RowScales:
    mode, (latent, rope) = weight_mode_of(weights), row_widths(weights.config)
    described = f"kv_cache_quant_mode={rows} with weight_quant_mode={mode}"

    def checked(name: str, scale: Scale | None, is_used: bool, size: int) -> Tensor | None:
        check_given(name, scale, is_used, described)
        return None if scale is None else checks.step_scale(name, scale, (size,))

    is_by_channel = rows is RowMode.BY_CHANNEL
    is_static = is_by_channel or rows is RowMode.ONE_SCALE
    is_clipped = rows is RowMode.BY_TILE and mode.up_dtype == INT8
    return _RowScales(
        latent=checked("quant_scale_ckv", ckv, is_static, latent if is_by_channel else 1),
        rope=checked("quant_scale_ckr", ckr, is_by_channel, rope),
        clip=checked("k_nope_clip_alpha", alpha, is_clipped, 1),
    )


def _npu_mla_prolog(
    dispatcher: Dispatcher,
    token_x: Array,
    dequant_scale_x: Array | None,
    weights: MlaWeights,
    rope_sin: Array,
    rope_cos: Array,
    kv_cache: Array,
    kr_cache: Array,
    cache_index: Array | None,
    actual_seq_len: Array | None,
    scales: _RowScales,
    paging: Paging,
    rows: RowMode,
    returns_latent: bool,
) -> Results:
    leading, mode = token_x.shape[:-1], weight_mode_of(weights)
    x, cos, sin = (
        a.reshape(math.prod(leading), a.shape[-1]) for a in (token_x, rope_cos, rope_sin)
    )
    if dequant_scale_x is not None:  # This is for its name in any error.
        checked_x_scale(
            "dequant_scale_x", dequant_scale_x, {"tokens": len(x)}, weights.down.kv_down
        )
    given, weights = make_input(x, dequant_scale_x, BF16, weights)

    slots = caches.find_slots(paging, leading, cache_index, actual_seq_len)
    kv_rows = _kv_rows(weights, rows, paging, (kv_cache, kr_cache), slots, scales)
    operands = dataclasses.replace(
        preprocess_operands(given, weights, Rope(cos, sin), kv_rows, layer=None),
        return_q_latent=returns_latent,
        returns_latent_codes=True,
        q_codes=QCodes(mode.up_dtype) if rows is RowMode.ONE_SCALE else None,
    )
    results = run_stages(dispatcher, operands)
    assert results.cache is not None
    kv_cache = results.cache[0].reshape(kv_cache.shape)
    if rows is not RowMode.BY_TILE:
        kr_cache = results.cache[1].reshape(kr_cache.shape)
    queries = _queries(results, leading, scales)
    return *queries, *_query_norm(results, leading, mode), kv_cache, kr_cache


def _kv_rows(
    weights: MlaWeights,
    rows: RowMode,
    paging: Paging,
    buffers: tuple[Array, Array],
    slots: Array,
    scales: _RowScales,
) -> KvRows:
    if rows is RowMode.BY_TILE:
        row = caches.tiled_row(weights.config, weight_mode_of(weights))
        clip = None if scales.clip is None else jnp.asarray(scales.clip)
        write = CacheWrite((paging.view(buffers[0]),), slots, own_scales=row, clip=clip)
        return KvRows((Codec(F32), Codec(F32)), write=write)
    # The operator's scales multiply, and ours divide.
    pairs = zip(buffers, (scales.latent, scales.rope), strict=True)
    codecs = [Codec(a.dtype, None if by is None else jnp.reciprocal(by)[None]) for a, by in pairs]
    return KvRows(tuple(codecs), write=CacheWrite(tuple(map(paging.view, buffers)), slots))


def _queries(
    results: QkvResults, leading: tuple[int, ...], scales: _RowScales
) -> tuple[Array, Array, Array]:
    (q_nope, q_rope), q_scale = results.q, results.q_scale
    if q_scale is None:
        q_scale = jnp.zeros(0, F32)
    else:  # Attention multiplies a whole score by the scales of q_nope and of the latent.
        assert scales.latent is not None
        q_rope = (q_rope.astype(F32) * scales.latent[0] / q_scale).astype(BF16)
    q_nope, q_rope = (q.reshape(*leading, *q.shape[1:]) for q in (q_nope, q_rope))
    return q_nope, q_rope, q_scale


def _query_norm(
    results: QkvResults, leading: tuple[int, ...], mode: WeightMode
) -> tuple[Array, Array]:
    no_scale = jnp.zeros(0, E8M0 if mode is WeightMode.MXFP8 else F32)
    if results.q_latent is None:
        return jnp.zeros(0, mode.up_dtype), no_scale
    values, scale = results.q_latent.values, public_scale(results.q_latent.scale)
    return values.reshape(*leading, values.shape[1]), no_scale if scale is None else scale


_OP = Op(
    _npu_mla_prolog,
    donated=("kv_cache", "kr_cache"),
    static=("paging", "rows", "returns_latent"),
)
