"""Attention on a TPU: what is done with each block of keys that `tpu_walk.py` brings."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common import softmax
from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.softmax import SoftmaxState
from pallas_kernels.common.types import PyTree, Ref, placeholder
from pallas_kernels.paged_attention.block import attend_block
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands, Scales
from pallas_kernels.paged_attention.tpu_flags import Flags, flag_scratch, padded_selection
from pallas_kernels.paged_attention.tpu_gather import GatheredSource, in_whole_blocks
from pallas_kernels.paged_attention.tpu_keys import KeySource, PagedSource
from pallas_kernels.paged_attention.tpu_table import (
    PageTable,
    WindowScratch,
    long_table,
    whole_table,
    window_scratch,
)
from pallas_kernels.paged_attention.tpu_tiling import TpuTiling
from pallas_kernels.paged_attention.tpu_walk import Piece, Walk, cursor_scratch
from pallas_kernels.tpu import blocks
from pallas_kernels.tpu.launch import Blocked, in_hbm, launch
from pallas_kernels.tpu.vmem import in_vmem, load, store


class _Scratch(NamedTuple):
    state: SoftmaxState
    keys: PyTree
    table_window: WindowScratch | None
    cursor: Ref
    flags: Ref | None


def paged_attention(operands: AttentionOperands, tiling: TpuTiling, device: Device) -> Attended:
    (tokens, heads, latent), keys = operands.q_nope.shape, operands.keys
    window, block_q, block_pages = tiling.table_window, tiling.block_q, tiling.block_pages
    source_type = GatheredSource if keys.is_gathered else PagedSource
    if keys.is_gathered:
        keys = in_whole_blocks(keys, block_pages)

    def by_token(array: Array) -> Blocked:
        return blocks.along(array, 0, block_q, lambda tile, *_: tile)

    def kernel(
        layer: LayerIndex | None,
        in_smem: Ref,
        mask: RaggedMask,
        scales: Ref,
        inputs: tuple[tuple[Ref, ...], PyTree, Ref, Ref],
        outputs: tuple[Ref, Ref | None],
        scratch: _Scratch,
    ) -> None:
        q, views, outside_smem, selected = inputs
        table = PageTable(in_smem if window is None else outside_smem, scratch.table_window)
        source = source_type.of(keys, block_pages, views, table, layer, scratch.keys)
        flags = None if scratch.flags is None else Flags(selected, scratch.flags)
        body = _Body(tiling, tokens, q, source, mask, flags, Scales.unpack(scales), scratch.state)
        Walk(block_q, source, mask, scratch.cursor).run_tile(body.begin, body.attend)
        body.finish(*outputs)

    selected, flags = None, None
    if operands.selected is not None:
        selected = by_token(padded_selection(operands.selected))
        flags = flag_scratch(block_q, tiling.padded_keys(keys))
    lse = placeholder((tokens, heads), jnp.float32)
    results = launch(
        kernel,
        name=f"{operands.kernel_name}_t{block_q}_k{block_pages * keys.page_size}",
        device=device,
        grid=(pl.cdiv(tokens, block_q),),
        layer=keys.layer,
        scalars=(whole_table(keys.page_table, window), operands.mask, operands.scales),
        inputs=(
            tuple(map(by_token, operands.q)),
            jax.tree.map(in_hbm, source_type.inputs(keys)),
            long_table(keys.page_table, window),
            selected,
        ),
        outputs=(by_token(operands.q_nope), by_token(lse) if operands.with_lse else None),
        scratch=_Scratch(
            state=in_vmem(jax.eval_shape(lambda: softmax.start((block_q, heads), latent))),
            keys=source_type.scratch(keys, block_pages),
            table_window=window_scratch(window),
            cursor=cursor_scratch(),
            flags=flags,
        ),
        checks_bounds=not keys.is_gathered,
    )
    return Attended(*results)


@dataclasses.dataclass(frozen=True)
class _Body:
    """One tile of tokens. Its arrays are refs."""

    tiling: TpuTiling
    tokens: int  # in the whole call
    q: tuple[Ref, ...]
    source: KeySource
    mask: RaggedMask
    flags: Flags | None
    scales: Scales
    state: SoftmaxState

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
        tile_start = pl.program_id(0) * tiling.block_q
        start, stop = piece.start - tile_start, piece.stop - tile_start
        keys, used_pages = source.keys_in(piece.keys, block), source.pages_in(piece.keys, block)

        def update(first: Array, count: int, page: Array | int, pages: int, masked: bool) -> None:
            """Takes `count` tokens from `first` over `pages` of the block from `page`."""
            rows = pl.ds(first, count)
            token = first + lax.broadcasted_iota(jnp.int32, (count, heads, 1), 0)
            token, q, old = jax.tree.map(
                lambda a: a.reshape(-1, a.shape[2]), (token, *load((self.q, self.state), rows))
            )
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
            pl.when(is_full)(lambda: update(start, 1, 0, tiling.block_pages, masked=False))
            pl.when(is_lone & ~is_full)(lambda: run_masked(1, tiling.lone_pages))
        else:
            pl.when(is_lone)(lambda: run_masked(1, tiling.lone_pages))
        if self.tokens > 1:
            pl.when(~is_lone)(lambda: run_masked(tiling.strip_q, tiling.strip_pages))
