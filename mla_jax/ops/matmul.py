"""`quant_matmul`."""

import math
from typing import Any

from jax import Array

from mla_jax import checks
from mla_jax.backends import Backend, for_tokens
from mla_jax.dispatch import Op
from pallas_kernels.operands import Projection


def quant_matmul(
    x: Any, projection: Projection, *, implementation: str | None = None, interpret: bool = False
) -> Array:
    """`x @ w.T + bias`, from `[..., in]` to `[..., out]` in x's dtype.

    Quantises x as `projection` (from `quantize`) says, sums in 32 bits, scales in float32 and
    rounds once.
    """
    checks.instance("projection", projection, Projection, "quantize")
    return _OP(implementation, interpret, x=x, projection=projection)


def _quant_matmul(backend: Backend, x: Array, projection: Projection) -> Array:
    checks.array("projection.weight", projection.weight, out=None, fan_in=None)
    checks.array("x", x, checks.FLOATS)
    (fan_out, fan_in), batch = projection.weight.shape, x.shape[:-1]
    checks.array("x", x, **{f"batch{i}": None for i in range(len(batch))}, fan_in=fan_in)
    rows = x.reshape(math.prod(batch), fan_in)
    flat = for_tokens(backend, len(rows)).quant_matmul(rows, projection, None)
    return flat.reshape(*batch, fan_out)


_OP = Op(_quant_matmul)
