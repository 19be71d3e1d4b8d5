"""`mla_preprocess`."""

import dataclasses
from typing import Annotated, cast

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.cache.cache import Cache
from mla_jax.cache.row_formats import check_scale_given, requested_format
from mla_jax.models.config import Config, scales_q
from mla_jax.models.mla import MlaWeights
from mla_jax.models.rope import q_factors
from mla_jax.models.weights import Weights, check_weights
from mla_jax.ops.mla_preprocess.result import PreprocessResult
from mla_jax.ops.mla_preprocess.steps import run_preprocess
from mla_jax.ops.qkv.arguments import count_layers, host_optional_slots, make_input, make_operands
from mla_jax.ops.write_cache.steps import outdate_the_rest
from mla_jax.quant.codes import host_x_scale, result_dtype
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stacking import host_layer, nan_unless_it_exists
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import CODES, F32, FLOATS, FP8, Index, Indices, Scale, Tensor
from pallas_kernels.mla_preprocess.q_codes import QCodes


def mla_preprocess(
    x: Annotated[Tensor, "tokens hidden"],
    weights: Weights,
    cos: Annotated[Tensor, "tokens rope"] | None,
    sin: Annotated[Tensor, "tokens rope"] | None,
    cache: Cache | None = None,
    slots: Annotated[Indices, "tokens"] | None = None,
    *,
    positions: Annotated[Indices, "tokens"] | None = None,
    x_scale: Scale | None = None,
    out_dtype: DTypeLike | None = None,
    layer: Index | None = None,
    absorbed: bool = True,
    return_q_latent: bool = False,
    head_major: bool = False,
    q_dtype: DTypeLike | None = None,
    q_scale: Scale | None = None,
    kv_dtype: DTypeLike | None = None,
    kv_scale: Scale | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> PreprocessResult:
    """Everything ahead of attention for the V2/V3 family: absorbed queries, and the cache write.

    Sums are 32-bit and all other arithmetic is float32. Each projection's result is rounded to
    x's dtype, which is also the dtype of the results.

    Args:
      x: `[T, hidden]` bfloat16, float16 or float32. With `x_scale`, the 8-bit codes that the
        weights would quantise it to. They must then have no input norm, and no output gate.
      weights: from `load_layer`, `make_weights` or `random_weights`.
      cos: floats `[T, rope]`, from `rope_tables`. `cos=sin=None` turns RoPE off.
      sin: floats `[T, rope]`, likewise.
      cache: donated, and returned in the result. Without it the rows are returned.
      slots: int32 `[T]`, with the rules of `write_cache`.
      positions: int32 `[T]`: those of `cos` and `sin`. Mistral 4 needs them, since it scales q by
        them, and other models ignore them.
      x_scale: what x's codes are multiplied by: floats `[T, 1]`, or one value. For inputs that are
        scaled by block it has a column for each, and for `"mxfp8"` it may be float8_e8m0fnu.
      out_dtype: with `x_scale`, the float that stands for x's dtype. It is bfloat16 by default.
      layer: indexes stacked weights and a stacked cache; it may be traced.
      absorbed: with False, `q_nope` is the up projection's result, `[T, heads, nope]`, for
        attention over the keys of `expand_kv`. The absorption weights are then not read.
      return_q_latent: also return the normed q latent, for a sparse indexer.
      head_major: return `q_nope` with its heads first, as `[heads, T, width]`.
      q_dtype: float8_e4m3fn or int8, for a q in codes. Without `q_scale`, only `q_nope` is, with a
        scale for each token and head.
      q_scale: with `q_dtype`, the one value that both parts of q are divided by.
      kv_dtype: without a cache, the dtype of `latent` and `k_rope`: a float, or float8_e4m3fn.
      kv_scale: with an fp8 `kv_dtype`, the one value that the rows are divided by.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      A `PreprocessResult`: `q_nope`, `[T, heads, latent]`, `q_rope`, `[T, heads, rope]`, and the
      cache or, without one, `latent`, `[T, latent]`, and `k_rope`, `[T, rope]`. A model with an
      output gate also gets `gate`, for `project_out`.

    Raises:
      ValueError: a shape, `layer`, a scale or a slot on the host is wrong; the weights are V4's,
        have no q latent to return, or cannot take x's codes; codes and `x_scale`, `cos` and `sin`,
        or `cache` and `slots` do not come together; a scale comes without its dtype; `kv_dtype`
        comes with a cache; the model needs `positions`; the cache is for other weights, or cannot
        be donated; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    check_weights(weights, MlaWeights)
    if return_q_latent and weights.config.q_lora_rank is None:
        raise ValueError("return_q_latent is True, but these weights have no q rank: drop it")
    x_scale = host_x_scale(x, x_scale)
    if x_scale is not None and weights.config.output_gate:
        raise ValueError("x holds codes, but weights have an output gate, which takes x in floats")
    return _OP(
        Request(implementation, bool(interpret)),
        x=x,
        x_scale=x_scale,
        weights=weights,
        cos=cos,
        sin=sin,
        positions=_needed_positions(positions, cos, weights.config),
        cache=cache,
        slots=host_optional_slots(slots, cache),
        layer=host_layer(layer, count_layers(weights, cache)),
        out_dtype=result_dtype(x_scale, out_dtype),
        q_codes=_checked_q_codes(q_dtype, q_scale),
        kv_dtype=_checked_kv_dtype(kv_dtype, kv_scale, cache),
        kv_scale=None if kv_scale is None else checks.step_scale("kv_scale", kv_scale),
        absorbed=bool(absorbed),
        head_major=bool(head_major),
        return_q_latent=bool(return_q_latent),
    )


def _mla_preprocess(
    dispatcher: Dispatcher,
    x: Array,
    x_scale: Array | None,
    weights: MlaWeights,
    cos: Array | None,
    sin: Array | None,
    positions: Array | None,
    cache: Cache | None,
    slots: Array | None,
    layer: Array | None,
    out_dtype: np.dtype | None,
    q_codes: QCodes | None,
    kv_dtype: np.dtype | None,
    kv_scale: Array | None,
    absorbed: bool,
    head_major: bool,
    return_q_latent: bool,
) -> PreprocessResult:
    given, weights = make_input(x, x_scale, out_dtype, weights)
    rope, rows, index = make_operands(
        given, weights, cos, sin, cache, slots, layer, kv_dtype, kv_scale
    )
    if q_codes is not None and q_codes.scale is not None:
        q_codes = QCodes(q_codes.dtype, q_codes.scale.astype(F32).reshape(1, 1))
    factors = None
    if positions is not None:
        factors = q_factors(weights.config, checks.indices("positions", positions, tokens=len(x)))
    result, _ = run_preprocess(
        dispatcher,
        given,
        weights,
        rope,
        rows,
        index,
        absorbed=absorbed,
        head_major=head_major,
        return_q_latent=return_q_latent,
        q_codes=q_codes,
        q_factors=factors,
    )
    if rope is None:
        marked = result.q_nope, result.q_scale, result.latent
        q_nope, q_scale, latent = nan_unless_it_exists(index, marked)
        result = dataclasses.replace(result, q_nope=q_nope, q_scale=q_scale, latent=latent)
    if result.cache is None or rows.write is None:
        return result
    cache = outdate_the_rest(dispatcher, result.cache, rows.write.slots, index)
    return dataclasses.replace(result, cache=cache)


def host_positions(positions: Indices | None) -> Tensor | None:
    if positions is None:
        return None
    return checks.host_indices("positions", positions, 2**31, "the range of int32")


def _needed_positions(
    positions: Indices | None, cos: Tensor | None, config: Config
) -> Tensor | None:
    if positions is None and cos is not None and scales_q(config):
        raise ValueError(
            "positions is None, but this model scales q by its position (llama_4_scaling_beta): "
            "pass those that rope_tables got"
        )
    return host_positions(positions) if scales_q(config) else None


def _checked_q_codes(q_dtype: DTypeLike | None, q_scale: Scale | None) -> QCodes | None:
    if q_dtype is None:
        if q_scale is not None:
            raise ValueError("q_scale was given without q_dtype: pass q_dtype=jnp.float8_e4m3fn")
        return None
    scale = None if q_scale is None else cast(Array, checks.kernel_scale("q_scale", q_scale))
    return QCodes(checks.dtype("q_dtype", q_dtype, CODES), scale)


def _checked_kv_dtype(
    kv_dtype: DTypeLike | None, kv_scale: Scale | None, cache: Cache | None
) -> np.dtype | None:
    if cache is not None and (kv_dtype is not None or kv_scale is not None):
        raise ValueError(
            "kv_dtype or kv_scale was given with a cache, which has its own: drop them"
        )
    if kv_dtype is None:
        if kv_scale is not None:
            raise ValueError("kv_scale was given without kv_dtype: pass kv_dtype=jnp.float8_e4m3fn")
        return None
    dtype = checks.dtype("kv_dtype", kv_dtype, (*FLOATS, FP8))
    check_scale_given("kv_scale", kv_scale, requested_format("kv_dtype", dtype))
    return dtype


_OP = Op(
    _mla_preprocess,
    donated=("cache",),
    static=("out_dtype", "kv_dtype", "absorbed", "head_major", "return_q_latent"),
)
