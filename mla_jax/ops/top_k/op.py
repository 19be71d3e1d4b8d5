"""`top_k`."""

import functools
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from mla_jax.ops.top_k import xla
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla
from mla_jax.runtime.specs import leading_spec
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import F32, FLOATS, Indices, Tensor
from pallas_kernels.top_k import entry
from pallas_kernels.top_k.gpu_tiling import GpuTiling
from pallas_kernels.top_k.operands import TopKOperands
from pallas_kernels.top_k.tpu_tiling import TpuTiling

_MOST_KEPT = 2**24

TOP_K: Stage[TopKOperands, Array] = Stage(
    name="top_k",
    count_tokens=lambda operands: len(operands.scores),
    xla=xla.top_k,
    kernel=entry.top_k,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
)


def top_k(
    scores: Annotated[Tensor, "tokens keys"],
    k: int,
    lengths: Annotated[Indices, "tokens"] | None = None,
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> Annotated[Array, "tokens k"]:
    """The positions of each row's `k` highest scores, exactly, as `paged_attention` takes them.

    Of equal scores the lower position wins. -0 equals 0, and a NaN counts as minus infinity.

    Args:
      scores: floats `[T, keys]`.
      k: how many to keep, up to 2**24.
      lengths: int32 `[T]`: how many of each row's scores count. The rest may hold anything. One
        past `keys` raises if it is on the host, and is clipped otherwise.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      int32 `[T, k]`: rising positions. A row with fewer than `k` scores ends in -1.

    Raises:
      ValueError: a shape, `k` or a length on the host is wrong, or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    lengths = host_lengths(scores, lengths)
    if (k := checks.count("k", k)) > _MOST_KEPT:
        raise ValueError(f"k is {k:,}, expected at most {_MOST_KEPT:,}")
    return _OP(Request(implementation, bool(interpret)), scores=scores, lengths=lengths, k=k)


def host_lengths(scores: Tensor, lengths: Indices | None) -> Tensor | None:
    checks.array("scores", scores, tokens=None, keys=None)
    keys = checks.count("the key count of scores", scores.shape[1])
    if lengths is None:
        return None
    return checks.host_indices("lengths", lengths, keys + 1, f"since scores has {keys} keys")


def _top_k(dispatcher: Dispatcher, scores: Array, lengths: Array | None, k: int) -> Array:
    checks.array("scores", scores, FLOATS)
    tokens, keys = scores.shape
    if lengths is None:
        lengths = jnp.full(tokens, keys, jnp.int32)
    lengths = jnp.clip(checks.indices("lengths", lengths, tokens=tokens), 0, keys)
    operands = TopKOperands(scores.astype(F32), lengths, k)
    run = functools.partial(dispatcher.run, TOP_K)
    return partitioned_by_xla(run, leading_spec(scores), operands)


_OP = Op(_top_k, static=("k",))
