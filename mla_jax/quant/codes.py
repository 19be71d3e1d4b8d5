"""An x that is quantised already, and comes with `x_scale`."""

import dataclasses
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.quant.projections import with_float_inputs
from mla_jax.runtime import checks
from mla_jax.runtime.types import BF16, CODES, E8M0, F32, FLOATS, Scale, Tensor
from pallas_kernels.common.operands import Projection, Quantizer


def host_x_scale(x: Tensor, x_scale: Scale | None) -> Tensor | None:
    """One value becomes a scalar."""
    checks.array("x", x)
    if x_scale is None:
        if x.dtype in CODES:
            raise ValueError(f"x_scale is missing, but x holds {x.dtype} codes: pass their scale")
        return None
    if x.dtype not in CODES:
        raise ValueError(f"x_scale was given, but x is {x.dtype}: pass codes, or drop x_scale")
    if getattr(x_scale, "shape", ()):
        return cast(Tensor, x_scale)
    return checks.step_scale("x_scale", x_scale).reshape(())


def result_dtype(x_scale: Tensor | None, out_dtype: DTypeLike | None) -> np.dtype | None:
    """What takes the place of x's dtype, if x is codes."""
    if x_scale is not None:
        return checks.dtype("out_dtype", BF16 if out_dtype is None else out_dtype, FLOATS)
    if out_dtype is not None:
        raise ValueError("out_dtype was given, but results have the dtype of a float x: drop it")
    return None


def taking_codes(projection: Projection, x: Array, owner: str) -> Projection:
    """The same projection, for codes with their own scales. `owner` names its argument."""
    quantizer = projection.quantizer
    if quantizer is None:
        raise ValueError(
            f"x holds {x.dtype} codes, but the inputs of {owner} stay floats: pass x in floats, "
            'or choose a quant that has 8-bit inputs, such as "int8", "fp8" or "fp8_block_w8a8"'
        )
    if x.dtype != quantizer.dtype:
        raise TypeError(f"x has dtype {x.dtype}, expected {quantizer.dtype}, as in {owner}")
    if projection.code_bias is not None:
        raise ValueError(
            f"x holds codes with no offset, but the inputs of {owner} have one: pass x in floats"
        )
    if quantizer.affine is None:
        return projection
    return dataclasses.replace(with_float_inputs(projection), quantizer=Quantizer(x.dtype))


def checked_x_scale(
    name: str, scale: Array, batch: dict[str, int], projection: Projection
) -> Array:
    """As the stages take it: `[tokens, 1]`, or with a column for each block of inputs."""
    blocks = -(-projection.fan_in // projection.scale_block) if projection.has_block_inputs else 1
    if scale.ndim == 0:
        scale = jnp.broadcast_to(scale, (*batch.values(), blocks))
    dtypes = (*FLOATS, E8M0) if projection.has_microscales else FLOATS
    checks.array(name, scale, dtypes, **batch, scales=blocks)
    scale = scale.reshape(-1, blocks)
    return scale.view(jnp.uint8) if scale.dtype == E8M0 else scale.astype(F32)


def public_scale(scale: Array | None) -> Array | None:
    """The stages keep microscales as bytes."""
    return scale.view(E8M0) if scale is not None and scale.dtype == jnp.uint8 else scale
