"""RoPE on a tile of tokens. Its tables arrive through a ring, a strip of channels at a time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import pl
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.gemm import Product, Task
from pallas_kernels.gpu.limits import table_strip
from pallas_kernels.gpu.memory import iota, load, strip, swap_neighbours
from pallas_kernels.gpu.ring import Feed, Ring


@record
class RotatingProduct(Product[Rope[Ref]]):
    """An epilogue that takes the tables from the side, and gives heads of `dtype`."""

    tables: Rope | None
    width: int = static()  # of a head
    pairs: bool = static()
    dtype: np.dtype = static()

    def side_feed(self) -> Feed[Rope[Ref]] | None:
        if self.tables is None:
            return None
        width, tokens = table_strip(self.tables), self.tiling.tile_tokens
        slot = Rope(*(strip(tokens, width, table.dtype) for table in self.tables))
        return Feed(self.tables.cos.shape[1] // width, self.tiling.side_stages, slot)

    def side_sources(self, task: Task, step: Array | int) -> Rope[Ref]:
        assert self.tables is not None
        width, tokens = table_strip(self.tables), pl.ds(task.token, self.height)
        return jax.tree.map(lambda ref: ref.at[tokens, pl.ds(step * width, width)], self.tables)


def rotate_heads(
    task: Task, heads: Sequence[Sequence[Array]], tables: Ring[Rope[Ref]] | None, pairs: bool
) -> list[list[Array]]:
    """`heads` has each head's rope channels as 16-bit slabs of tokens, and so has the result."""
    if tables is None:
        return [list(slabs) for slabs in heads]
    partners = [[_partners(task, slab, pairs) for slab in slabs] for slabs in heads]
    strips: list[list[list[Array]]] = [[[] for _ in slabs] for slabs in heads]
    for step in range(tables.feed.steps):
        slot = tables.wait(step)
        width = slot.cos.shape[1]
        span = slice(step * width, (step + 1) * width)
        for i in range(len(heads[0])):
            cos, sin = (load(table.at[task.slab(i)], task.cores.TILE).astype(F32) for table in slot)
            for head, slabs in enumerate(heads):
                own, partner = slabs[i][:, span], partners[head][i][:, span]
                rotated = own.astype(F32) * cos + partner.astype(F32) * sin
                strips[head][i].append(rotated.astype(own.dtype))
        task.block.fence_loads()
        tables.release(step)
    return [[jnp.concatenate(parts, axis=1) for parts in slabs] for slabs in strips]


def _partners(task: Task, values: Array, pairs: bool) -> Array:
    """Each channel's partner, negated where the channel leads. No value leaves its thread."""
    if not pairs:
        half = values.shape[1] // 2
        return jnp.concatenate([-values[:, half:], values[:, :half]], axis=1)
    swapped = swap_neighbours(values, task.cores.TILE, task.block.interpret)
    return jnp.where(lax.rem(iota(values.shape, 1, task.cores.TILE), 2) == 0, -swapped, swapped)
