"""`quant_matmul`."""

import math
from typing import Annotated

from jax import Array

from mla_jax.ops.quant_matmul import xla
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import FLOATS, Tensor
from pallas_kernels.common.operands import Projection
from pallas_kernels.quant_matmul import entry
from pallas_kernels.quant_matmul.gpu_tiling import GpuTiling
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling

QUANT_MATMUL: Stage[MatmulOperands, Array] = Stage(
    name="quant_matmul",
    count_tokens=lambda operands: len(operands.x),
    xla=xla.quant_matmul,
    kernel=entry.quant_matmul,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
)


def quant_matmul(
    x: Annotated[Tensor, "*batch in"],
    projection: Projection,
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> Annotated[Array, "*batch out"]:
    """`x @ w.T + bias`. It sums in 32 bits, scales in float32 and rounds once.

    Args:
      x: `[..., in]` bfloat16, float16 or float32.
      projection: from `quantize`, of a weight `[out, in]`. It also says how x is quantised.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      `[..., out]`, in x's dtype.

    Raises:
      ValueError: a shape is wrong, or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    checks.instance("projection", projection, Projection, "quantize")
    return _OP(Request(implementation, bool(interpret)), x=x, projection=projection)


def _quant_matmul(dispatcher: Dispatcher, x: Array, projection: Projection) -> Array:
    checks.array("projection.weight", projection.weight, out=None, fan_in=None)
    checks.array("x", x, FLOATS)
    batch = x.shape[:-1]
    free_axes = {f"batch{i}": None for i in range(len(batch))}
    checks.array("x", x, **free_axes, fan_in=projection.fan_in)
    rows = x.reshape(math.prod(batch), projection.fan_in)
    flat = dispatcher.run(QUANT_MATMUL, MatmulOperands(rows, projection, layer=None))
    return flat.reshape(*batch, projection.fan_out)


_OP = Op(_quant_matmul)
