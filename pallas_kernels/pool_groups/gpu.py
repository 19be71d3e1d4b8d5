"""Pooling on a GPU. A block has some channels of one group, and ends at once if that is unused.

In a decode, few sequences complete a group. XLA would either pool one for each, or ask the host how
many there are.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.softmax import LOWEST_SCORE
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import full, load_vector, store, vector_layout
from pallas_kernels.pool_groups.gpu_tiling import GpuTiling
from pallas_kernels.pool_groups.operands import PoolOperands


class _Inputs(NamedTuple):
    rows: Ref
    tails: Ref  # [slots of all layers, width]
    members: Ref
    position_bias: Ref
    layer: LayerIndex | None


class _Pooled(NamedTuple):
    """An online softmax for each channel."""

    highest: Array
    total: Array
    acc: Array


def pool_groups(operands: PoolOperands, tiling: GpuTiling, device: Device) -> Array:
    (groups, span), channels, tails = operands.members.shape, operands.channels, operands.tails
    tokens, width = len(operands.rows), tiling.block_channels

    def spread(source: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast(source, (width,)), vector_layout(width))

    def kernel(block: Block, refs: _Inputs, out: Ref) -> None:
        (group, strip), first_slot = block.at, tails.layer_number(refs.layer) * tails.num_slots

        def read(source: Array, part: Array) -> Array:
            """Both places are loaded, since a branch would keep the loads from overlapping."""
            columns = pl.ds(pl.multiple_of(part * channels + strip * width, width), width)
            new = load_vector(refs.rows.at[lax.clamp(0, source, tokens - 1), columns])
            old = load_vector(refs.tails.at[first_slot + jnp.maximum(source - tokens, 0), columns])
            return jnp.where(spread(source) < tokens, new, old)

        def member(index: Array) -> tuple[Array, Array]:
            source, part = refs.members[group, index], lax.div(index, span // operands.parts)
            bias = load_vector(refs.position_bias.at[index, pl.ds(strip * width, width)])
            gates = read(source, operands.parts + part) + bias
            exists = spread(source) >= 0
            return jnp.where(exists, read(source, part), 0), jnp.where(exists, gates, -jnp.inf)

        def add_members(turn: Array, state: _Pooled) -> _Pooled:
            members = [member(turn * tiling.unroll + i) for i in range(tiling.unroll)]
            highest = functools.reduce(jnp.maximum, [gates for _, gates in members], state.highest)
            rescale = jnp.exp(state.highest - highest)
            total, acc = state.total * rescale, state.acc * rescale
            for values, gates in members:
                weights = jnp.exp(gates - highest)
                total, acc = total + weights, acc + weights * values
            return _Pooled(highest, total, acc)

        @pl.when(refs.members[group, span - 1] >= 0)
        def _pool() -> None:
            start = (full((width,), n, vector_layout(width)) for n in (LOWEST_SCORE, 0, 0))
            _, total, acc = lax.fori_loop(0, span // tiling.unroll, add_members, _Pooled(*start))
            store(out.at[group, pl.ds(strip * width, width)], acc / total)

    flat_tails = tails.array.reshape(-1, tails.width)
    return launch(
        kernel,
        name=f"mla_pool_groups_n{width}",
        interpret=device.interpret,
        grid=(groups, channels // width),
        inputs=_Inputs(
            operands.rows, flat_tails, operands.members, operands.position_bias, operands.layer
        ),
        outputs=placeholder((groups, channels), F32),
        starts_early=True,
    )[0]
