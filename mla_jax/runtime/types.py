"""The dtypes that the ops take, and the types of their arguments.

A public array also names its axes, as in `Annotated[Tensor, "tokens hidden"]`. That is for the
reader: `checks` does the checking.
"""

from collections.abc import Sequence
from typing import Never, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.common.tiling import Tiling

BF16, F16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32)
INT8, FP8 = jnp.dtype(jnp.int8), jnp.dtype(jnp.float8_e4m3fn)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
FLOATS, CODES = (BF16, F16, F32), (FP8, INT8)
MAX_INT32 = 2**31 - 1

Tensor: TypeAlias = Array | np.ndarray
# The values of integers are checked when they come from the host.
Indices: TypeAlias = Tensor | Sequence[int] | Sequence[Sequence[int]]
Index: TypeAlias = Tensor | int
Scale: TypeAlias = Tensor | float | Sequence[float]
# The axis of a mesh, or the axes, that something is split over.
MeshAxis: TypeAlias = str | tuple[str, ...] | None
# The tiling of some kernel, to name, compare or pass on. Only its stage knows its operands.
SomeTiling: TypeAlias = Tiling[Never]
