"""What the pooling takes.

A group's result is the mean of its members' values, weighed by a softmax of their gates over the
members. Each channel has its own softmax. The result is float32 `[groups, channels]`.
"""

import chex
import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.layer_index import LayerIndex, layer_axis
from pallas_kernels.common.records import record, static


@record
class PoolOperands:
    # float32. A token's row has `parts` sets of values and then as many of gates, and may go on.
    rows: Array | None  # [tokens, width], of this step, unless those are in the tails already
    tails: CacheArray  # [pages, tokens, width], of earlier steps, in any float
    # [groups, span]: a member is that row of the step or, from `tokens` on, that slot of the tails.
    # -1 is no member. Groups with no last member come last, and their results may be anything.
    members: Array
    position_bias: Array  # float32 [span, channels], which is added to the gates
    layer: LayerIndex | None  # It indexes the bias, the tails, or both.
    parts: int = static()  # The members are that many equal runs, and run i reads set i.
    stacked_bias: bool = static(default=False)

    @property
    def tokens(self) -> int:
        return 0 if self.rows is None else len(self.rows)

    @property
    def span(self) -> int:
        return self.members.shape[1]

    @property
    def channels(self) -> int:
        return self.position_bias.shape[-1]

    def check(self) -> None:
        chex.assert_rank(self.members, 2)
        chex.assert_type([self.tails.array, self.position_bias], [float, jnp.float32])
        chex.assert_type(self.members, jnp.int32)
        layers = layer_axis(self.layer if self.stacked_bias else None)
        chex.assert_shape(self.position_bias, (*layers, self.span, None))
        chex.assert_is_divisible(self.span, self.parts)
        chex.assert_equal(self.tails.width, 2 * self.parts * self.channels)
        if self.rows is not None:
            chex.assert_shape(self.rows, (None, None))
            chex.assert_type(self.rows, jnp.float32)
            chex.assert_axis_dimension_gteq(self.rows, 1, self.tails.width)
        self.tails.check(self.layer)
