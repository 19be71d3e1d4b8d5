"""The pooling on XLA. It loops over the groups that there are, a few at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mla_jax.ops.read_cache.xla import ReadOperands, read_rows
from mla_jax.runtime.stacking import one_layer
from mla_jax.runtime.target import Target
from mla_jax.runtime.types import F32
from pallas_kernels.common.varying import varying_axes, varying_over
from pallas_kernels.pool_groups.operands import PoolOperands

_MEMBERS_AT_A_TIME = 512


def pool_groups(operands: PoolOperands, target: Target) -> Array:
    (groups, span), channels, parts = operands.members.shape, operands.channels, operands.parts
    size, tokens = min(-(-_MEMBERS_AT_A_TIME // span), groups), operands.tokens
    layer = None if operands.layer is None else operands.layer.clamped()
    bias = one_layer(operands.position_bias, layer if operands.stacked_bias else None)

    def pool(turn: Array, pooled: Array) -> Array:
        start = jnp.minimum(turn * size, groups - size)
        members = lax.dynamic_slice_in_dim(operands.members, start, size).reshape(-1)
        rows = read_rows(ReadOperands(operands.tails, members - tokens, layer), target).astype(F32)
        if operands.rows is not None:
            new = operands.rows.at[members, : operands.tails.width].get(mode="clip")
            rows = jnp.where(members[:, None] < tokens, new, rows)
        rows = rows.reshape(size, parts, span // parts, 2, parts, channels)
        own = jnp.concatenate([rows[:, part, :, :, part] for part in range(parts)], axis=1)
        exists = members.reshape(size, span, 1) >= 0
        gates = jnp.where(exists, own[:, :, 1] + bias[None], -jnp.inf)
        means = (jax.nn.softmax(gates, axis=1) * jnp.where(exists, own[:, :, 0], 0)).sum(axis=1)
        return lax.dynamic_update_slice_in_dim(pooled, means, start, axis=0)

    pooled = varying_over(varying_axes(operands), jnp.zeros((groups, channels), F32))
    count = (operands.members[:, -1] >= 0).sum(dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(0), -(-count // size), pool, pooled)
