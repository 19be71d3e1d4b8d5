"""The V2/V3 family's own steps on the GPU: how a kv row is finished, and the `heads` launch.

In that launch, a task projects a head's nope channels and absorbs them, or projects rope channels
and rotates them. When heads are too few to fill the SMs, a cluster shares each: its blocks project
a slice of the nope channels, swap them, and absorb into a slice of the latent. Without
absorption there is nothing to swap, so each slice is a task of its own, which just stores it.

No block has room for all of an absorbed head. So to give one a scale of its own, it absorbs twice:
the whole head for its amax, and then its own slice for the codes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.operands import Activations, Norm, Rope
from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import F32, absorbed_codes, rotate
from pallas_kernels.common.types import Ref, as_ref, placeholder
from pallas_kernels.gpu import memory, rows
from pallas_kernels.gpu.gemm import Outputs, Product, Scratch, Side, Task
from pallas_kernels.gpu.gemm_launch import launch_products
from pallas_kernels.gpu.gemm_tiling import GemmTiling
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.memory import full, iota, load_vector, spread
from pallas_kernels.gpu.ring import Feed, Ring
from pallas_kernels.gpu.rope import RotatingProduct, rotate_heads
from pallas_kernels.gpu.staging import await_stores, staging, store_slabs
from pallas_kernels.gpu.tensor_cores import takes_registers
from pallas_kernels.mla_preprocess.gpu_tiling import LATENT_STEP, GpuTiling
from pallas_kernels.mla_preprocess.operands import PreprocessOperands, PreprocessUp
from pallas_kernels.mla_preprocess.q_codes import QCodes, scales_each_head
from pallas_kernels.qkv.gpu import ReadDown, launch_shared
from pallas_kernels.qkv.operands import QkvResults

_INT8 = jnp.dtype(jnp.int8)


def mla_preprocess(operands: PreprocessOperands, tiling: GpuTiling, device: Device) -> QkvResults:
    finish_kv = functools.partial(_finish_kv, operands)
    q_latents, results = launch_shared(operands, tiling, finish_kv, device)

    up, tokens, cluster = operands.up, len(operands.x), tiling.cluster_size(operands)
    products: list[Product[object]] = [_nope_product(operands, q_latents, tiling.heads, device)]
    if up.q_rope_up is not None:
        common = q_latents, up.q_rope_up, tiling.rope_tiling(operands, device), tokens, device
        width, pairs = operands.rope_width, operands.rope_pairs
        codes = None if operands.scales_each_head else operands.q_codes
        products.append(_Rotated(*common, operands.rope, width, pairs, operands.dtype, codes))
    name = f"mla_preprocess_heads_t{tiling.heads.tile_tokens}_c{cluster}"
    layer = operands.weight_layer
    q = launch_products(products, name=name, layer=layer, device=device, cluster=cluster)
    q_scale = None if q[0].scales is None else q[0].scales.reshape(*q[0].result.shape[:2], 1)
    return results._replace(q=tuple(part.result for part in q), q_scale=q_scale)


def _nope_product(
    operands: PreprocessOperands, q_latents: Activations, tiling: GemmTiling, device: Device
) -> Product[object]:
    up, own = operands.up, (operands.q_codes, operands.head_major)
    common = q_latents, up.q_nope_up, tiling, len(operands.x), device, *own
    if isinstance(up, PreprocessUp):
        return _Absorbed(*common, up.absorb, up.q_code_scale)
    return _Unabsorbed(*common, operands.nope_width, operands.dtype)


def _finish_kv(
    operands: PreprocessOperands, read: ReadDown, norm: Norm[Ref] | None, rope: Rope[Ref] | None
) -> tuple[Array, ...]:
    """Rotates the rope key, and normalises the latent."""
    if not operands.rope_width:
        return (rows.normalise(read(slice(None)), norm),)
    latent = operands.latent_width
    k_rope = read(pl.ds(latent, operands.rope_width)).astype(F32)
    k_rope = rotate(k_rope, jax.tree.map(load_vector, rope), operands.rope_pairs, rows.roll)
    return rows.normalise(read(pl.ds(0, latent)), norm), k_rope


@record
class _Nope(Product[Side]):
    """Gives `q_nope`, in floats or in codes."""

    codes: QCodes | None
    head_major: bool = static()

    @property
    def scales_each_head(self) -> bool:
        return scales_each_head(self.codes)

    def q_outputs(self, heads: int, width: int, floats: np.dtype) -> Outputs:
        order = (heads, self.tokens) if self.head_major else (self.tokens, heads)
        result = placeholder((*order, width), floats if self.codes is None else self.codes.dtype)
        scales = placeholder((self.tokens * heads,), F32) if self.scales_each_head else None
        return Outputs(result, scales=scales)

    def head_of(self, out: Outputs[Ref], head: Array) -> Ref:
        return out.result.at[head] if self.head_major else out.result.at[:, head]

    def store_scales(
        self, task: Task, head: Array, amax: list[Array], out: Outputs[Ref]
    ) -> list[Array]:
        """From each slab's amax. Returns the multipliers that go with the scales."""
        assert self.codes is not None and out.scales is not None
        heads, by_row = len(out.scales) // self.tokens, Indexed(task.by_token, task.block.interpret)
        multipliers = []
        for slab, own in enumerate(amax):
            multiplier, scale = self.codes.own_scaling(own)
            token = task.token + slab * len(own) + iota(own.shape, 0, by_row.layout)
            index = head * self.tokens + token if self.head_major else token * heads + head
            # Of a cluster's blocks, which all have the same scales, only the first stores them.
            end = jnp.where(task.block.rank == 0, self.tokens, 0)
            by_row.put_among_others(out.scales, index, scale, token < end)
            multipliers.append(multiplier)
        return multipliers

    def encode(self, tiles: list[Array], multipliers: list[Array] | None) -> list[Array]:
        """Without `multipliers`, any scale is static."""
        if self.codes is None or multipliers is None:
            return _with_static_scale(tiles, self.codes)
        pairs = zip(tiles, multipliers, strict=True)
        return [
            self.codes.encode(tile, spread(own, tile.shape, 0, self.cores.TILE))
            for tile, own in pairs
        ]


