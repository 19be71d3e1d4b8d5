"""The second launch of GPU attention. It merges the split groups' partial results, and finishes.

A block has some channels of a few heads of one token. It ends at once if they need nothing.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import Layout, pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import one_layer
from pallas_kernels.common.softmax import LOWEST_SCORE, SoftmaxState, add_terms, result
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref, Span, placeholder
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import by_lines, full, load, store, swap_neighbours, vector_layout
from pallas_kernels.paged_attention.gpu_plan import CONTINUES, OPENS, Group, Plan
from pallas_kernels.paged_attention.gpu_task import STRIP, Results
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands, Finish

_HEADS, _WIDEST = 8, 512
_TILE = by_lines(_HEADS, STRIP)
# The loads of several parts are in flight together, up to this many values.
_MOST_IN_FLIGHT, _MOST_UNROLLED = 64 * THREADS, 8


class _Shape(NamedTuple):
    """What a block has. Heads that eight do not divide come one by one, with scalars for lse."""

    heads: int
    channels: int

    @classmethod
    def of(cls, shape: tuple[int, ...], num_parts: int, interpret: bool) -> "_Shape":
        tokens, heads, latent = shape
        if heads % _HEADS:  # A thread must hold neighbouring channels.
            return cls(1, latent if latent % (2 * THREADS) == 0 else STRIP)
        # Narrow blocks have more parts in flight. But the interpreter is slow to start one.
        has_many_parts = num_parts >= 4 * tokens and not interpret
        return cls(_HEADS, math.gcd(latent, 2 * STRIP if has_many_parts else _WIDEST))

    @property
    def layout(self) -> Layout:
        return vector_layout(self.channels) if self.heads == 1 else _TILE

    def from_head(self, head: Array) -> Array | Span:
        return head if self.heads == 1 else pl.ds(pl.multiple_of(head, _HEADS), _HEADS)

    def load(self, ref: Ref) -> Array:
        return load(ref, self.layout).astype(F32)

    def load_by_head(self, ref: Ref) -> Array:
        return (ref[...] if self.heads == 1 else load(ref, _TILE.reduce(1))).astype(F32)

    def load_by_channel(self, ref: Ref) -> Array:
        if self.heads == 1:
            return self.load(ref)
        return plgpu.layout_cast(lax.broadcast_in_dim(load(ref, _TILE.reduce(0)), self, [1]), _TILE)

    def store_by_head(self, ref: Ref, values: Array) -> None:
        if self.heads == 1:
            ref[...] = values
        else:
            store(ref, values)

    def spread(self, by_head: Array, shape: tuple[int, ...]) -> Array:
        if self.heads == 1:
            return by_head
        return plgpu.layout_cast(lax.broadcast_in_dim(by_head, shape, [0]), _TILE)


def merge_parts(
    operands: AttentionOperands, plan: Plan, results: Results, tiling: GpuTiling, device: Device
) -> Attended:
    tokens, heads, latent = results.out.shape
    shape = _Shape.of(results.out.shape, tiling.num_parts, device.interpret)
    blocks = heads // shape.heads

    def kernel(
        block: Block,
        plan: Plan[Ref],
        partial: list[Ref],
        finish: Finish[Ref],
        lse: Ref | None,
        out: Ref,
    ) -> None:
        (token, head_block, strip), results = block.at, Results(out, *partial)
        rows = _Rows(shape, tiling, results, finish, lse, token, strip, block.interpret)
        if block.interpret:
            pl.loop(0, blocks)(functools.partial(rows.run, plan))
        else:
            rows.run(plan, head_block)

    # Each strip of channels reads the old lse, so the new one is another array.
    (lse,), (out,) = launch(
        kernel,
        name="mla_merge_parts",
        interpret=device.interpret,
        grid=(tokens, 1 if device.interpret else blocks, latent // shape.channels),
        inputs=(plan, list(results[1:]), operands.finish or Finish()),
        outputs=[placeholder((tokens, heads), F32) if operands.with_lse else None],
        in_place=(results.out,),
        starts_early=True,
    )
    return Attended(out, lse)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """An online softmax over a row's parts, with the lse of each as its score."""

    shape: _Shape
    tiling: GpuTiling
    results: Results[Ref]
    finish: Finish[Ref]
    lse: Ref | None
    token: Array
    strip: Array
    interpret: bool

    def run(self, plan: Plan[Ref], head_block: Array) -> None:
        group, head = plan.group_at(self.token), head_block * self.shape.heads
        first, last = (lax.div(at, plan.share[0]) for at in (group.start, group.end - 1))
        heads, finish = self.shape.from_head(head), self.finish
        is_sound = finish.is_faulty is None or finish.is_faulty[self.token] == 0

        @pl.when(is_sound & (first != last))
        def _split() -> None:
            self._finish(self._merge(group, head, first, last), heads)

        @pl.when(is_sound & (first == last))
        def _whole() -> None:
            whole = Attended(self.results.out, self.results.lse)
            if finish.changes_every_row:
                self._finish(self._start(*self._read(whole, heads)), heads)
            elif self.lse is not None:
                self._store_lse(
                    self.shape.load_by_head(self.results.lse.at[self.token, heads]), heads
                )

        if finish.is_faulty is not None:
            run_if(finish.is_faulty[self.token] != 0, self._spoil, heads)

    def _merge(self, group: Group, head: Array, first: Array, last: Array) -> SoftmaxState:
        shape, height = self.shape, self.tiling.block_heads
        rows = shape.from_head((self.token - group.token) * height + lax.rem(head, height))
        unroll = min(_MOST_IN_FLIGHT // math.prod(shape), _MOST_UNROLLED)

        def read(part: Array, slot: int) -> tuple[Array, Array]:
            at = part, slot, lax.div(head, height), rows
            values = shape.load(self.results.partial_out.at[*at, self._channels])
            return shape.load_by_head(self.results.partial_lse.at[at]), values

        def add_parts(turn: Array, state: SoftmaxState) -> SoftmaxState:
            terms = []
            for part in (first + 1 + turn * unroll + i for i in range(unroll)):
                lse, values = read(jnp.minimum(part, last), CONTINUES)
                terms.append((lse + jnp.where(part <= last, 0, -jnp.inf), values))
            return add_terms(state, terms, shape.spread)

        turns = lax.div(last - first + unroll - 1, unroll)
        return lax.fori_loop(0, turns, add_parts, self._start(*read(first, OPENS)))

    def _start(self, lse: Array, values: Array) -> SoftmaxState:
        # Under a selection, a row may have no key in this part, or in any.
        highest = jnp.maximum(lse, LOWEST_SCORE)
        return SoftmaxState(highest, jnp.exp(lse - highest), values)

    def _read(self, part: Attended[Ref], heads: Array | Span) -> tuple[Array, Array]:
        assert part.lse is not None
        values = self.shape.load(part.out.at[self.token, heads, self._channels])
        return self.shape.load_by_head(part.lse.at[self.token, heads]), values

    def _finish(self, state: SoftmaxState, heads: Array | Span) -> None:
        shape, finish, out = self.shape, self.finish, self.results.out
        terms = [] if finish.other is None else [self._read(finish.other, heads)]
        if finish.sinks is not None:
            sinks = shape.load_by_head(one_layer(finish.sinks, finish.sink_layer).at[heads])
            terms.append((sinks, full(state.acc.shape, 0, shape.layout)))
        if terms:
            state = add_terms(state, terms, shape.spread)
        values = result(state, 1.0, shape.spread)
        if finish.rotation is not None:
            tables = (table.at[self.token, self._channels] for table in finish.rotation)
            cos, sin = map(shape.load_by_channel, tables)
            values = values.astype(out.dtype).astype(F32)
            values = values * cos + swap_neighbours(values, shape.layout, self.interpret) * sin
        if shape.channels == STRIP and shape.heads == 1:
            plgpu.commit_smem()  # Every warp has read these, and must not find another's result.
        store(out.at[self.token, heads, self._channels], values.astype(out.dtype))
        self._store_lse(state.row_max + jnp.log(state.row_sum), heads)

    def _spoil(self, heads: Array | Span) -> None:
        target = self.results.out.at[self.token, heads, self._channels]
        store(target, full(target.shape, jnp.nan, self.shape.layout, target.dtype))
        lse = self.shape.load_by_head(self.results.lse.at[self.token, heads])
        self._store_lse(lse + jnp.nan, heads)

    def _store_lse(self, lse: Array, heads: Array | Span) -> None:
        if self.lse is not None:
            run_if(self.strip == 0, self.shape.store_by_head, self.lse.at[self.token, heads], lse)

    @property
    def _channels(self) -> Span:
        width = self.shape.channels
        return pl.ds(pl.multiple_of(self.strip * width, width), width)
