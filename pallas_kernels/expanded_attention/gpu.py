"""Attention without absorption on Hopper.

A block has one head of a tile of rows, and takes each chunk that has rows there in turn. A producer
warpgroup fetches the keys and values. Two consumers have 64 rows each, so that one's softmax passes
during the other's products.
"""

import dataclasses
from typing import cast

import jax.numpy as jnp
from jax import Array

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.types import Ref
from pallas_kernels.expanded_attention import gpu_roles
from pallas_kernels.expanded_attention.gpu_roles import Consumer, Producer, Scratch, Task
from pallas_kernels.expanded_attention.gpu_tiling import CONSUMERS, GpuTiling
from pallas_kernels.expanded_attention.operands import ExpandedOperands, Running
from pallas_kernels.gpu.launch import FAST_EXPONENTIALS, Block, launch
from pallas_kernels.gpu.limits import CONSUMER_REGISTERS, PRODUCER_REGISTERS, WGMMA_ROWS
from pallas_kernels.gpu.roles import Team, count_warpgroups, in_teams, run_roles


def expanded_attention(operands: ExpandedOperands, tiling: GpuTiling, device: Device) -> Running:
    (rows, heads, _), chunks = operands.q[0].shape, operands.chunks
    warpgroups = count_warpgroups(CONSUMERS + 1, device.interpret)
    consumers = max(warpgroups - 1, 1)
    height = consumers * WGMMA_ROWS
    edges = jnp.arange(0, rows, height, dtype=jnp.int32)
    # For each tile, the range of the chunks that have rows in it.
    firsts = jnp.searchsorted(chunks.stop, edges, side="right", method="compare_all")
    stops = jnp.searchsorted(chunks.start, jnp.minimum(edges + height, rows), method="compare_all")

    def kernel(
        block: Block,
        refs: ExpandedOperands[Ref],
        firsts: Ref,
        stops: Ref,
        out: Ref,
        mean: Ref,
        log2_sum: Ref,
    ) -> None:
        # Blocks that run together share a head's keys in L2. Late tiles see the most, and go first.
        head, tile = block.at[0], len(edges) - 1 - block.at[1]
        running = Running(out, mean, log2_sum)

        def run_tile(team: int | None, scratch: Scratch) -> None:
            if team == 0:
                plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            elif team == 1:
                plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")

            @pl.loop(firsts[tile], stops[tile])
            def _for_each_chunk(index: Array) -> None:
                task = Task(refs, tiling, refs.chunks.at(index), head, tile * height, height)
                consumer = Consumer(task, scratch, running, block.warpgroup, block.interpret)
                teams: list[Team] = [[consumer], [Producer(task, scratch)]]
                unmasked, steps = task.count_unmasked(), task.count_steps()
                run_if(steps > 0, run_roles, teams, team, unmasked, steps)

        scratch = gpu_roles.scratch(operands, tiling, consumers, block.interpret)
        in_teams(block.warpgroup // consumers, run_tile, scratch)

    _, running = launch(
        kernel,
        name=f"mla_expanded_attention_k{tiling.block_keys}",
        interpret=device.interpret,
        grid=(heads, len(edges)),
        warpgroups=warpgroups,
        inputs=(dataclasses.replace(operands, running=cast(Running, None)), firsts, stops),
        in_place=operands.running,
        params=FAST_EXPONENTIALS,
    )
    return Running(*running)