def _with_static_scale(tiles: list[Array], codes: QCodes | None) -> list[Array]:
    if codes is None:
        return tiles
    multiplier = codes.static_multiplier()
    return [codes.encode(tile, multiplier) for tile in tiles]


def _amax(task: Task, tiles: list[Array]) -> list[Array]:
    if task.block.interpret:  # XLA would reduce the values from ahead of their rounding.
        tiles = lax.optimization_barrier(tiles)
    return [jnp.abs(tile.astype(F32)).max(axis=1) for tile in tiles]


class _AbsorbStep(NamedTuple):
    weights: Ref
    code_scales: Ref | None


@record
class _Absorbed(_Nope[_AbsorbStep]):
    """Its scratch gathers all nope channels, if they cannot stay in registers."""

    absorb: Array  # [heads, nope, latent]
    code_scale: Array | None

    weight_fields = ("projection", "absorb", "code_scale")
    prefetches_side = True

    @property
    def nope(self) -> int:
        return self.absorb.shape[-2]

    @property
    def cluster(self) -> int:
        return self.nope // self.tiling.block_n

    @property
    def amax_steps(self) -> int:
        """Those of the first pass, if there is one."""
        return self.absorb.shape[-1] // LATENT_STEP if self.scales_each_head else 0

    def outputs(self) -> Outputs:
        (heads, nope, latent), floats = self.absorb.shape[-3:], self.absorb.dtype
        own = self.q_outputs(heads, latent, floats if self.code_scale is None else _INT8)
        exchange = placeholder((heads, rows.tma_rows(self.tokens), nope), floats)
        return own._replace(exchange=exchange if self.cluster > 1 else None)

    def scratch(self) -> Scratch:
        floats, slab = self.absorb.dtype, self.cores.ROWS
        in_registers = self.cluster == 1 and takes_registers(self.device)
        return Scratch(
            results=staging(slab, LATENT_STEP, self.outputs().result.dtype),
            outgoing=staging(slab, self.tiling.block_n, floats) if self.cluster > 1 else None,
            gathered=None if in_registers else self._operand_of(self.tiling.block_m, self.nope),
        )

    def side_feed(self) -> Feed[_AbsorbStep]:
        scales = jax.tree.map(lambda a: memory.smem((LATENT_STEP,), a.dtype), self.code_scale)
        steps = self.amax_steps + self.absorb.shape[-1] // LATENT_STEP // self.cluster
        slot = _AbsorbStep(self._operand_of(self.nope, LATENT_STEP), scales)
        return Feed(steps, self.tiling.side_stages, slot)

    def side_sources(self, task: Task, step: Array | int) -> _AbsorbStep:
        head, first = lax.div(task.column, self.cluster), self._first_latent(task, step)
        if self.scales_each_head:
            first = jnp.where(step < self.amax_steps, step * LATENT_STEP, first)
            first = pl.multiple_of(first, LATENT_STEP)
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
        lefts = self._whole_head(task, [slab.astype(floats) for slab in slabs], own, out.exchange)

        def absorb(step: Array) -> list[Array]:
            weights, scales = side.wait(step)
            pairs = [(left, weights) for left in lefts]
            tiles = [tile.astype(floats) for tile in self.cores.multiply(*pairs)]
            if scales is not None:
                multiplier = task.load_by_channel(scales, tiles[0].shape)
                tiles = [absorbed_codes(tile, multiplier) for tile in tiles]
                task.block.fence_loads()
            side.release(step)
            return tiles

        def raise_amax(step: Array, amax: list[Array]) -> list[Array]:
            return list(map(jnp.maximum, amax, _amax(task, absorb(step))))

        multipliers = None
        if self.scales_each_head:
            zeros = [full((self.cores.ROWS,), 0, task.by_token)] * len(slabs)
            amax = lax.fori_loop(0, self.amax_steps, raise_amax, zeros)
            multipliers = self.store_scales(task, head, amax, out)

        @pl.loop(self.amax_steps, side.feed.steps)
        def _store(step: Array) -> None:
            tiles, first = self.encode(absorb(step), multipliers), self._first_latent(task, step)
            store_slabs(own.results, self.head_of(out, head), tiles, task.token, first, part=step)

    def _whole_head(
        self, task: Task, slabs: list[Array], own: Scratch, exchange: Ref | None
    ) -> list[Array] | list[Ref]:
        """All of the head's nope channels, as the left operand for each slab."""
        if own.gathered is None:
            return slabs
        parts = [own.gathered.at[pl.ds(i * len(slab), len(slab))] for i, slab in enumerate(slabs)]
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
        """For a step that stores."""
        first = task.block.rank * (self.absorb.shape[-1] // self.cluster)
        return first + (step - self.amax_steps) * LATENT_STEP

    def _operand_of(self, height: int, width: int) -> Ref:
        dtype = self.absorb.dtype
        return memory.operand((height, width), dtype, memory.swizzle(self.nope, dtype))


@record
class _Unabsorbed(_Nope[None]):
    """As the up projection leaves it. A tile has a head, or a slice of one."""

    nope: int = static()
    dtype: np.dtype = static()

    def outputs(self) -> Outputs:
        return self.q_outputs(self.projection.fan_out // self.nope, self.nope, self.dtype)

    def finish(
        self, task: Task, slabs: list[Array], side: object, own: Scratch, out: Outputs[Ref]
    ) -> None:
        slices, multipliers = self.nope // self.tiling.block_n, None
        head, first = lax.div(task.column, slices), lax.rem(task.column, slices)
        tiles = [slab.astype(self.dtype) for slab in slabs]
        if self.scales_each_head:
            multipliers = self.store_scales(task, head, _amax(task, tiles), out)
        tiles, target = self.encode(tiles, multipliers), self.head_of(out, head)
        store_slabs(own.results, target, tiles, task.token, first * self.tiling.block_n)


@record
class _Rotated(RotatingProduct):
    """Gives `q_rope`. A tile has whole heads."""

    codes: QCodes | None  # with a static scale

    def outputs(self) -> Outputs:
        shape = self.tokens, self.projection.fan_out // self.width, self.width
        return Outputs(placeholder(shape, self.dtype if self.codes is None else self.codes.dtype))

    def scratch(self) -> Scratch:
        return Scratch(staging(self.cores.ROWS, self.width, self.outputs().result.dtype))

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
            tiles = _with_static_scale(rotated, self.codes)
            store_slabs(own.results, target, tiles, task.token, 0, part=i)
