"""`merge_attention`."""

import functools
from typing import Annotated

from jax import Array, P

from mla_jax.ops.merge_attention import xla
from mla_jax.ops.merge_attention.xla import MergeOperands
from mla_jax.ops.paged_attention.op import AttentionResult
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.partitioning import partitioned_by_xla, specs_of
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import F32, FLOATS, Tensor

MERGE_ATTENTION: Stage[MergeOperands, tuple[Array, Array]] = Stage(
    name="merge_attention",
    count_tokens=lambda operands: operands.out.shape[1],
    xla=xla.merge_attention,
    left_to_xla=dict.fromkeys(("tpu", "gpu"), "it is a weighted sum, which XLA fuses"),
)


def merge_attention(
    out: Annotated[Tensor, "parts tokens heads width"],
    lse: Annotated[Tensor, "parts tokens heads"],
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> AttentionResult:
    """Joins the results of attention over disjoint sets of keys into the result over all of them.

    Arithmetic is float32. Where a part's `lse` is minus infinity, it counts for nothing, whatever
    its `out` holds. A row with no keys in any part gets zeros and minus infinity. Every other NaN
    shows in its own row. The result may be merged again.

    Args:
      out: floats `[parts, T, heads, width]`: each part's attended latents, or values.
      lse: float32 `[parts, T, heads]`: the log of each part's sum of exp(score), in base e.
      implementation: None, `"xla"`, `"tpu"` or `"gpu"`. With each, the sum is XLA's.
      interpret: lets `"tpu"` or `"gpu"` be named on the CPU, as for the other ops.

    Returns:
      An `AttentionResult`: `out`, `[T, heads, width]` in the parts' dtype, and `lse`, `[T, heads]`.

    Raises:
      ValueError: a shape is wrong, or the named device is not the target.
      TypeError: an argument has the wrong type or dtype.
    """
    check_parts(out, lse)
    return _OP(Request(implementation, bool(interpret)), out=out, lse=lse)


def check_parts(out: Tensor, lse: Tensor) -> None:
    """The shapes. Dtypes are checked in the trace, where NumPy's float64 has become float32."""
    checks.array("out", out, parts=None, tokens=None, heads=None, width=None)
    parts, tokens, heads, _ = out.shape
    checks.array("lse", lse, parts=parts, tokens=tokens, heads=heads)


def _merge_attention(dispatcher: Dispatcher, out: Array, lse: Array) -> AttentionResult:
    checks.array("out", out, FLOATS)
    checks.array("lse", lse, (F32,))
    _, *spec = specs_of(out)
    run = functools.partial(dispatcher.run, MERGE_ATTENTION)
    merged = partitioned_by_xla(run, (P(*spec), P(*spec[:2])), MergeOperands(out, lse))
    return AttentionResult(*merged)


_OP = Op(_merge_attention)
