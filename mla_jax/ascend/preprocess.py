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

    It is `prepare_preprocess` and then `preprocess_prepared`, which say what each argument means.
    So it unpacks the weights each time, which a serving loop does once instead.

    Args:
      hidden_states: floats `[T, hidden]`.
      wdqkv: int8 or floats `[1, hidden / C0, latent + rope + q rank, C0]`.
      de_scale0: float32 or int64 `[latent + rope + q rank]`.
      gamma1: floats `[q rank]`.
      beta1: floats `[q rank]`, or None.
      wuq: int8 or floats `[1, q rank / C0, heads * (nope + rope), C0]`.
      de_scale1: float32 or int64 `[heads * (nope + rope)]`.
      gamma2: floats `[latent]`.
      cos: floats `[T, rope]` or `[T, 1, 1, rope]`.
      sin: floats of the same shape.
      wuk: floats `[heads, nope, latent]`, or in NZ.
      kv_cache: `[blocks, block size, 1, width]` or in NZ, of the input's dtype or int8. Donated.
      kv_cache_rope: likewise, for the rope keys, or None.
      slot_mapping: int32 `[T]`.
      quant_scale0: one value.
      quant_offset0: one value.
      bias0: int32 `[latent + rope + q rank]`.
      quant_scale1: one value.
      quant_offset1: one value.
      bias1: int32 `[heads * (nope + rope)]`.
      ctkv_scale: one value.
      q_nope_scale: floats `[heads]`.
      cache_mode: a name, or its code.
      quant_mode: a name, or its code.
      enable_inner_out: also return the normed q latent.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      What `preprocess_prepared` does: `(q_out0, kv_cache, q_out1, kv_cache_rope)`, with q as
      `[T, heads, width]`, and `inner_out`, `[T, q rank]`, last if it is enabled.

    Raises:
      ValueError: where `prepare_preprocess` or `preprocess_prepared` raises it.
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

    Args:
      input: floats `[T, hidden]`.
      gamma0: floats `[hidden]`: the norm's weights, which are required.
      beta0: floats `[hidden]`: its bias, or None.
      wdqkv: int8 or floats `[1, hidden / C0, latent + rope + q rank, C0]`.
      de_scale0: float32 or int64 `[latent + rope + q rank]`.
      gamma1: floats `[q rank]`.
      beta1: floats `[q rank]`, or None.
      wuq: int8 or floats `[1, q rank / C0, heads * (nope + rope), C0]`.
      de_scale1: float32 or int64 `[heads * (nope + rope)]`.
      gamma2: floats `[latent]`.
      cos: floats `[T, rope]` or `[T, 1, 1, rope]`.
      sin: floats of the same shape.
      wuk: floats `[heads, nope, latent]`, or in NZ.
      kv_cache: `[blocks, block size, 1, width]` or in NZ, of the input's dtype or int8. Donated.
      kv_cache_rope: likewise, for the rope keys, or None.
      slot_mapping: int32 `[T]`.
      quant_scale0: one value.
      quant_offset0: one value.
      bias0: int32 `[latent + rope + q rank]`.
      quant_scale1: one value.
      quant_offset1: one value.
      bias1: int32 `[heads * (nope + rope)]`.
      ctkv_scale: one value.
      q_nope_scale: floats `[heads]`.
      cache_mode: a name, or its code.
      quant_mode: a name, or its code.
      enable_inner_out: also return the normed q latent.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      What `preprocess_prepared` does: `(q_out0, kv_cache, q_out1, kv_cache_rope)`, with q as
      `[T, heads, width]`, and `inner_out`, `[T, q rank]`, last if it is enabled.

    Raises:
      ValueError: `gamma0` is None, or where `prepare_preprocess` or `preprocess_prepared` raises it.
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
