"""What the prolog takes."""

import chex
import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.operands import Norm, Projection
from pallas_kernels.common.records import record
from pallas_kernels.common.types import Leaf
from pallas_kernels.qkv.operands import QkvOperands, QPart, UpWeights


@record
class PrologUp(UpWeights[Leaf]):
    q_up: Projection[Leaf]  # [heads * head_dim, q rank]

    @property
    def projections(self) -> list[Projection[Leaf]]:
        return [self.q_up]


@record
class PrologOperands(QkvOperands[Leaf]):
    """A head of q and a kv row are each one vector, which ends with its rope channels."""

    up: PrologUp[Leaf]

    @property
    def head_dim(self) -> int:
        return self.down.kv_down.fan_out

    @property
    def head_norm(self) -> Norm:
        """Each head of q is normalised, with no weights."""
        assert self.down.kv_norm is not None
        return Norm(self.down.kv_norm.eps)

    @property
    def q_parts(self) -> tuple[QPart, ...]:
        return (QPart(self.head_dim, self.dtype),)

    @property
    def kv_widths(self) -> tuple[int, ...]:
        return (self.head_dim,)

    @property
    def down_dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float32)

    def check(self) -> None:
        super().check()
        chex.assert_axis_dimension(self.q_up.weight, -2, self.num_heads * self.head_dim)
