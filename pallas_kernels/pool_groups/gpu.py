"""Pooling on a GPU. A block has some channels of one group, and ends at once if that is unused.

In a decode, few sequences complete a group. XLA would either pool one for each, or ask the host how
many there are.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex, one_layer
from pallas_kernels.common.softmax import LOWEST_SCORE, SoftmaxState, add_terms
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import full, load_vector, store, vector_layout
from pallas_kernels.pool_groups.gpu_tiling import GpuTiling
from pallas_kernels.pool_groups.operands import PoolOperands


def pool_groups(operands: PoolOperands, tiling: GpuTiling, device: Device) -> Array:
    (groups, span), channels, tails = operands.members.shape, operands.channels, operands.tails
    tokens, width = operands.tokens, tiling.block_channels

    def spread(source: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast(source, (width,)), vector_layout(width))

    def kernel(
        block: Block,
        rows: Ref | None,
        flat_tails: Ref,  # [slots of all layers, width]
        members: Ref,
        position_bias: Ref,
        layer: LayerIndex[Ref] | None,
        out: Ref,
    ) -> None:
        (group, strip), first_slot = block.at, tails.layer_number(layer) * tails.num_slots
        position_bias = one_layer(position_bias, layer if operands.stacked_bias else None)

        def read(source: Array, part: Array) -> Array:
            """Both places are loaded, since a branch would keep the loads from overlapping."""
            columns = pl.ds(pl.multiple_of(part * channels + strip * width, width), width)
            if rows is None:
                old = load_vector(flat_tails.at[first_slot + jnp.maximum(source, 0), columns])
                return old.astype(F32)
            new = load_vector(rows.at[lax.clamp(0, source, tokens - 1), columns])
            old = load_vector(flat_tails.at[first_slot + jnp.maximum(source - tokens, 0), columns])
            return jnp.where(spread(source) < tokens, new, old)

        def member(index: Array) -> tuple[Array, Array]:
            source, part = members[group, index], lax.div(index, span // operands.parts)
            bias = load_vector(position_bias.at[index, pl.ds(strip * width, width)])
            gates = read(source, operands.parts + part) + bias
            exists = spread(source) >= 0
            values = jnp.where(exists, read(source, part), 0)
            return jnp.where(exists, gates, -jnp.inf), values

        def add_members(turn: Array, state: SoftmaxState) -> SoftmaxState:
            """Each channel has a softmax of its own."""
            terms = [member(turn * tiling.unroll + i) for i in range(tiling.unroll)]
            return add_terms(state, terms)

        @pl.when(members[group, span - 1] >= 0)
        def _pool() -> None:
            start = (full((width,), n, vector_layout(width)) for n in (LOWEST_SCORE, 0, 0))
            state = lax.fori_loop(0, span // tiling.unroll, add_members, SoftmaxState(*start))
            store(out.at[group, pl.ds(strip * width, width)], state.acc / state.row_sum)

    flat_tails = tails.array.reshape(-1, tails.width)
    (pooled,), _ = launch(
        kernel,
        name=f"mla_pool_groups_n{width}",
        interpret=device.interpret,
        grid=(groups, channels // width),
        inputs=(
            operands.rows,
            flat_tails,
            operands.members,
            operands.position_bias,
            operands.layer,
        ),
        outputs=[placeholder((groups, channels), F32)],
        starts_early=True,
    )
    return pooled
