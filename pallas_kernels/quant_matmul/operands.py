"""What the matmul takes."""

import chex
import numpy as np
from jax import Array

from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import record, static


@record
class MatmulOperands:
    x: Array  # [tokens, groups * in]
    projection: Projection
    layer: LayerIndex | None  # None unless the projection is stacked
    # Each group of the outputs reads its own share of x, which then stays in floats.
    groups: int = static(default=1)
    # With these two, x holds the codes that the projection's quantiser would give.
    x_scale: Array | None = None
    out_dtype: np.dtype | None = static(default=None)

    @property
    def dtype(self) -> np.dtype:
        """That of the result."""
        return self.x.dtype if self.out_dtype is None else self.out_dtype

    @property
    def group_outputs(self) -> int:
        return self.projection.fan_out // self.groups

    def check(self) -> None:
        chex.assert_rank(self.x, 2)
        if self.x_scale is None:
            chex.assert_type(self.x, float)
        else:
            self.projection.check_codes(self.x, self.x_scale)
        self.projection.check(layer_axis(self.layer), fan_in=self.x.shape[1] // self.groups)
        chex.assert_is_divisible(self.projection.fan_out, self.groups)
        assert self.groups == 1 or self.projection.quantizer is None
