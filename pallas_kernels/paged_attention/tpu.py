"""Attention on a TPU: what is done with each block of keys that `tpu_walk.py` brings."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import softmax
from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl, pltpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.tile_math import F32
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.paged_attention.block import attend_block
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands, Scales
from pallas_kernels.paged_attention.tpu_flags import Flags, flag_scratch, padded_selection
from pallas_kernels.paged_attention.tpu_gather import GatheredSource, in_whole_blocks
from pallas_kernels.paged_attention.tpu_groups import in_groups
from pallas_kernels.paged_attention.tpu_keys import KeySource, PagedSource, Reader
from pallas_kernels.paged_attention.tpu_table import PageTable, for_inputs, for_scalars
from pallas_kernels.paged_attention.tpu_tiling import TpuTiling
from pallas_kernels.paged_attention.tpu_walk import Piece, Walk, WalkScratch
from pallas_kernels.tpu.blocks import by_tile
from pallas_kernels.tpu.launch import in_hbm, launch
from pallas_kernels.tpu.vmem import load, store


def paged_attention(operands: AttentionOperands, tiling: TpuTiling, device: Device) -> Attended:
    assert operands.finish is None
    attend = functools.partial(_launch, tiling=tiling, device=device)
    size = tiling.group_sequences
    return attend(operands) if size is None else in_groups(attend, operands, size)


def _launch(operands: AttentionOperands, tiling: TpuTiling, device: Device) -> Attended:
    (tokens, heads, latent), keys = operands.q_nope.shape, operands.keys
    window, block_q, block_pages = tiling.table_window, tiling.block_q, tiling.block_pages
    source_type = GatheredSource if keys.is_gathered else PagedSource
    if keys.is_gathered:
        keys = in_whole_blocks(keys, block_pages)

    def kernel(
        layer: LayerIndex[Ref] | None,
        short_table: Ref | None,
        mask: RaggedMask[Ref],
        scales: Ref,
        q: list[Ref],
        views: list[Any],  # These and `buffers` are whatever the source asked for.
        long_table: Ref | None,
        selected: Ref | None,
        out: Ref,
        lse: Ref | None,
        state: SoftmaxState[Ref],
        buffers: Any,
        walk: WalkScratch,
        flag_words: Ref | None,
    ) -> None:
        table = PageTable.of(short_table, long_table, walk.table_window)
        source = source_type.of(keys, block_pages, views, table, layer, buffers)
        flags = None if selected is None or flag_words is None else Flags(selected, flag_words)
        body = _Body(tiling, tokens, q, source, mask, flags, Scales.unpack(scales), state)
        Walk(block_q, source, mask, walk.cursor).run_tile(body.begin, body.attend)
        body.finish(out, lse)

    selected = flag_words = None
    if operands.selected is not None:
        selected = by_tile(padded_selection(operands.selected), block_q)
        flag_words = flag_scratch(block_q, tiling.padded_keys(keys))
    short_table, views = for_scalars(keys.page_table, window), source_type.inputs(keys)
    q = [by_tile(part, block_q) for part in operands.q]
    lse = by_tile(placeholder((tokens, heads), F32), block_q) if operands.with_lse else None
    state = SoftmaxState(*(pltpu.VMEM((block_q, heads, n), F32) for n in (1, 1, latent)))
    results = launch(
        kernel,
        name=f"{operands.kernel_name}_t{block_q}_k{block_pages * keys.page_size}",
        device=device,
        grid=(pl.cdiv(tokens, block_q),),
        layer=keys.layer,
        scalars=(short_table, operands.mask, operands.scales),
        inputs=(q, jax.tree.map(in_hbm, views), for_inputs(keys.page_table, window), selected),
        outputs=(by_tile(operands.q_nope, block_q), lse),
        scratch=(state, source_type.scratch(keys, block_pages), WalkScratch.of(window), flag_words),
        checks_bounds=not keys.is_gathered,
    )
    return Attended(results[0], results[1] if operands.with_lse else None)


@dataclasses.dataclass(frozen=True)
class _Body:
    """One tile of tokens."""

    tiling: TpuTiling
    tokens: int  # in the whole call
    q: list[Ref]
    source: KeySource[Reader]
    mask: RaggedMask[Ref]
    flags: Flags | None
    scales: Scales
    state: SoftmaxState[Ref]

    def begin(self) -> None:
        store(self.state, softmax.start(self.state.acc.shape[:2], self.state.acc.shape[2]))
        if self.flags is not None:
            block_q, live_tokens = self.tiling.block_q, self.mask.cu_q_lens[len(self.mask.kv_lens)]
            self.flags.build(jnp.clip(live_tokens - pl.program_id(0) * block_q, 0, block_q))

    def finish(self, out: Ref, lse: Ref | None) -> None:
        state = load(self.state)
        store(out, softmax.result(state, self.scales.out).astype(out.dtype))
        if lse is not None:
            lse[...] = softmax.log_sum_exp(state).max(axis=2)

    def attend(self, piece: Piece, block: Array, buffer: Array) -> None:
        """A lone token takes products of its own size. Longer pieces go a strip at a time."""
        tiling, source, heads = self.tiling, self.source, self.q[0].shape[1]
        start, stop = piece.rows_in_tile(tiling.block_q)
        keys, used_pages = source.keys_in(piece.keys, block), source.pages_in(piece.keys, block)

        def update(first: Array, count: int, page: Array | int, pages: int, masked: bool) -> None:
            """Takes `count` tokens from `first` over `pages` of the block from `page`."""
            rows = pl.ds(first, count)
            token = first + lax.broadcasted_iota(jnp.int32, (count, heads, 1), 0)
            loaded = token, [part[rows] for part in self.q], load(self.state, rows)
            token, q, old = jax.tree.map(lambda a: a.reshape(-1, a.shape[2]), loaded)
            fields = source.read(buffer, page, pages, q[0].dtype)
            passed = block * source.block_keys + page * source.page_size
            hidden = passed + (stop - 1 - token) if self.mask.causal else passed
            visible = piece.keys - hidden if masked else None
            own = None
            if self.flags is not None:
                own = self.flags.read(first, count, heads, passed, pages * source.page_size)
            new = attend_block(old, q, fields, visible, self.scales, own, self.mask.sliding_window)
            for ref, before, after in zip(self.state, old, new, strict=True):
                if count > 1:  # A strip may hold tokens of other sequences.
                    after = jnp.where((token >= start) & (token < stop), after, before)
                ref[rows] = after.reshape(count, *ref.shape[1:])

        def run_masked(count: int, pages: int) -> None:
            products = lax.div(used_pages + pages - 1, pages)
            source.hide_unused(buffer, keys, products * pages)

            @pl.loop(lax.div(start, count), lax.div(stop - 1, count) + 1)
            def _for_each_strip(strip: Array) -> None:
                @pl.loop(0, products)
                def _for_each_product(product: Array) -> None:
                    update(strip * count, count, product * pages, pages, masked=True)

        is_lone = stop - start == 1
        if self.mask.sliding_window is None:
            is_full = is_lone & (keys == source.block_keys)

            @pl.when(is_full)
            def _full_block() -> None:
                update(start, 1, 0, tiling.block_pages, masked=False)

            run_if(is_lone & ~is_full, run_masked, 1, tiling.lone_pages)
        else:
            run_if(is_lone, run_masked, 1, tiling.lone_pages)
        if self.tokens > 1:
            run_if(~is_lone, run_masked, tiling.strip_q, tiling.strip_pages)
