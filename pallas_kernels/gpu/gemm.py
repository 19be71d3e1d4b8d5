"""A projection, cut into tasks: for each, a main loop, and then a kernel's own epilogue."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.compat import Layout, pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.operands import SCALE_BLOCK, Activations, Projection
from pallas_kernels.common.records import record, static
from pallas_kernels.common.tile_math import dequantize, round_up
from pallas_kernels.common.types import Leaf, Ref, Span, as_ref
from pallas_kernels.gpu import memory, mma, tcgen05
from pallas_kernels.gpu.gemm_tiling import Gemm, GemmTiling
from pallas_kernels.gpu.gemm_widened import WidenedLoop
from pallas_kernels.gpu.launch import Block
from pallas_kernels.gpu.memory import full, load, smem, spread
from pallas_kernels.gpu.ring import Feed, Operands, Ring
from pallas_kernels.gpu.staging import staging
from pallas_kernels.gpu.tensor_cores import TensorCores, takes_registers, tensor_cores
from pallas_kernels.gpu.widening import widen_ahead

T = TypeVar("T", covariant=True)
Side = TypeVar("Side", covariant=True)

# Tasks go down this many tiles of tokens before the next column, so that those which run together
# share their weights and their tokens in L2.
_BAND_TILES = 16
# A block prefetches about as many weights as DRAM delivers during the launch before it.
_PREFETCH_BYTES = 96 * 1024


class Task(NamedTuple):
    """One warpgroup's share of a tile."""

    block: Block
    token: Array  # its first token
    row: Array | int  # where that token lies in the block's tile
    column: Array  # which `block_n` output channels
    split: Array  # which share of the inputs
    cores: TensorCores

    def slab(self, index: int) -> Span:
        """The rows of the block's tile that one of the warpgroup's slabs of tokens has."""
        return pl.ds(self.row + index * self.cores.ROWS, self.cores.ROWS)

    @property
    def by_token(self) -> Layout:
        """That of a value for each of a slab's tokens."""
        return self.cores.TILE.reduce(1)

    def spread(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Those over the slab."""
        return spread(values, shape, 0, self.cores.TILE)

    def load_by_token(self, vector: Ref, shape: tuple[int, ...]) -> Array:
        return self.spread(load(vector, self.by_token), shape)

    def load_by_channel(self, vector: Ref, shape: tuple[int, ...]) -> Array:
        return spread(load(vector, self.cores.TILE.reduce(0)), shape, 1, self.cores.TILE)


class Vectors(NamedTuple, Generic[Leaf]):
    """The scales and biases that `dequantize` applies after the main loop."""

    by_channel: Projection[Leaf] | None
    by_token: Leaf | None


class ByFeed(NamedTuple, Generic[T]):
    """Something for each of a task's feeds, or None where it lacks that."""

    operands: T
    vectors: T | None
    side: T | None  # what the epilogue takes


class Outputs(NamedTuple, Generic[Leaf]):
    result: Leaf
    exchange: Leaf | None = None  # through which the blocks of a cluster swap values
    scales: Leaf | None = None  # of a result in codes


class Scratch(NamedTuple):
    """One warpgroup's shared memory for an epilogue."""

    results: Ref  # from `staging`
    outgoing: Ref | None = None  # the same, for what goes to the exchange
    gathered: Ref | None = None  # what a head's blocks have together
    arrived: Ref | None = None  # a barrier for that


@record
class Product(abc.ABC, Generic[Side]):
    """A subclass is one epilogue, which gets the sums as slabs of tokens, and a `Side` a step.

    Inside the kernel, the same record holds refs.
    """

    inputs: Activations  # from `rows.input_shapes`
    projection: Projection
    tiling: GemmTiling = static()
    tokens: int = static()
    device: Device = static()

    # The fields that have a leading axis when layers are stacked.
    weight_fields: ClassVar[tuple[str, ...]] = ("projection",)
    dequantizes: ClassVar[bool] = True
    # Whether a block with one task brings all of the side into L2, ahead of the main loop.
    prefetches_side: ClassVar[bool] = False

    @abc.abstractmethod
    def outputs(self) -> Outputs:
        """Placeholders for the arrays that `finish` writes."""

    @abc.abstractmethod
    def finish(
        self,
        task: Task,
        slabs: list[Array],
        side: Ring[Side] | None,
        own: Scratch,
        out: Outputs[Ref],
    ) -> None:
        """Its stores may still be in flight when it returns."""

    def scratch(self) -> Scratch:
        return Scratch(staging(self.cores.ROWS, self.tiling.block_n, self.outputs().result.dtype))

    def side_feed(self) -> Feed[Side] | None:
        return None

    def side_sources(self, task: Task, step: Array | int) -> Side | None:
        return None

    @property
    def gemm(self) -> Gemm:
        dtype = self.inputs.values.dtype
        return Gemm(self.projection, dtype, is_blackwell=self.device.is_blackwell)

    @property
    def cores(self) -> TensorCores:
        return tensor_cores(self.device)

    @property
    def columns(self) -> int:
        return self.projection.fan_out // self.tiling.block_n

    @property
    def groups(self) -> int:
        """Where the inputs are wider than the weights, each group of columns has its own."""
        return self.inputs.values.shape[1] // self.projection.fan_in

    @property
    def height(self) -> int:
        """The rows that a tile copies. TMA is slow to fill those that do not exist with zeros."""
        return min(self.tiling.tile_tokens, round_up(self.tokens, 8))

    @property
    def scales(self) -> Vectors:
        """Those that the main loop leaves."""
        by_channel = dataclasses.replace(self.projection.vectors, block_scale=None)
        return Vectors(by_channel, None if self.projection.has_block_inputs else self.inputs.scale)

    def at_layer(self, layer: LayerIndex[Ref] | None) -> Self:
        """Weights that were widened ahead are a stack of just that layer."""
        if layer is None:
            return self
        index, fields = layer.nearest(), {name: getattr(self, name) for name in self.weight_fields}
        own = jax.tree.map(lambda ref: ref.at[index if len(ref) > 1 else 0], fields)
        return dataclasses.replace(self, **own)

    def as_launched(self, layer: LayerIndex | None) -> Self:
        """The counterpart of `Gemm.as_launched`."""
        if not self.gemm.widens_ahead(self.tokens):
            return self
        # XLA might otherwise widen the weights of many layers first, and keep them all.
        projection, values = lax.optimization_barrier((self.projection, self.inputs.values))
        widened = widen_ahead(projection, values.dtype, layer)
        return dataclasses.replace(self, projection=widened)

    def count_tasks(self, cluster: int) -> int:
        """The blocks of a cluster take neighbouring columns, as one task."""
        tiles = pl.cdiv(self.tokens, self.tiling.tile_tokens)
        return tiles * pl.cdiv(self.columns, cluster) * self.tiling.splits

    def task(self, block: Block, index: Array, consumer: Array | int) -> Task:
        tiling = self.tiling
        tiles = pl.cdiv(self.tokens, tiling.tile_tokens)
        index, split = lax.div(index, tiling.splits), lax.rem(index, tiling.splits)
        if tiles <= _BAND_TILES:  # With a band's arithmetic too, the prolog would spill.
            tile, group = lax.rem(index, tiles), lax.div(index, tiles)
        else:
            tasks = _BAND_TILES * pl.cdiv(self.columns, block.cluster)
            first_tile, within = lax.div(index, tasks) * _BAND_TILES, lax.rem(index, tasks)
            band = jnp.minimum(tiles - first_tile, _BAND_TILES)
            tile, group = first_tile + lax.rem(within, band), lax.div(within, band)
        row, column = consumer * tiling.block_m, group * block.cluster + block.rank
        return Task(block, tile * tiling.tile_tokens + row, row, column, split, self.cores)

    def feeds(self) -> ByFeed[Feed[object]]:
        tiling, values, weight = self.tiling, self.inputs.values, self.projection.weight
        weight_scales = input_scales = None
        channels = self.gemm.stored_channels(tiling.block_n)
        scale_rows, block_scale = tiling.scale_rows(self.projection), self.projection.block_scale
        if block_scale is not None:
            scaled = self.gemm.scaled_channels(tiling.block_n)
            weight_scales = smem((scale_rows, scaled), block_scale.dtype)
        if (by_block := self._input_scales) is not None:
            input_scales = smem((scale_rows, tiling.tile_tokens), by_block.dtype)
        slot = Operands(
            self._operand(tiling.tile_tokens, values.dtype),
            self._operand(channels, weight.dtype),
            weight_scales,
            input_scales,
        )
        by_channel, by_token = self._vectors()
        vectors = Vectors(
            jax.tree.map(lambda v: smem((tiling.block_n,), v.dtype), by_channel),
            jax.tree.map(lambda v: smem((tiling.tile_tokens,), v.dtype), by_token),
        )
        return ByFeed(
            operands=Feed(tiling.count_steps(self.projection), tiling.stages, slot),
            vectors=Feed(1, 1, vectors) if jax.tree.leaves(vectors) else None,
            side=self.side_feed(),
        )

    def sources(self, task: Task) -> ByFeed[Callable[[Array | int], object]]:
        """For each feed, a function from a step to what it copies."""
        tiling, projection = self.tiling, self.projection
        channels, tokens = self._channels(task), pl.ds(task.token, tiling.tile_tokens)
        scaled = pl.ds(task.column * tiling.block_n, self.gemm.scaled_channels(tiling.block_n))

        def operands(step: Array | int) -> Operands:
            start = self._first_input(task) + step * tiling.block_k
            span = pl.ds(start, tiling.block_k)
            blocks = pl.ds(lax.div(start, projection.scale_block), tiling.scale_rows(projection))
            own = span if self.groups == 1 else pl.ds(self._group_start(task) + start, span.size)
            return Operands(
                as_ref(self.inputs.values).at[pl.ds(task.token, self.height), own],
                as_ref(projection.weight).at[channels, span],
                jax.tree.map(lambda ref: ref.at[blocks, scaled], projection.block_scale),
                jax.tree.map(lambda ref: ref.at[blocks, tokens], self._input_scales),
            )

        def vectors(_: Array | int) -> Vectors[Ref]:
            by_channel, by_token = self._vectors()
            return Vectors(
                jax.tree.map(lambda ref: ref.at[0, channels], by_channel),
                jax.tree.map(lambda ref: ref.at[tokens], by_token),
            )

        return ByFeed(operands, vectors, lambda step: self.side_sources(task, step))

    def prefetch_weights(self, task: Task) -> None:
        """Brings the task's first weights into L2."""
        weight = as_ref(self.projection.weight)
        span_bytes = self.tiling.block_n * SCALE_BLOCK * weight.dtype.itemsize
        own_spans = self.projection.fan_in // self.tiling.splits // SCALE_BLOCK
        for i in range(min(own_spans, _PREFETCH_BYTES // span_bytes)):
            span = pl.ds(self._first_input(task) + i * SCALE_BLOCK, SCALE_BLOCK)
            memory.prefetch(weight.at[self._channels(task), span])

    def staged_weights(self) -> Ref | None:
        """Where widened weights cannot be multiplied from registers."""
        if not self.gemm.widens or takes_registers(self.device):
            return None
        return self._operand(self.cores.ROWS, self.inputs.values.dtype, SCALE_BLOCK)

    def multiply(self, task: Task, ring: Ring[Operands], staged: Ref | None) -> list[Array]:
        """The main loop. Returns the 32-bit sums, with block scales applied, for `upright`."""
        if self.gemm.widens:
            return self._widened_loop.multiply(ring, task.block, staged)
        if self.projection.has_microscales:
            return [tcgen05.accumulate_microscaled(ring, task.block.interpret)]
        if self.gemm.sums_by_block:
            return self._sum_by_block(task, ring)
        block_m, height = self.tiling.block_m, self.cores.ROWS
        shape, rows = (block_m, self.tiling.block_n), pl.ds(task.row, block_m)

        def pair(slot: Operands) -> tuple[Ref, Ref]:
            return slot.values.at[rows], mma.transposed(slot.weights)

        acc = self.cores.accumulate(ring, pair, shape, self.inputs.values.dtype)
        return [acc[at : at + height] for at in range(0, block_m, height)]

    def upright(self, sums: list[Array]) -> list[Array]:
        """As slabs of tokens. This may take shared memory, so the ring's is given up first."""
        return self._widened_loop.upright(sums) if self.gemm.widens else sums

    def dequantize(
        self, task: Task, slabs: list[Array], ring: Ring[Vectors[Ref]] | None
    ) -> list[Array]:
        if ring is None:
            return slabs
        (by_channel, by_token), shape = ring.wait(0), slabs[0].shape
        vectors = jax.tree.map(lambda ref: task.load_by_channel(ref, shape), by_channel)

        def token_scale(slab: int) -> Array | None:
            if by_token is None:
                return None
            return task.load_by_token(by_token.at[task.slab(slab)], shape)

        values = [dequantize(acc, vectors, token_scale(i)) for i, acc in enumerate(slabs)]
        task.block.fence_loads()
        ring.release(0)
        # The compiler would otherwise put off the products, and spill the scales that they take.
        return lax.optimization_barrier(values)

    def _sum_by_block(self, task: Task, ring: Ring[Operands]) -> list[Array]:
        tiling, cores = self.tiling, self.cores
        spans = [pl.ds(at, SCALE_BLOCK) for at in range(0, tiling.block_k, SCALE_BLOCK)]

        def add_slab(slot: Operands, rows: Span, total: Array) -> Array:
            pairs = [
                (slot.values.at[rows, s], mma.transposed(slot.weights.at[:, s])) for s in spans
            ]
            for i, product in enumerate(cores.multiply(*pairs)):
                if slot.input_scales is not None:
                    product *= task.load_by_token(slot.input_scales.at[i, rows], total.shape)
                if slot.weight_scales is not None:
                    product *= task.load_by_channel(slot.weight_scales.at[i], total.shape)
                total += product
            return total

        def add_step(slot: Operands, totals: list[Array]) -> list[Array]:
            added: list[Array] = []
            for i, total in enumerate(totals):
                if added and slot.weight_scales is None:
                    # ptxas would start this slab's product during the last one's adds, and spill.
                    added = lax.optimization_barrier(added)
                    task.block.end_basic_block()
                added.append(add_slab(slot, task.slab(i), total))
            if slot.weight_scales is not None:
                task.block.fence_loads()
            return added

        zeros = full((cores.ROWS, tiling.block_n), 0, cores.TILE)
        return ring.fold(add_step, [zeros] * (tiling.block_m // cores.ROWS))

    @property
    def _widened_loop(self) -> WidenedLoop:
        tokens = round_up(self.height, self.gemm.narrowest_product)
        return WidenedLoop(self.tiling, tokens, self.cores)

    @property
    def _input_scales(self) -> Array | None:
        """Those that the main loop applies."""
        return self.inputs.scale if self.projection.has_block_inputs else None

    def _operand(self, rows: int, dtype: np.dtype, width: int | None = None) -> Ref:
        block_k = width or self.tiling.block_k
        size = min(memory.swizzle(self.projection.fan_in, dtype), memory.swizzle(block_k, dtype))
        return memory.operand((rows, block_k), dtype, size)

    def _vectors(self) -> Vectors:
        return self.scales if self.dequantizes else Vectors(None, None)

    def _channels(self, task: Task) -> Span:
        return pl.ds(task.column * self.tiling.block_n, self.tiling.block_n)

    def _group_start(self, task: Task) -> Array:
        return lax.div(task.column, self.columns // self.groups) * self.projection.fan_in

    def _first_input(self, task: Task) -> Array:
        return task.split * (self.projection.fan_in // self.tiling.splits)
