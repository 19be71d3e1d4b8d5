"""Paged attention over a ragged batch.

A block has 64 rows (some heads of a few tokens of one sequence), at most 256 channels of their
result, and one split of their keys. The grid has blocks for every token; those whose token does
not open a group end at once. Splits leave partial results, which a small fusion merges.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import softmax
from pallas_kernels.gpu import memory, mma
from pallas_kernels.gpu.attention_tiling import KEYS, AttentionTiling, plan_attention
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.memory import BY_ROW, TILE, Copy, full, iota, load, operand, spread, store
from pallas_kernels.gpu.projection import widen
from pallas_kernels.gpu.tiling import WGMMA_ROWS
from pallas_kernels.operands import Attention
from pallas_kernels.tile_math import F32


class Group(NamedTuple):
    """A block's tokens, of which the first sees `keys`, and each later one a key more."""

    sequence: Array
    first: Array
    size: Array
    keys: Array


def paged_attention(job: Attention, interpret: bool) -> tuple[Array, Array | None]:
    tiling, (tokens, heads, latent) = plan_attention(job), job.q[0].shape
    padding = [(0, 0), (0, tiling.padded_heads - heads), (0, 0)]
    head_groups = pl.cdiv(heads, tiling.heads)

    def kernel(block: Block, inputs: Any, outputs: Any) -> None:
        token, split, head_group, column = block.at
        q, caches, (table, kv_lens, cu_q_lens), sequences, factors, layer = inputs
        sequence = sequences[token]
        start, stop, kv_len = cu_q_lens[sequence], cu_q_lens[sequence + 1], kv_lens[sequence]
        is_live = (kv_len > 0) & (token >= start) & (token < stop)
        # A padding token is a group of its own, with no keys.
        count = jnp.where(is_live, jnp.minimum(tiling.tokens, stop - token), 1)
        group = Group(sequence, token, count, jnp.where(is_live, kv_len - (stop - token) + 1, 0))
        plane = job.planes[0]
        first_page = (
            lax.clamp(0, layer[0], plane.num_layers - 1) * plane.shape[0] if plane.stacked else 0
        )
        scalars = [factors[i] for i in range(len(factors))]
        body = _Body(job, tiling, group, caches, table, first_page, scalars, column, interpret)

        @pl.when(~is_live | (lax.rem(token - start, tiling.tokens) == 0))
        def _() -> None:
            head_span = pl.ds(head_group * tiling.heads, tiling.heads)
            body.finish(body.attend(q, head_span, split), outputs, head_span, split)

    dtype = job.q[0].dtype if tiling.splits == 1 else F32
    (out, lse), _ = launch(
        kernel,
        name=f"mla_attention_h{tiling.heads}_s{tiling.splits}",
        interpret=interpret,
        grid=(tokens, tiling.splits, head_groups, latent // tiling.columns),
        inputs=(
            [jnp.pad(q, padding) for q in job.q],
            [plane.array.reshape(-1, plane.page_size, plane.width) for plane in job.planes],
            job.batch,
            job.batch.sequence_of_rows(tokens),
            job.factors,
            None if job.layer is None else job.layer.reshape(1),
        ),
        outputs=(
            ShapeDtypeStruct((tiling.splits, tokens, heads, latent), dtype),
            ShapeDtypeStruct((tiling.splits, tokens, head_groups * tiling.heads), F32),
        ),
    )
    out, lse = (out[0], lse[0, :, :heads]) if tiling.splits == 1 else _merge(out, lse[..., :heads])
    return out.astype(job.q[0].dtype), lse if job.with_lse else None


def _merge(outs: Array, lses: Array) -> tuple[Array, Array]:
    lse = jax.nn.logsumexp(lses, axis=0, keepdims=True)
    weights = jnp.exp(lses - jnp.maximum(lse, softmax.LOWEST_SCORE))
    return (outs * weights[..., None]).sum(axis=0), lse[0]


@dataclasses.dataclass(frozen=True)
class _Body:
    """One block. `job` gives shapes alone."""

    job: Attention
    tiling: AttentionTiling
    group: Group
    caches: list[Any]
    page_table: Any
    first_page: Array | int
    factors: list[Array]
    column: Array
    interpret: bool

    def attend(self, q: list[Any], heads: Any, split: Array) -> softmax.Softmax:
        job, tiling, dtype = self.job, self.tiling, self.job.q[0].dtype
        blocks = lax.div(self._last_keys + KEYS - 1, KEYS)
        share = lax.div(blocks + tiling.splits - 1, tiling.splits)
        first = split * share

        def run(queries: list[Any], rings: list[Any], widened: list[Any], weights: Any) -> Any:
            def consume(step: Array, slot: Array, state: Any) -> Any:
                position = (first + step) * KEYS
                keys = self._ready_keys([ring.at[slot] for ring in rings], widened, position)
                return self._update(state, queries, keys, weights, position)

            memory.fetch(
                *(
                    (
                        part.at[jnp.minimum(self.group.first + i, len(part) - 1), heads],
                        staged.at[rows],
                    )
                    for part, staged in zip(q, queries, strict=True)
                    for i, rows in enumerate(self._token_rows)
                )
            )
            start = softmax.Softmax(
                full((WGMMA_ROWS,), softmax.LOWEST_SCORE, BY_ROW),
                full((WGMMA_ROWS,), 0, BY_ROW),
                full((WGMMA_ROWS, tiling.columns), 0, TILE),
            )
            steps = lax.clamp(0, blocks - first, share)
            return memory.stream(
                steps, 2, lambda step, slot: self._copies(first + step, rings, slot), consume, start
            )

        def buffer(part: int, dtype: Any, *rows: int, width: int | None = None) -> Any:
            shape = *rows, width or job.parts[part].width
            return operand(shape, dtype, tiling.swizzle_widths[part] * dtype.itemsize)

        stored = list(enumerate(job.planes[part.plane].array.dtype for part in job.parts))
        return pl.run_scoped(
            run,
            [buffer(part, dtype, WGMMA_ROWS) for part, _ in stored],
            [buffer(part, kind, 2, KEYS) for part, kind in stored],
            [None if kind == dtype else buffer(part, dtype, KEYS) for part, kind in stored],
            buffer(0, dtype, WGMMA_ROWS, width=KEYS),
        )

    def finish(self, state: softmax.Softmax, outputs: Any, heads: Any, split: Array) -> None:
        out, lse = outputs
        factor = jnp.where(state.total == 0, 0, self.factors[2] / state.total)
        result = (state.sums * spread(factor, state.sums.shape, 0)).astype(out.dtype)
        column, height = self.column * self.tiling.columns, self.tiling.heads

        def send_result(strips: list[tuple[Any, slice]]) -> None:
            for strip, span in strips:
                store(strip, result[:, span])

            @pl.loop(0, self.group.size)
            def _(i: Array) -> None:
                rows = pl.ds(pl.multiple_of(i * height, height), height)
                target = out.at[split, self.group.first + i, heads]
                memory.send(
                    *((s.at[rows], target.at[:, memory.shifted(at, column)]) for s, at in strips)
                )

        def send_lse(staged: Any) -> None:
            store(staged, softmax.log_sum_exp(state))

            @pl.loop(0, self.group.size)
            def _(i: Array) -> None:
                values = memory.load_vector(staged.at[pl.ds(i * height, height)])
                store(lse.at[split, self.group.first + i, heads], values)

        memory.with_strips(result, send_result)
        pl.when(self.column == 0)(lambda: pl.run_scoped(send_lse, plgpu.SMEM((WGMMA_ROWS,), F32)))

    def _copies(self, block: Array, rings: list[Any], slot: Array) -> list[Copy]:
        """Always a whole block. Past the sequence's end, any page that exists will do."""
        plane, copies = self.job.planes[0], []
        run = math.gcd(plane.page_size, KEYS)
        for at in range(0, KEYS, run):
            position = block * KEYS + at
            entry = jnp.minimum(lax.div(position, plane.page_size), self.page_table.shape[1] - 1)
            page = lax.clamp(0, self.page_table[self.group.sequence, entry], plane.shape[0] - 1)
            index = self.first_page + page, pl.ds(lax.rem(position, plane.page_size), run)
            copies += [
                (self.caches[part.plane].at[*index, part.channels], ring.at[slot, pl.ds(at, run)])
                for part, ring in zip(self.job.parts, rings, strict=True)
            ]
        return copies

    def _ready_keys(self, stored: list[Any], widened: list[Any], position: Array) -> list[Any]:
        """In q's dtype, and zero past the end: a weight of zero would not hide a NaN."""

        def convert(source: Any, target: Any) -> None:
            width = math.gcd(source.shape[1], 64)

            @pl.loop(0, source.shape[1] // width)
            def _(i: Array) -> None:
                columns = pl.ds(pl.multiple_of(i * width, width), width)
                values = load(source.at[:, columns], TILE)
                values = values if source is target else widen(values, target.dtype)
                in_use = iota(values.shape, 0) < self._last_keys - position
                store(target.at[:, columns], jnp.where(in_use, values, 0))

        for source, target in zip(stored, widened, strict=True):
            if target is not None:
                convert(source, target)
        if widened[0] is None:
            pl.when(position + KEYS > self._last_keys)(lambda: convert(stored[0], stored[0]))
        return [
            source if target is None else target
            for source, target in zip(stored, widened, strict=True)
        ]

    def _update(
        self,
        state: softmax.Softmax,
        queries: list[Any],
        keys: list[Any],
        staged: Any,
        position: Array,
    ) -> softmax.Softmax:
        """`softmax.attend`, with operands in shared memory and flat statistics."""
        shape = WGMMA_ROWS, KEYS
        nope, rope = zip(queries, map(mma.transposed, keys), strict=True)
        # One accumulator for both parts: a second would spill.
        scores = mma.multiply(rope)[0] * (self.factors[1] / self.factors[0])
        scores = mma.multiply_onto(scores, *nope, self.interpret) * self.factors[0]
        token = lax.div(iota((WGMMA_ROWS,), 0, BY_ROW), self.tiling.heads)
        visible = spread(self.group.keys - position + token, shape, 0)
        scores = jnp.where(iota(shape, 1) < visible, scores, -jnp.inf)

        top = jnp.maximum(state.top, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - spread(top, shape, 0)), jnp.exp2(state.top - top)
        store(staged, weights.astype(staged.dtype))
        width = self.tiling.columns
        latents = keys[0].at[:, pl.ds(pl.multiple_of(self.column * width, width), width)]
        sums = state.sums * spread(decay, state.sums.shape, 0)
        sums = mma.multiply_onto(sums, staged, latents, self.interpret)
        return softmax.Softmax(top, state.total * decay + weights.sum(axis=1), sums)

    @property
    def _last_keys(self) -> Array:
        return self.group.keys + self.group.size - 1

    @property
    def _token_rows(self) -> list[Any]:
        return [pl.ds(at, self.tiling.heads) for at in range(0, WGMMA_ROWS, self.tiling.heads)]
