"""`mla_preprocess`."""

from typing import Any

from jax import Array
from jax.typing import DTypeLike

from mla_jax.backends import Backend
from mla_jax.cache import Cache
from mla_jax.dispatch import Op
from mla_jax.ops.front import host_arguments, host_kv_format, run_front
from mla_jax.weights import Weights
from pallas_kernels.operands import record


@record
class PreprocessResult:
    """Fields that do not apply are None."""

    q_nope: Array  # [T, heads, latent], absorbed; [heads, T, latent] with head_major
    q_rope: Array  # [T, heads, rope]
    cache: Cache | None
    latent: Array | None  # [T, latent], without a cache
    k_rope: Array | None  # [T, rope], without a cache
    q_latent: Array | None  # [T, q rank], with return_q_latent


def mla_preprocess(
    x: Any,
    weights: Weights,
    cos: Any,
    sin: Any,
    cache: Cache | None = None,
    slots: Any = None,
    *,
    layer: Any = None,
    return_q_latent: bool = False,
    head_major: bool = False,
    kv_dtype: DTypeLike | None = None,
    kv_scale: Any = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> PreprocessResult:
    """Everything ahead of attention for the V2/V3 family: absorbed queries, and the cache write.

    Sums are 32-bit and all other arithmetic is float32. Each projection's result is rounded to
    x's dtype, which is also the dtype of the results.

    Args:
      x: `[T, hidden]` bfloat16, float16 or float32.
      weights: from `load_layer`, `make_weights` or `random_weights`.
      cos: `[T, rope]`, from `rope_tables`. `cos=sin=None` turns RoPE off.
      sin: likewise.
      cache: donated, and returned in the result. Without it the rows are returned.
      slots: int32 `[T]`, with the rules of `write_cache`.
      layer: indexes stacked weights and a stacked cache; it may be traced.
      return_q_latent: also return the normed q latent, for a sparse indexer.
      head_major: return `q_nope` as `[heads, T, latent]`.
      kv_dtype: without a cache, the dtype of `latent` and `k_rope`.
      kv_scale: with an fp8 `kv_dtype`, what the rows are divided by.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.
    """
    arguments = host_arguments(weights, cache, slots, layer, for_v4=False)
    if return_q_latent and weights.config.q_lora_rank is None:
        raise ValueError("return_q_latent is True, but these weights have no q rank: drop it")
    return _OP(
        implementation,
        interpret,
        x=x,
        cos=cos,
        sin=sin,
        **arguments,
        **host_kv_format(cache, kv_dtype, kv_scale),
        head_major=bool(head_major),
        return_q_latent=bool(return_q_latent),
    )


def _mla_preprocess(backend: Backend, **arguments: Any) -> PreprocessResult:
    results, cache = run_front(backend, **arguments)
    q_nope, q_rope = results.q
    latent, k_rope = results.kv or (None, None)
    q_latent = None if results.q_latent is None else results.q_latent.values
    return PreprocessResult(q_nope, q_rope, cache, latent, k_rope, q_latent)


_OP = Op(_mla_preprocess, donated=("cache",), static=("kv_dtype", "head_major", "return_q_latent"))
