"""RoPE on a tile of tokens. Its tables arrive through a ring, a strip of channels at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxlib.mlir.dialects import vector

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.operands import Rope
from pallas_kernels.common.tile_math import F32
from pallas_kernels.gpu.gemm import Task
from pallas_kernels.gpu.gemm_tiling import GemmTiling
from pallas_kernels.gpu.limits import table_strip
from pallas_kernels.gpu.memory import TILE, iota, load, strip
from pallas_kernels.gpu.ring import Feed, Ring

if TYPE_CHECKING:
    from jax.experimental.mosaic.gpu import FragmentedArray


def table_feed(rope: Rope | None, tiling: GemmTiling) -> Feed | None:
    if rope is None:
        return None
    width = table_strip(rope)
    slot = jax.tree.map(lambda table: strip(tiling.tile_tokens, width, table.dtype), rope)
    return Feed(rope.cos.shape[1] // width, tiling.side_stages, slot)


def table_sources(rope: Rope, token: Array, height: int, step: Array) -> Rope:
    width = table_strip(rope)
    return jax.tree.map(lambda ref: ref.at[pl.ds(token, height), pl.ds(step * width, width)], rope)


def rotate_heads(
    task: Task, heads: Sequence[Sequence[Array]], tables: Ring | None, pairs: bool
) -> list[list[Array]]:
    """`heads` has each head's rope channels as 16-bit slabs of 64 tokens, and so has the result."""
    if tables is None:
        return [list(slabs) for slabs in heads]
    partners = [[_partners(slab, pairs, task.block.interpret) for slab in slabs] for slabs in heads]
    strips: list[list[list[Array]]] = [[[] for _ in slabs] for slabs in heads]
    for step in range(tables.feed.steps):
        slot = tables.wait(step)
        width = slot.cos.shape[1]
        span = slice(step * width, (step + 1) * width)
        for i in range(len(heads[0])):
            cos, sin = (load(table.at[task.slab(i)], TILE).astype(F32) for table in slot)
            for head, slabs in enumerate(heads):
                own, partner = slabs[i][:, span], partners[head][i][:, span]
                rotated = own.astype(F32) * cos + partner.astype(F32) * sin
                strips[head][i].append(rotated.astype(own.dtype))
        task.block.fence_loads()
        tables.release(step)
    return [[jnp.concatenate(parts, axis=1) for parts in slabs] for slabs in strips]


def _partners(values: Array, pairs: bool, interpret: bool) -> Array:
    """Each channel's partner, negated where the channel leads. No value leaves its thread."""
    if not pairs:
        half = values.shape[1] // 2
        return jnp.concatenate([-values[:, half:], values[:, :half]], axis=1)
    swapped = _swap_neighbours(values, interpret)
    return jnp.where(lax.rem(iota(values.shape, 1), 2) == 0, -swapped, swapped)


def _swap_neighbours(values: Array, interpret: bool) -> Array:
    """In wgmma's layout, each register holds an even column and the next."""
    if interpret:
        return values.reshape(len(values), -1, 2)[:, :, ::-1].reshape(values.shape)

    @plgpu.inline_mgpu(
        arg_types=(TILE,), return_type=plgpu.ShapeDtypeStruct(values.shape, values.dtype, TILE)
    )
    def swap(_: object, tile: "FragmentedArray") -> object:
        return tile._pointwise(lambda pair: vector.shuffle(pair, pair, [1, 0]))

    return swap(values)
