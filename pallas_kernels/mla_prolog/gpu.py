"""DeepSeek-V4's own steps on the GPU: how a kv row is finished, and the `heads` launch.

A head is too wide for one block's registers, so a cluster shares it. Its blocks swap their sums of
squares, which the head's norm needs.
"""

# Mosaic GPU annotates refs with private classes, which our `Ref` is not one of.
# mypy: disable-error-code="arg-type"

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Norm, Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import F32, rotate, round_up
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu import memory, rows
from pallas_kernels.gpu.gemm import Product, Task
from pallas_kernels.gpu.gemm_launch import launch_products
from pallas_kernels.gpu.limits import WGMMA_ROWS
from pallas_kernels.gpu.memory import BY_ROW, load, load_vector, spread, store
from pallas_kernels.gpu.ring import Feed, Ring
from pallas_kernels.gpu.rope import rotate_heads, table_feed, table_sources
from pallas_kernels.gpu.staging import staging, store_slabs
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
        tables=operands.rope,
        width=operands.head_dim,
        eps=operands.head_norm.eps,
        pairs=operands.rope_pairs,
        dtype=operands.x.dtype,
    )
    ((q, _),) = launch_products(
        [heads],
        name=f"mla_prolog_heads_t{tiling.heads.tile_tokens}_c{heads.cluster}",
        layer=operands.weight_layer,
        device=device,
        cluster=heads.cluster,
    )
    return results._replace(q=(q,))


def _finish_kv(
    operands: PrologOperands, read: ReadDown, norm: Norm, rope: Rope | None
) -> tuple[Array]:
    """Normalises the row. Its rope channels are then cut out through shared memory, and rotated."""
    normed = rows.normalise(read(slice(None)), norm)
    if rope is None:
        return (normed,)
    tables = jax.tree.map(load_vector, rope)

    def run(row: Ref) -> Array:
        store(row, normed)
        tail = row.at[pl.ds(len(normed) - operands.rope_width, operands.rope_width)]
        rounded = load_vector(tail).astype(operands.x.dtype).astype(F32)
        store(tail, rotate(rounded, tables, operands.rope_pairs, rows.roll))
        return load_vector(row)

    return (memory.through_shared(run, plgpu.SMEM(normed.shape, F32)),)


class _Swap(NamedTuple):
    squares: Ref  # [cluster, block_m]. A block's own go out through the first row.
    arrived: Ref


@record
class _NormedHeads(Product):
    """Gives q, and the array through which a cluster swaps its sums of squares."""

    tables: Rope | None
    width: int = static()  # of a head
    eps: float = static()
    pairs: bool = static()
    dtype: np.dtype = static()

    @property
    def cluster(self) -> int:
        return self.width // self.tiling.block_n

    def outputs(self) -> tuple[Array, Array | None]:
        heads, tokens = self.projection.fan_out // self.width, self.tokens
        exchange = placeholder(
            (heads, self.cluster, round_up(tokens, self.tiling.tile_tokens)), F32
        )
        q = placeholder((tokens, heads, self.width), self.dtype)
        return q, exchange if self.cluster > 1 else None

    def scratch(self, interpret: bool) -> tuple[Ref, _Swap | None]:
        swap = _Swap(plgpu.SMEM((self.cluster, self.tiling.block_m), F32), plgpu.Barrier())
        return staging(self.tiling.block_n, self.dtype), swap if self.cluster > 1 else None

    def side_feed(self) -> Feed | None:
        return table_feed(self.tables, self.tiling)

    def side_sources(self, task: Task, step: Array) -> Rope:
        assert self.tables is not None
        return table_sources(self.tables, task.token, self.height, step)

    def finish(
        self,
        task: Task,
        slabs: list[Array],
        side: Ring,
        scratch: tuple[Ref, _Swap | None],
        out: tuple[Ref, Ref | None],
    ) -> None:
        (strips, swap), (q, exchange) = scratch, out
        head, rank = lax.div(task.column, self.cluster), task.block.rank
        squares = [(slab * slab).sum(axis=1) for slab in slabs]
        if swap is not None and exchange is not None:
            squares = self._add_across_cluster(task, squares, swap, exchange.at[head])
        normed = [
            (slab * spread(lax.rsqrt(own / self.width + self.eps), slab.shape, 0)).astype(
                self.dtype
            )
            for slab, own in zip(slabs, squares, strict=True)
        ]
        if self.tables is not None:
            normed = self._rotate_tail(task, normed, side)
        store_slabs(strips, q.at[:, head], normed, task.token, rank * self.tiling.block_n)

    def _add_across_cluster(
        self, task: Task, squares: list[Array], swap: _Swap, exchange: Ref
    ) -> list[Array]:
        tokens = pl.ds(task.token, self.tiling.block_m)
        slabs = [pl.ds(i * WGMMA_ROWS, WGMMA_ROWS) for i in range(len(squares))]
        for slab, own in zip(slabs, squares, strict=True):
            store(swap.squares.at[0, slab], own)
        memory.send((swap.squares.at[0], exchange.at[task.block.rank, tokens]))
        task.block.meet_cluster()
        plgpu.copy_gmem_to_smem(exchange.at[:, tokens], swap.squares, swap.arrived)
        plgpu.barrier_wait(swap.arrived)
        shares = [[load(swap.squares.at[i, s], BY_ROW) for i in range(self.cluster)] for s in slabs]
        return [functools.reduce(jnp.add, own) for own in shares]

    def _rotate_tail(self, task: Task, slabs: list[Array], tables: Ring) -> list[Array]:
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
