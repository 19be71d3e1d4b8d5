"""DeepSeek-V4's own steps on the GPU: how a kv row is finished, and the `heads` launch.

A head is too wide for one block's registers, so a cluster shares it. Its blocks swap their sums of
squares, which the head's norm needs.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Norm, Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import F32, round_up
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu import memory, rows
from pallas_kernels.gpu.gemm import Outputs, Scratch, Task
from pallas_kernels.gpu.gemm_launch import launch_products
from pallas_kernels.gpu.memory import load, store
from pallas_kernels.gpu.ring import Ring
from pallas_kernels.gpu.rope import RotatingProduct, rotate_heads
from pallas_kernels.gpu.staging import await_stores, store_slabs
from pallas_kernels.mla_prolog.gpu_tiling import GpuTiling
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.qkv.gpu import ReadDown, launch_shared
from pallas_kernels.qkv.operands import QkvResults


def mla_prolog(operands: PrologOperands, tiling: GpuTiling, device: Device) -> QkvResults:
    finish_kv = functools.partial(_finish_kv, operands)
    q_latents, results = launch_shared(operands, tiling, finish_kv, device)
    heads = _NormedHeads(
        q_latents,
        operands.q_up,
        tiling.heads,
        len(operands.x),
        device,
        tables=operands.rope,
        width=operands.head_dim,
        eps=operands.head_norm.eps,
        pairs=operands.rope_pairs,
        dtype=operands.dtype,
    )
    name = f"mla_prolog_heads_t{tiling.heads.tile_tokens}_c{heads.cluster}"
    layer = operands.weight_layer
    (q,) = launch_products([heads], name=name, layer=layer, device=device, cluster=heads.cluster)
    return results._replace(q=(q.result,))


def _finish_kv(
    operands: PrologOperands, read: ReadDown, norm: Norm[Ref], rope: Rope[Ref] | None
) -> tuple[Array]:
    """Normalises the row, and rotates its last channels."""
    normed = rows.normalise(read(slice(None)), norm)
    if rope is None:
        return (normed,)
    start = len(normed) - operands.rope_width
    return (rows.rotate_span(normed, start, rope, operands.rope_pairs, operands.dtype),)


@record
class _NormedHeads(RotatingProduct):
    """Gives q. Its scratch gathers the cluster's sums of squares, as `[cluster, block_m]`."""

    eps: float = static()

    @property
    def cluster(self) -> int:
        return self.width // self.tiling.block_n

    def outputs(self) -> Outputs:
        heads = self.projection.fan_out // self.width
        q = placeholder((self.tokens, heads, self.width), self.dtype)
        shape = heads, self.cluster, round_up(self.tokens, self.tiling.tile_tokens)
        return Outputs(q, placeholder(shape, F32) if self.cluster > 1 else None)

    def scratch(self) -> Scratch:
        own = super().scratch()
        squares = memory.smem((self.cluster, self.tiling.block_m), F32)
        return own._replace(gathered=squares, arrived=memory.barrier()) if self.cluster > 1 else own

    def finish(
        self,
        task: Task,
        slabs: list[Array],
        side: Ring[Rope[Ref]] | None,
        own: Scratch,
        out: Outputs[Ref],
    ) -> None:
        head, rank = lax.div(task.column, self.cluster), task.block.rank
        squares = [(slab * slab).sum(axis=1) for slab in slabs]
        if out.exchange is not None:
            squares = self._add_across_cluster(task, squares, own, out.exchange.at[head])
        normed = []
        for slab, total in zip(slabs, squares, strict=True):
            factors = task.spread(lax.rsqrt(total / self.width + self.eps), slab.shape)
            normed.append((slab * factors).astype(self.dtype))
        if side is not None:
            normed = self._rotate_tail(task, normed, side)
        target = out.result.at[:, head]
        store_slabs(own.results, target, normed, task.token, rank * self.tiling.block_n)

    def _add_across_cluster(
        self, task: Task, squares: list[Array], own: Scratch, exchange: Ref
    ) -> list[Array]:
        """A block's own sums go out through the first row."""
        assert own.gathered is not None and own.arrived is not None
        tokens = pl.ds(task.token, self.tiling.block_m)
        slabs = [pl.ds(i * len(total), len(total)) for i, total in enumerate(squares)]
        for slab, total in zip(slabs, squares, strict=True):
            store(own.gathered.at[0, slab], total)
        memory.send(own.gathered.at[0], exchange.at[task.block.rank, tokens])
        await_stores()
        task.block.meet_cluster()
        plgpu.copy_gmem_to_smem(exchange.at[:, tokens], own.gathered, own.arrived)
        plgpu.barrier_wait(own.arrived)
        shares = [
            [load(own.gathered.at[i, s], task.by_token) for i in range(self.cluster)] for s in slabs
        ]
        return [functools.reduce(jnp.add, parts) for parts in shares]

    def _rotate_tail(self, task: Task, slabs: list[Array], tables: Ring[Rope[Ref]]) -> list[Array]:
        """Every block takes the tables, so that its ring turns. Only the last keeps the result."""
        assert self.tables is not None
        start = self.tiling.block_n - self.tables.cos.shape[1]
        tails = [slab[:, start:] for slab in slabs]
        (rotated,) = rotate_heads(task, [tails], tables, self.pairs)
        is_last = task.block.rank == self.cluster - 1
        tails = lax.cond(is_last, lambda: rotated, lambda: tails)
        if start == 0:
            return tails
        pairs = zip(slabs, tails, strict=True)
        return [jnp.concatenate([slab[:, :start], tail], axis=1) for slab, tail in pairs]
