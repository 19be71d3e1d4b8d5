"""The V2/V3 family's own steps on the GPU: how a kv row is finished, and the `heads` launch.

In that launch, a task projects a head's nope channels and absorbs them, or projects rope channels
and rotates them. When heads are too few to fill the SMs, a cluster shares each: its blocks project
a slice of the nope channels, swap them, and absorb into a slice of the latent. Without
absorption there is nothing to swap, so each slice is a task of its own, which just stores it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import INTERPRETS_REGISTER_OPERANDS, pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Activations, Norm, Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import F32, absorbed_codes, rotate
from pallas_kernels.common.types import Ref, as_ref, placeholder
from pallas_kernels.gpu import memory, mma, rows
from pallas_kernels.gpu.gemm import Outputs, Product, Scratch, Task
from pallas_kernels.gpu.gemm_launch import launch_products
from pallas_kernels.gpu.gemm_tiling import GemmTiling
from pallas_kernels.gpu.limits import WGMMA_ROWS
from pallas_kernels.gpu.memory import BY_COLUMN, load, load_vector, spread
from pallas_kernels.gpu.ring import Feed, Ring
from pallas_kernels.gpu.rope import RotatingProduct, rotate_heads
from pallas_kernels.gpu.staging import await_stores, staging, store_slabs
from pallas_kernels.mla_preprocess.gpu_tiling import LATENT_STEP, GpuTiling
from pallas_kernels.mla_preprocess.operands import PreprocessOperands, PreprocessUp
from pallas_kernels.qkv.gpu import ReadDown, launch_shared
from pallas_kernels.qkv.operands import QkvResults


def mla_preprocess(operands: PreprocessOperands, tiling: GpuTiling, device: Device) -> QkvResults:
    finish_kv = functools.partial(_finish_kv, operands)
    q_latents, results = launch_shared(operands, tiling, finish_kv, device)

    up, tokens, cluster = operands.up, len(operands.x), tiling.cluster_size(operands)
    products: list[Product[object]] = [_nope_product(operands, q_latents, tiling.heads)]
    if up.q_rope_up is not None:
        common = q_latents, up.q_rope_up, tiling.rope_tiling(operands, device), tokens
        width, pairs = operands.rope_width, operands.rope_pairs
        products.append(_Rotated(*common, operands.rope, width, pairs, operands.x.dtype))
    name = f"mla_preprocess_heads_t{tiling.heads.tile_tokens}_c{cluster}"
    layer = operands.weight_layer
    q = launch_products(products, name=name, layer=layer, device=device, cluster=cluster)
    return results._replace(q=tuple(q))


def _nope_product(
    operands: PreprocessOperands, q_latents: Activations, tiling: GemmTiling
) -> Product[object]:
    up, head_major = operands.up, operands.head_major
    common = q_latents, up.q_nope_up, tiling, len(operands.x)
    if isinstance(up, PreprocessUp):
        return _Absorbed(*common, up.absorb, up.q_code_scale, head_major)
    return _Unabsorbed(*common, operands.nope_width, operands.x.dtype, head_major)


def _finish_kv(
    operands: PreprocessOperands, read: ReadDown, norm: Norm[Ref], rope: Rope[Ref] | None
) -> tuple[Array, ...]:
    """Rotates the rope key, and normalises the latent."""
    if not operands.rope_width:
        return (rows.normalise(read(slice(None)), norm),)
    latent = operands.latent_width
    k_rope = read(pl.ds(latent, operands.rope_width)).astype(F32)
    k_rope = rotate(k_rope, jax.tree.map(load_vector, rope), operands.rope_pairs, rows.roll)
    return rows.normalise(read(pl.ds(0, latent)), norm), k_rope


class _AbsorbStep(NamedTuple):
    weights: Ref
    code_scales: Ref | None


@record
class _Absorbed(Product[_AbsorbStep]):
    """Gives `q_nope`. Its scratch gathers all nope channels, if they cannot stay in registers."""

    absorb: Array  # [heads, nope, latent]
    code_scale: Array | None
    head_major: bool = static()

    weight_fields = ("projection", "absorb", "code_scale")
    prefetches_side = True

    @property
    def nope(self) -> int:
        return self.absorb.shape[-2]

    @property
    def cluster(self) -> int:
        return self.nope // self.tiling.block_n

    @property
    def dtype(self) -> np.dtype:
        return self.absorb.dtype if self.code_scale is None else jnp.dtype(jnp.int8)

    def outputs(self) -> Outputs:
        heads, nope, latent = self.absorb.shape[-3:]
        shape = (heads, self.tokens, latent) if self.head_major else (self.tokens, heads, latent)
        exchange = placeholder((heads, rows.tma_rows(self.tokens), nope), self.absorb.dtype)
        return Outputs(placeholder(shape, self.dtype), exchange if self.cluster > 1 else None)

    def scratch(self, interpret: bool) -> Scratch:
        floats = self.absorb.dtype
        in_registers = self.cluster == 1 and (INTERPRETS_REGISTER_OPERANDS or not interpret)
        return Scratch(
            results=staging(LATENT_STEP, self.dtype),
            outgoing=staging(self.tiling.block_n, floats) if self.cluster > 1 else None,
            gathered=None if in_registers else self._operand_of(self.tiling.block_m, self.nope),
        )

    def side_feed(self) -> Feed[_AbsorbStep]:
        scales = jax.tree.map(lambda a: memory.smem((LATENT_STEP,), a.dtype), self.code_scale)
        steps = self.absorb.shape[-1] // LATENT_STEP // self.cluster
        slot = _AbsorbStep(self._operand_of(self.nope, LATENT_STEP), scales)
        return Feed(steps, self.tiling.side_stages, slot)

    def side_sources(self, task: Task, step: Array | int) -> _AbsorbStep:
        head, first = lax.div(task.column, self.cluster), self._first_latent(task, step)
        scales = pl.ds(head * self.absorb.shape[-1] + first, LATENT_STEP)
        return _AbsorbStep(
            as_ref(self.absorb).at[head, :, pl.ds(first, LATENT_STEP)],
            jax.tree.map(lambda ref: ref.at[0, scales], self.code_scale),
        )

    def finish(
        self,
        task: Task,
        slabs: list[Array],
        side: Ring[_AbsorbStep] | None,
        own: Scratch,
        out: Outputs[Ref],
    ) -> None:
        assert side is not None
        head, floats = lax.div(task.column, self.cluster), self.absorb.dtype
        target = out.result.at[head] if self.head_major else out.result.at[:, head]
        lefts = self._whole_head(task, [slab.astype(floats) for slab in slabs], own, out.exchange)

        @pl.loop(0, side.feed.steps)
        def _absorb(step: Array) -> None:
            weights, scales = side.wait(step)
            pairs = [(left, weights) for left in lefts]
            tiles = [tile.astype(floats) for tile in mma.multiply(*pairs, were_stored=False)]
            if scales is not None:
                multiplier = spread(load(scales, BY_COLUMN), tiles[0].shape, 1)
                tiles = [absorbed_codes(tile, multiplier) for tile in tiles]
                task.block.fence_loads()
            side.release(step)
            first = self._first_latent(task, step)
            store_slabs(own.results, target, tiles, task.token, first, part=step)

    def _whole_head(
        self, task: Task, slabs: list[Array], own: Scratch, exchange: Ref | None
    ) -> list[Array] | list[Ref]:
        """All of the head's nope channels, as wgmma's left operand for each slab."""
        if own.gathered is None:
            return slabs
        parts = [own.gathered.at[pl.ds(i * WGMMA_ROWS, WGMMA_ROWS)] for i in range(len(slabs))]
        if exchange is None or own.outgoing is None:
            for part, slab in zip(parts, slabs, strict=True):
                memory.store(part, slab)
            plgpu.commit_smem()
            return parts
        whole = exchange.at[lax.div(task.column, self.cluster)]
        store_slabs(own.outgoing, whole, slabs, task.token, task.block.rank * self.tiling.block_n)
        await_stores()
        task.block.meet_cluster()
        source = whole.at[pl.ds(task.token, self.height)]
        memory.fetch(source, own.gathered.at[pl.ds(0, self.height)])
        return parts

    def _first_latent(self, task: Task, step: Array | int) -> Array | int:
        return task.block.rank * (self.absorb.shape[-1] // self.cluster) + step * LATENT_STEP

    def _operand_of(self, height: int, width: int) -> Ref:
        dtype = self.absorb.dtype
        return memory.operand((height, width), dtype, memory.swizzle(self.nope, dtype))


@record
class _Unabsorbed(Product[None]):
    """Gives `q_nope` as the up projection leaves it. A tile has a head, or a slice of one."""

    nope: int = static()
    dtype: np.dtype = static()
    head_major: bool = static()

    def outputs(self) -> Outputs:
        heads = self.projection.fan_out // self.nope
        rows = (heads, self.tokens) if self.head_major else (self.tokens, heads)
        return Outputs(placeholder((*rows, self.nope), self.dtype))

    def finish(
        self, task: Task, slabs: list[Array], side: object, own: Scratch, out: Outputs[Ref]
    ) -> None:
        q_nope, slices = out.result, self.nope // self.tiling.block_n
        head, first = lax.div(task.column, slices), lax.rem(task.column, slices)
        target = q_nope.at[head] if self.head_major else q_nope.at[:, head]
        rounded = [slab.astype(self.dtype) for slab in slabs]
        store_slabs(own.results, target, rounded, task.token, first * self.tiling.block_n)


@record
class _Rotated(RotatingProduct):
    """Gives `q_rope`. A tile has whole heads."""

    def outputs(self) -> Outputs:
        heads = self.projection.fan_out // self.width
        return Outputs(placeholder((self.tokens, heads, self.width), self.dtype))

    def scratch(self, interpret: bool) -> Scratch:
        return Scratch(staging(self.width, self.dtype))

    def finish(
        self,
        task: Task,
        slabs: list[Array],
        side: Ring[Rope[Ref]] | None,
        own: Scratch,
        out: Outputs[Ref],
    ) -> None:
        starts = range(0, self.tiling.block_n, self.width)
        rounded = [slab.astype(self.dtype) for slab in slabs]
        heads = [[slab[:, at : at + self.width] for slab in rounded] for at in starts]
        for i, rotated in enumerate(rotate_heads(task, heads, side, self.pairs)):
            target = out.result.at[:, task.column * len(heads) + i]
            store_slabs(own.results, target, rotated, task.token, 0, part=i)
