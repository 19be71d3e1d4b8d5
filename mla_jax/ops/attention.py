"""`paged_attention`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, for_tokens
from mla_jax.batch import host_batch, make_batch, warn_if_sparse
from mla_jax.cache import Cache, check_cache, key_parts, planes, row_formats
from mla_jax.checks import F32, FLOATS
from mla_jax.dispatch import Op
from mla_jax.ops.cache_access import host_layer, layer_index
from mla_jax.xla.partitioning import partitioned_by_xla, specs_of
from pallas_kernels.operands import Attention, Batch, record


@record
class AttentionResult:
    out: Array  # [T, heads, latent]: the attended latents, ahead of the V projection
    lse: Array  # float32 [T, heads]: the log of the sum of exp(score)


def paged_attention(
    q_nope: Any,
    q_rope: Any,
    cache: Cache,
    page_table: Any,
    kv_lens: Any,
    cu_q_lens: Any,
    *,
    sm_scale: Any,
    layer: Any = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> AttentionResult:
    """Causal attention in the absorbed form, for any mix of decode and prefill.

    A sequence's rows are its last tokens, and the cache already holds their keys. Scores and the
    softmax are float32. Padding rows, and those of a sequence with no keys, get zeros and an `lse`
    of minus infinity.

    Args:
      q_nope: `[T, heads, latent]`, from `mla_preprocess`. The result has its dtype.
      q_rope: `[T, heads, rope]`, likewise.
      cache: of the V2/V3 family. It is not donated.
      page_table: int32 `[B, max_pages]`: each sequence's pages. Unused entries may hold anything.
      kv_lens: int32 `[B]`: each sequence's keys, the new tokens included.
      cu_q_lens: int32 `[B + 1]`: sequence b has rows `cu_q_lens[b]` to `cu_q_lens[b + 1]`. The rows
        after the last are padding.
      sm_scale: what scores are multiplied by: `config.softmax_scale`.
      layer: which layer of a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.
    """
    check_cache(cache)
    checks.alive("cache", cache)
    if len(cache.widths) != 2:
        raise ValueError("cache is a V4 cache, expected a latent and a rope key for each token")
    checks.array("q_nope", q_nope, FLOATS, tokens=None, heads=None, latent=cache.widths[0])
    batch = host_batch(q_nope.shape[0], cache, page_table, kv_lens, cu_q_lens)
    warn_if_sparse(cache.index_topk, batch["page_table"], cache)
    return _OP(
        implementation,
        interpret,
        q_nope=q_nope,
        q_rope=q_rope,
        cache=cache,
        **batch,
        sm_scale=checks.scale("sm_scale", sm_scale),
        layer=host_layer(layer, cache.num_layers),
    )


def attend(
    backend: Backend,
    q: tuple[Array, Array],
    cache: Cache,
    batch: Batch,
    sm_scale: Array | float,
    layer: Array | None,
    *,
    with_lse: bool,
) -> tuple[Array, Array | None]:
    """An 8-bit cache's scale goes into the scores and the result, so no key is rounded."""
    latent_scale, rope_scale = (
        jnp.ones((), F32) if part.scale is None else part.scale[0, 0]
        for part in row_formats(cache, layer)
    )
    to_base_2 = sm_scale * math.log2(math.e)
    factors = jnp.stack([latent_scale * to_base_2, rope_scale * to_base_2, latent_scale])
    job = Attention(q, tuple(planes(cache)), batch, factors, layer, key_parts(cache), with_lse)
    return for_tokens(backend, len(q[0])).attend(job)


def _paged_attention(
    backend: Backend,
    q_nope: Array,
    q_rope: Array,
    cache: Cache,
    sm_scale: Array,
    layer: Any,
    **description: Any,
) -> AttentionResult:
    tokens, heads, _ = q_nope.shape
    checks.count("the head count of q_nope", heads)
    checks.array(
        "q_rope", q_rope, (q_nope.dtype,), tokens=tokens, heads=heads, rope=cache.widths[1]
    )

    def run(q: Any, cache: Cache, description: Any, sm_scale: Array, layer: Any) -> Any:
        batch = make_batch(tokens, cache, **description)
        return attend(backend, q, cache, batch, sm_scale[0], layer_index(layer), with_lse=True)

    specs = specs_of(q_nope), jax.P(*specs_of(q_nope)[:2])
    arguments = (q_nope, q_rope), cache, description, sm_scale, layer
    return AttentionResult(*partitioned_by_xla(run, specs, *arguments))


_OP = Op(_paged_attention)
