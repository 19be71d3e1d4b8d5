"""A q in 8 bits, in either form that `mla_preprocess` gives."""

from typing import cast

import numpy as np
from jax.typing import DTypeLike

from mla_jax.runtime import checks
from mla_jax.runtime.types import BF16, CODES, FLOATS, Scale, Tensor


def host_q_scale(q_nope: Tensor, q_scale: Scale | None) -> Tensor | None:
    """One value as `[1]`, or else `[T, heads, 1]`."""
    if q_scale is None:
        if q_nope.dtype in CODES:
            raise ValueError(
                f"q_scale is missing, but q_nope holds {q_nope.dtype} codes: pass the q_scale "
                "that mla_preprocess took or returned"
            )
        return None
    if q_nope.dtype not in CODES:
        raise ValueError(f"q_scale was given, but q_nope is {q_nope.dtype}, not codes: drop it")
    if not hasattr(q_scale, "shape") or len(q_scale.shape) < 3:
        return checks.step_scale("q_scale", q_scale)
    tokens, heads, _ = q_nope.shape
    checks.array("q_scale", q_scale, FLOATS, tokens=tokens, heads=heads, one=1)
    return cast(Tensor, q_scale)


def result_dtype(
    q_rope: Tensor | None, q_scale: Tensor | None, out_dtype: DTypeLike | None
) -> np.dtype | None:
    """For a q with codes. By default it is that of a rope part in floats, or else bfloat16."""
    if out_dtype is not None and q_scale is None:
        raise ValueError("out_dtype was given, but out has the dtype of a q in floats: drop it")
    if out_dtype is not None:
        return checks.dtype("out_dtype", out_dtype, FLOATS)
    if q_scale is None:
        return None
    dtype = getattr(q_rope, "dtype", BF16)
    return dtype if dtype in FLOATS else BF16
