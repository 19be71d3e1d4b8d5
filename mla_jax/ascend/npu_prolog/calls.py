"""The operator's three calls, which repack the weights and then take a step."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array

from mla_jax.ascend.npu_prolog.modes import RowMode, WeightMode
from mla_jax.ascend.npu_prolog.step import Results, npu_prolog_prepared
from mla_jax.ascend.npu_prolog.weights import prepare_npu_prolog
from mla_jax.runtime import checks
from mla_jax.runtime.types import BF16, F32, INT8, Indices, Scale, Tensor


def npu_mla_prolog_v3(
    token_x: Annotated[Tensor, "*tokens hidden"],
    weight_dq: Annotated[Tensor, "hidden q_rank"],
    weight_uq_qr: Annotated[Tensor, "q_rank q_width"],
    weight_uk: Annotated[Tensor, "heads nope latent"],
    weight_dkv_kr: Annotated[Tensor, "hidden kv_row"],
    rmsnorm_gamma_cq: Annotated[Tensor, "q_rank"],
    rmsnorm_gamma_ckv: Annotated[Tensor, "latent"],
    rope_sin: Annotated[Tensor, "*tokens rope"],
    rope_cos: Annotated[Tensor, "*tokens rope"],
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Indices | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Scale | None = None,
    quant_scale_ckr: Scale | None = None,
    smooth_scales_cq: Tensor | None = None,
    actual_seq_len: Indices | None = None,
    k_nope_clip_alpha: Scale | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    token_x_dtype: None = None,
    weight_dq_dtype: None = None,
    weight_uq_qr_dtype: None = None,
    weight_dkv_kr_dtype: None = None,
    kv_cache_dtype: None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Results:
    """torch_npu's call, in every mode but HiFloat8. The caches are donated.

    It repacks the weights each time; a serving loop calls `prepare_npu_prolog` once instead.
    The arguments are those of `prepare_npu_prolog` and `npu_prolog_prepared`.

    Args:
      token_x_dtype: None, like `weight_dq_dtype`, `weight_uq_qr_dtype`, `weight_dkv_kr_dtype` and
        `kv_cache_dtype`. They serve HiFloat8 alone.

    Returns:
      `(query, query_rope, dequant_scale_q_nope, query_norm, dequant_scale_q_norm, kv_cache,
      kr_cache)`, as `npu_prolog_prepared`.

    Raises:
      ValueError: as in `prepare_npu_prolog` and `npu_prolog_prepared`, or a dtype is named.
      TypeError: an argument has the wrong type or dtype.
    """
    dtypes = {
        "token_x_dtype": token_x_dtype,
        "weight_dq_dtype": weight_dq_dtype,
        "weight_uq_qr_dtype": weight_uq_qr_dtype,
        "weight_dkv_kr_dtype": weight_dkv_kr_dtype,
        "kv_cache_dtype": kv_cache_dtype,
    }
    for name, dtype in dtypes.items():
        if dtype is not None:
            raise ValueError(
                f"{name} is {dtype}, expected None: it serves HiFloat8, which JAX lacks"
            )
    weights = prepare_npu_prolog(
        weight_dq,
        weight_uq_qr,
        weight_uk,
        weight_dkv_kr,
        rmsnorm_gamma_cq,
        rmsnorm_gamma_ckv,
        dequant_scale_w_dq=dequant_scale_w_dq,
        dequant_scale_w_uq_qr=dequant_scale_w_uq_qr,
        dequant_scale_w_dkv_kr=dequant_scale_w_dkv_kr,
        smooth_scales_cq=smooth_scales_cq,
        rmsnorm_epsilon_cq=rmsnorm_epsilon_cq,
        rmsnorm_epsilon_ckv=rmsnorm_epsilon_ckv,
        weight_quant_mode=weight_quant_mode,
        qc_qr_scale=qc_qr_scale,
        kc_scale=kc_scale,
    )
    return npu_prolog_prepared(
        token_x,
        weights,
        rope_sin,
        rope_cos,
        kv_cache,
        kr_cache,
        cache_index=cache_index,
        dequant_scale_x=dequant_scale_x,
        quant_scale_ckv=quant_scale_ckv,
        quant_scale_ckr=quant_scale_ckr,
        actual_seq_len=actual_seq_len,
        k_nope_clip_alpha=k_nope_clip_alpha,
        cache_mode=cache_mode,
        query_norm_flag=query_norm_flag,
        kv_cache_quant_mode=kv_cache_quant_mode,
        query_quant_mode=query_quant_mode,
        ckvkr_repo_mode=ckvkr_repo_mode,
        quant_scale_repo_mode=quant_scale_repo_mode,
        tile_size=tile_size,
        implementation=implementation,
        interpret=interpret,
    )


def npu_mla_prolog_v2(
    token_x: Annotated[Tensor, "*tokens hidden"],
    weight_dq: Annotated[Tensor, "hidden q_rank"],
    weight_uq_qr: Annotated[Tensor, "q_rank q_width"],
    weight_uk: Annotated[Tensor, "heads nope latent"],
    weight_dkv_kr: Annotated[Tensor, "hidden kv_row"],
    rmsnorm_gamma_cq: Annotated[Tensor, "q_rank"],
    rmsnorm_gamma_ckv: Annotated[Tensor, "latent"],
    rope_sin: Annotated[Tensor, "*tokens rope"],
    rope_cos: Annotated[Tensor, "*tokens rope"],
    cache_index: Annotated[Indices, "*tokens"],
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array, Array, Array, Array, Array]:
    """torch_npu's call, whose dtypes give the modes. The caches are donated.

    The arguments are those of `prepare_npu_prolog` and `npu_prolog_prepared`.

    Args:
      token_x: bfloat16, or int8 with int8 weights. Beside bfloat16, `weight_uq_qr` may be int8.
      kv_cache: bfloat16, or with any int8 weights int8. That is by channel beside a bfloat16
        `token_x`. Beside int8 it has one scale, and `query` is int8 too.
      quant_scale_ckv: `[1, latent]`. As on the device, one scale is its first element.
      cache_mode: `"PA_BSND"` or `"PA_NZ"`.

    Returns:
      `(query, query_rope, kv_cache, kr_cache, dequant_scale_q_nope)`. For a bfloat16 `query`, the
      last is a float32 `[1]` that means nothing.

    Raises:
      ValueError: as in `prepare_npu_prolog` and `npu_prolog_prepared`.
      TypeError: an argument has the wrong type or dtype.
    """
    checks.one_of("cache_mode", cache_mode, ("PA_BSND", "PA_NZ"))
    weight_mode, row_mode = _modes_by_dtype(token_x, weight_uq_qr, kv_cache)
    if row_mode is RowMode.ONE_SCALE and quant_scale_ckv is not None:
        checks.array("quant_scale_ckv", quant_scale_ckv, one=1, latent=None)
        quant_scale_ckv = quant_scale_ckv[0, :1]
    query, query_rope, q_scale, _, _, kv_cache, kr_cache = npu_mla_prolog_v3(
        token_x,
        weight_dq,
        weight_uq_qr,
        weight_uk,
        weight_dkv_kr,
        rmsnorm_gamma_cq,
        rmsnorm_gamma_ckv,
        rope_sin,
        rope_cos,
        kv_cache,
        kr_cache,
        cache_index=cache_index,
        dequant_scale_x=dequant_scale_x,
        dequant_scale_w_dq=dequant_scale_w_dq,
        dequant_scale_w_uq_qr=dequant_scale_w_uq_qr,
        dequant_scale_w_dkv_kr=dequant_scale_w_dkv_kr,
        quant_scale_ckv=quant_scale_ckv,
        quant_scale_ckr=quant_scale_ckr,
        smooth_scales_cq=smooth_scales_cq,
        rmsnorm_epsilon_cq=rmsnorm_epsilon_cq,
        rmsnorm_epsilon_ckv=rmsnorm_epsilon_ckv,
        cache_mode=cache_mode,
        weight_quant_mode=weight_mode,
        kv_cache_quant_mode=row_mode,
        query_quant_mode=int(row_mode is RowMode.ONE_SCALE),
        implementation=implementation,
        interpret=interpret,
    )
    return query, query_rope, kv_cache, kr_cache, q_scale if q_scale.ndim > 1 else jnp.ones(1, F32)


def npu_mla_prolog(
    token_x: Annotated[Tensor, "*tokens hidden"],
    weight_dq: Annotated[Tensor, "hidden q_rank"],
    weight_uq_qr: Annotated[Tensor, "q_rank q_width"],
    weight_uk: Annotated[Tensor, "heads nope latent"],
    weight_dkv_kr: Annotated[Tensor, "hidden kv_row"],
    rmsnorm_gamma_cq: Annotated[Tensor, "q_rank"],
    rmsnorm_gamma_ckv: Annotated[Tensor, "latent"],
    rope_sin: Annotated[Tensor, "*tokens rope"],
    rope_cos: Annotated[Tensor, "*tokens rope"],
    cache_index: Annotated[Indices, "*tokens"],
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array, Array, Array, Array]:
    """torch_npu's first call: `npu_mla_prolog_v2` for a bfloat16 `token_x`.

    The arguments are those of `npu_mla_prolog_v2`.

    Args:
      token_x: bfloat16 `[T, hidden]` or `[B, S, hidden]`.

    Returns:
      `(query, query_rope, kv_cache, kr_cache)`.

    Raises:
      ValueError: as in `prepare_npu_prolog` and `npu_prolog_prepared`.
      TypeError: an argument has the wrong type or dtype.
    """
    checks.array("token_x (npu_mla_prolog_v2 also takes int8)", token_x, (BF16,))
    return npu_mla_prolog_v2(
        token_x,
        weight_dq,
        weight_uq_qr,
        weight_uk,
        weight_dkv_kr,
        rmsnorm_gamma_cq,
        rmsnorm_gamma_ckv,
        rope_sin,
        rope_cos,
        cache_index,
        kv_cache,
        kr_cache,
        dequant_scale_x=dequant_scale_x,
        dequant_scale_w_dq=dequant_scale_w_dq,
        dequant_scale_w_uq_qr=dequant_scale_w_uq_qr,
        dequant_scale_w_dkv_kr=dequant_scale_w_dkv_kr,
        quant_scale_ckv=quant_scale_ckv,
        quant_scale_ckr=quant_scale_ckr,
        smooth_scales_cq=smooth_scales_cq,
        rmsnorm_epsilon_cq=rmsnorm_epsilon_cq,
        rmsnorm_epsilon_ckv=rmsnorm_epsilon_ckv,
        cache_mode=cache_mode,
        implementation=implementation,
        interpret=interpret,
    )[:4]


def _modes_by_dtype(
    token_x: Tensor, weight_uq_qr: Tensor, kv_cache: Tensor
) -> tuple[WeightMode, RowMode]:
    checks.array("token_x", token_x, (BF16, INT8))
    checks.array("weight_uq_qr", weight_uq_qr, (BF16, INT8))
    if token_x.dtype == INT8:
        weights, rows = WeightMode.INT8, RowMode.ONE_SCALE
    elif weight_uq_qr.dtype == INT8:
        weights, rows = WeightMode.INT8_UP, RowMode.BY_CHANNEL
    else:
        checks.array("kv_cache (beside bfloat16 weights)", kv_cache, (BF16,))
        return WeightMode.FLOATS, RowMode.FLOATS
    checks.array("kv_cache", kv_cache, (BF16, INT8))
    return weights, rows if kv_cache.dtype == INT8 else RowMode.FLOATS
