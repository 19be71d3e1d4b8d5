"""`PreprocessResult`."""

from typing import Annotated

from jax import Array

from mla_jax.cache.cache import Cache
from pallas_kernels.common.records import record


@record
class PreprocessResult:
    """What `mla_preprocess` returns. Arrays have x's dtype, and fields that do not apply are None.

    Attributes:
      q_nope: `[T, heads, latent]`, or `[T, heads, nope]` with `absorbed=False`. Heads come first
        with `head_major`. It has `q_dtype` if that is given.
      q_rope: `[T, heads, rope]`. It has `q_dtype` if that comes with a `q_scale`.
      cache: the one given, with the new rows.
      latent: `[T, latent]`, without a cache. It has `kv_dtype` if that is given.
      k_rope: `[T, rope]`, likewise.
      q_latent: `[T, q rank]`, with `return_q_latent`.
      q_scale: float32 `[T, heads, 1]`, in the order of `q_nope`: what its codes are multiplied by,
        where `q_dtype` came without a scale.
      gate: `[T, heads, v or 1]`, with an `output_gate`: what `project_out` multiplies values by.
    """

    q_nope: Annotated[Array, "tokens heads width"]
    q_rope: Annotated[Array, "tokens heads rope"]
    cache: Cache | None
    latent: Annotated[Array, "tokens latent"] | None
    k_rope: Annotated[Array, "tokens rope"] | None
    q_latent: Annotated[Array, "tokens q_rank"] | None
    q_scale: Annotated[Array, "tokens heads 1"] | None = None
    gate: Annotated[Array, "tokens heads gates"] | None = None
