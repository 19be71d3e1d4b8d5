"""`mla_prolog`."""

from typing import Any

from jax import Array

from mla_jax.backends import Backend
from mla_jax.cache import Cache
from mla_jax.dispatch import Op
from mla_jax.ops.front import host_arguments, run_front
from mla_jax.weights import Weights
from pallas_kernels.operands import record


@record
class PrologResult:
    """Fields that do not apply are None."""

    q: Array  # [T, heads, head_dim]
    kv: Array | None  # [T, head_dim], without a cache
    qr: Array  # [T, q rank]: the q latent as the up projection takes it, codes or floats
    qr_scale: Array | None  # float32 [T, 1], where qr is quantised per token
    cache: Cache | None


def mla_prolog(
    x: Any,
    weights: Weights,
    cos: Any,
    sin: Any,
    cache: Cache | None = None,
    slots: Any = None,
    *,
    layer: Any = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> PrologResult:
    """Everything ahead of attention for DeepSeek-V4: normed and rotated queries and kv rows.

    Sums are 32-bit and all other arithmetic is float32. `q` and `kv` are rounded to x's dtype
    before and after RoPE. The arguments are those of `mla_preprocess`.
    """
    arguments = host_arguments(weights, cache, slots, layer, for_v4=True)
    return _OP(implementation, interpret, x=x, cos=cos, sin=sin, **arguments)


def run_prolog(backend: Backend, **arguments: Any) -> PrologResult:
    results, cache = run_front(backend, **arguments, return_q_latent=True)
    assert results.q_latent is not None
    return PrologResult(results.q[0], results.kv and results.kv[0], *results.q_latent, cache)  # type: ignore[arg-type]


_OP = Op(run_prolog, donated=("cache",))
