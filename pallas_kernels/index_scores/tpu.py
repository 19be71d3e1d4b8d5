"""The indexer's scores on a TPU, for each block of keys that attention's walk brings."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import F32, common_dtype, dot, relu, round_up
from pallas_kernels.common.types import Ref
from pallas_kernels.index_scores import tpu_results
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.index_scores.tpu_keys import IndexSource, ScaleReader, ScaleRows, ScaleScratch
from pallas_kernels.index_scores.tpu_results import ResultScratch, ResultWriter
from pallas_kernels.index_scores.tpu_tiling import TpuTiling
from pallas_kernels.paged_attention.tpu_keys import KeyScratch
from pallas_kernels.paged_attention.tpu_table import PageTable, for_inputs, for_scalars
from pallas_kernels.paged_attention.tpu_walk import Piece, Walk, WalkScratch
from pallas_kernels.tpu.blocks import by_tile
from pallas_kernels.tpu.launch import in_hbm, launch
from pallas_kernels.tpu.limits import SUBLANES


def index_scores(operands: ScoreOperands, tiling: TpuTiling, device: Device) -> Array:
    (tokens, heads, _), keys = operands.q.shape, operands.keys
    window, block_q, block_pages = tiling.table_window, tiling.block_q, tiling.block_pages
    block_keys, tiles = block_pages * keys.page_size, pl.cdiv(tokens, block_q)
    scales = None if operands.key_scales is None else ScaleRows(keys, operands.key_scales)

    def kernel(
        layer: LayerIndex[Ref] | None,
        short_table: Ref | None,
        mask: RaggedMask[Ref],
        q: Ref,
        head_weights: Ref,
        views: list[Ref],
        scale_view: Ref | None,
        long_table: Ref | None,
        out: Ref,
        turned_weights: Ref,
        buffers: KeyScratch,
        scale_buffers: ScaleScratch | None,
        results: ResultScratch,
        walk: WalkScratch,
    ) -> None:
        writer = ResultWriter(out, results)
        table = PageTable.of(short_table, long_table, walk.table_window)
        source = IndexSource.of(keys, block_pages, views, table, layer, buffers)
        if scales is not None and scale_view is not None and scale_buffers is not None:
            number = keys.arrays[0].layer_number(layer)
            reader = ScaleReader(scales, scale_view, scale_buffers, number)
            source = dataclasses.replace(source, scales=reader)
        body = _Body(tiling, tokens, q, turned_weights, source, writer)
        pl.when(pl.program_id(0) == 0)(writer.begin)
        prepare = functools.partial(body.turn_weights, head_weights)
        Walk(block_q, source, mask, walk.cursor).run_tile(prepare, body.score)

        @pl.when(pl.program_id(0) == tiles - 1)
        def _finish() -> None:
            writer.drain(0)
            writer.drain(1)

    (scores,) = launch(
        kernel,
        name=f"mla_index_scores_t{block_q}_k{block_keys}",
        device=device,
        grid=(tiles,),
        layer=keys.layer,
        scalars=(for_scalars(keys.page_table, window), operands.mask),
        inputs=(
            by_tile(operands.q, block_q),
            by_tile(operands.head_weights, block_q),
            jax.tree.map(in_hbm, IndexSource.inputs(keys)),
            None if scales is None else in_hbm(scales.view()),
            for_inputs(keys.page_table, window),
        ),
        outputs=[in_hbm(tpu_results.result_tiles(tokens, round_up(keys.capacity, block_keys)))],
        scratch=(
            pltpu.VMEM((block_q, heads, 1), F32),
            IndexSource.scratch(keys, block_pages),
            None if scales is None else scales.scratch(block_pages),
            tpu_results.result_scratch(block_q, block_keys),
            WalkScratch.of(window),
        ),
    )
    return tpu_results.from_tiles(scores, tokens)


@dataclasses.dataclass(frozen=True)
class _Body:
    """One tile of tokens."""

    tiling: TpuTiling
    tokens: int  # in the whole call
    q: Ref
    head_weights: Ref  # [tokens, heads, 1]
    source: IndexSource
    writer: ResultWriter

    def turn_weights(self, given: Ref) -> None:
        """Lays each token's head weights down the sublanes. HBM would pad them 128-fold."""
        block_q, heads = given.shape

        @pl.loop(0, jnp.minimum(self.tokens - pl.program_id(0) * block_q, block_q))
        def _for_each_token(token: Array) -> None:
            row, column = (lax.broadcasted_iota(jnp.int32, (heads, heads), a) for a in range(2))
            diagonal = jnp.where(row == column, given[pl.ds(token, 1)], 0)
            self.head_weights[token] = diagonal.sum(axis=1, keepdims=True)

    def score(self, piece: Piece, block: Array, buffer: Array) -> None:
        """Nothing is masked, since a hidden key's score may be anything."""
        (start, stop), pages = piece.rows_in_tile(self.tiling.block_q), self.tiling.product_pages

        def run(count: int) -> None:
            @pl.loop(0, pl.cdiv(self.source.pages_in(piece.keys, block), pages))
            def _for_each_product(product: Array) -> None:
                self._score_product(buffer, product, start, stop, count)

        self.writer.drain(buffer)
        # A strip multiplies all of its rows, so a few tokens go one by one.
        one_by_one, by_strip = functools.partial(run, 1), functools.partial(run, SUBLANES)
        if self.tokens <= SUBLANES // 2:
            one_by_one()
        else:
            lax.cond(stop - start <= SUBLANES // 2, one_by_one, by_strip)
        self.writer.send(buffer, start, stop, block)

    def _score_product(
        self, buffer: Array, product: Array, start: Array, stop: Array, count: int
    ) -> None:
        """Widens some keys once, and scores them for `count` tokens at a time."""
        source, pages, (_, heads, width) = self.source, self.tiling.product_pages, self.q.shape
        (keys,) = source.read(buffer, product * pages, pages, self.q.dtype)
        values = keys.values.astype(common_dtype(self.q.dtype, keys.values.dtype))
        scales = None
        if source.scales is not None:
            scales = source.scales.read(buffer, product * pages, pages)

        @pl.loop(lax.div(start, count), lax.div(stop - 1, count) + 1)
        def _for_each_strip(strip: Array) -> None:
            rows = pl.ds(strip * count, count)
            products = dot(self.q[rows].reshape(-1, width), values, contract=1 - keys.token_axis)
            terms = relu(products).reshape(count, heads, -1) * self.head_weights[rows]
            scores = terms.sum(axis=1)
            if scales is not None:
                scores *= scales
            self.writer.store(buffer, strip * count, product, scores)
