"""`quant_matmul`."""

import math
from typing import Annotated

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.ops.quant_matmul import xla
from mla_jax.quant.codes import checked_x_scale, host_x_scale, result_dtype, taking_codes
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import FLOATS, Scale, Tensor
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
    x_scale: Scale | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Annotated[Array, "*batch out"]:
    """`x @ w.T + bias`. It sums in 32 bits, scales in float32 and rounds once.

    Args:
      x: `[..., in]` bfloat16, float16 or float32. With `x_scale`, the projection's 8-bit codes.
      projection: from `quantize`, of a weight `[out, in]`. It also says how x is quantised.
      x_scale: what x's codes are multiplied by: floats `[..., 1]`, or one value. For inputs that
        are scaled by block it has a column for each, and for `"mxfp8"` it may be float8_e8m0fnu.
      out_dtype: with `x_scale`, the float that stands for x's dtype. It is bfloat16 by default.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      `[..., out]`, in x's dtype.

    Raises:
      ValueError: a shape is wrong; codes come without `x_scale`, or floats with it or `out_dtype`;
        the projection takes no codes, or ones with an offset; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    checks.instance("projection", projection, Projection, "quantize")
    x_scale = host_x_scale(x, x_scale)
    return _OP(
        Request(implementation, bool(interpret)),
        x=x,
        x_scale=x_scale,
        projection=projection,
        out_dtype=result_dtype(x_scale, out_dtype),
    )


def _quant_matmul(
    dispatcher: Dispatcher,
    x: Array,
    x_scale: Array | None,
    projection: Projection,
    out_dtype: np.dtype | None,
) -> Array:
    checks.array("projection.weight", projection.weight, out=None, fan_in=None)
    batch = {f"batch{i}": size for i, size in enumerate(x.shape[:-1])}
    checks.array("x", x, **dict.fromkeys(batch), fan_in=projection.fan_in)
    if x_scale is None:
        checks.array("x", x, FLOATS)
    else:
        projection = taking_codes(projection, x, "projection")
        x_scale = checked_x_scale("x_scale", x_scale, batch, projection)
    rows = x.reshape(math.prod(batch.values()), projection.fan_in)
    operands = MatmulOperands(rows, projection, layer=None, x_scale=x_scale, out_dtype=out_dtype)
    return dispatcher.run(QUANT_MATMUL, operands).reshape(*batch.values(), projection.fan_out)


_OP = Op(_quant_matmul, static=("out_dtype",))
