"""The preprocess operator's two calls, which unpack the weights and then take a step."""

from typing import Annotated

from jax import Array

from mla_jax.ascend.modes import require
from mla_jax.ascend.prepared import preprocess_prepared
from mla_jax.ascend.weights import prepare_preprocess
from mla_jax.runtime.types import Indices, Scale, Tensor


def mla_preprocess(
    hidden_states: Annotated[Tensor, "tokens hidden"],
    wdqkv: Annotated[Tensor, "1 hidden/C0 kv_row+q_rank C0"],
    de_scale0: Annotated[Tensor, "kv_row+q_rank"] | None,
    gamma1: Annotated[Tensor, "q_rank"],
    beta1: Annotated[Tensor, "q_rank"] | None,
    wuq: Annotated[Tensor, "1 q_rank/C0 q_width C0"],
    de_scale1: Annotated[Tensor, "q_width"] | None,
    gamma2: Annotated[Tensor, "latent"],
    cos: Annotated[Tensor, "tokens ... rope"],
    sin: Annotated[Tensor, "tokens ... rope"],
    wuk: Annotated[Tensor, "heads nope latent"],
    kv_cache: Tensor,
    kv_cache_rope: Tensor | None,
    slot_mapping: Annotated[Indices, "tokens"],
    *,
    quant_scale0: Scale | None = None,
    quant_offset0: Tensor | float | None = None,
    bias0: Annotated[Tensor, "kv_row+q_rank"] | None = None,
    quant_scale1: Scale | None = None,
    quant_offset1: Tensor | float | None = None,
    bias1: Annotated[Tensor, "q_width"] | None = None,
    ctkv_scale: Scale | None = None,
    q_nope_scale: Annotated[Tensor, "heads"] | None = None,
    cache_mode: str | int | None = "krope_ctkv",
    quant_mode: str | int | None = "per_token_quant_symm",
    enable_inner_out: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array | None, ...]:
    """vllm-ascend's call, for input that is already normalised.

    It unpacks the weights each time; a serving loop calls `prepare_preprocess` once instead.
    The arguments are those of `prepare_preprocess` and `preprocess_prepared`.

    Args:
      hidden_states: floats `[T, hidden]`, after the input norm.

    Returns:
      `(q_out0, kv_cache, q_out1, kv_cache_rope)` and any `inner_out`, as `preprocess_prepared`.

    Raises:
      ValueError: as in `prepare_preprocess` and `preprocess_prepared`.
      TypeError: an argument has the wrong type or dtype.
    """
    weights = prepare_preprocess(
        wdqkv,
        de_scale0,
        gamma1,
        beta1,
        wuq,
        de_scale1,
        gamma2,
        wuk,
        quant_scale0=quant_scale0,
        quant_offset0=quant_offset0,
        bias0=bias0,
        quant_scale1=quant_scale1,
        quant_offset1=quant_offset1,
        bias1=bias1,
        quant_mode=quant_mode,
    )
    return preprocess_prepared(
        hidden_states,
        weights,
        cos,
        sin,
        kv_cache,
        kv_cache_rope,
        slot_mapping,
        ctkv_scale=ctkv_scale,
        q_nope_scale=q_nope_scale,
        cache_mode=cache_mode,
        enable_inner_out=enable_inner_out,
        implementation=implementation,
        interpret=interpret,
    )


def npu_mla_preprocess(
    input: Annotated[Tensor, "tokens hidden"],
    gamma0: Annotated[Tensor, "hidden"] | None,
    beta0: Annotated[Tensor, "hidden"] | None,
    wdqkv: Annotated[Tensor, "1 hidden/C0 kv_row+q_rank C0"],
    de_scale0: Annotated[Tensor, "kv_row+q_rank"] | None,
    gamma1: Annotated[Tensor, "q_rank"],
    beta1: Annotated[Tensor, "q_rank"] | None,
    wuq: Annotated[Tensor, "1 q_rank/C0 q_width C0"],
    de_scale1: Annotated[Tensor, "q_width"] | None,
    gamma2: Annotated[Tensor, "latent"],
    cos: Annotated[Tensor, "tokens ... rope"],
    sin: Annotated[Tensor, "tokens ... rope"],
    wuk: Annotated[Tensor, "heads nope latent"],
    kv_cache: Tensor,
    kv_cache_rope: Tensor | None,
    slot_mapping: Annotated[Indices, "tokens"],
    *,
    quant_scale0: Scale | None = None,
    quant_offset0: Tensor | float | None = None,
    bias0: Annotated[Tensor, "kv_row+q_rank"] | None = None,
    quant_scale1: Scale | None = None,
    quant_offset1: Tensor | float | None = None,
    bias1: Annotated[Tensor, "q_width"] | None = None,
    ctkv_scale: Scale | None = None,
    q_nope_scale: Annotated[Tensor, "heads"] | None = None,
    cache_mode: str | int | None = "krope_ctkv",
    quant_mode: str | int | None = "per_token_quant_symm",
    enable_inner_out: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array | None, ...]:
    """torch_npu's call: `mla_preprocess` after an RMSNorm of the hidden states in `input`.

    The arguments are those of `prepare_preprocess` and `preprocess_prepared`.

    Args:
      input: floats `[T, hidden]`.
      gamma0: floats `[hidden]`: the norm's weights, which are required.
      beta0: floats `[hidden]`: its bias, or None.

    Returns:
      `(q_out0, kv_cache, q_out1, kv_cache_rope)` and any `inner_out`, as `preprocess_prepared`.

    Raises:
      ValueError: `gamma0` is None, or as in `prepare_preprocess` and `preprocess_prepared`.
      TypeError: an argument has the wrong type or dtype.
    """
    require("gamma0", gamma0, "npu_mla_preprocess")
    weights = prepare_preprocess(
        wdqkv,
        de_scale0,
        gamma1,
        beta1,
        wuq,
        de_scale1,
        gamma2,
        wuk,
        gamma0=gamma0,
        beta0=beta0,
        quant_scale0=quant_scale0,
        quant_offset0=quant_offset0,
        bias0=bias0,
        quant_scale1=quant_scale1,
        quant_offset1=quant_offset1,
        bias1=bias1,
        quant_mode=quant_mode,
    )
    return preprocess_prepared(
        input,
        weights,
        cos,
        sin,
        kv_cache,
        kv_cache_rope,
        slot_mapping,
        ctkv_scale=ctkv_scale,
        q_nope_scale=q_nope_scale,
        cache_mode=cache_mode,
        enable_inner_out=enable_inner_out,
        implementation=implementation,
        interpret=interpret,
    )
