"""The tiles of TPU attention."""

import dataclasses
import math
from typing import Self

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.tiling import Tiling, require, require_multiple, require_within
from pallas_kernels.paged_attention.operands import AttentionOperands, PagedKeys
from pallas_kernels.paged_attention.tpu_flags import flag_bytes
from pallas_kernels.paged_attention.tpu_gather import SlotRows
from pallas_kernels.paged_attention.tpu_keys import way_to_read
from pallas_kernels.paged_attention.tpu_rows import has_pages_on_sublanes
from pallas_kernels.paged_attention.tpu_table import TableRoom
from pallas_kernels.tpu.limits import LANES, SUBLANES, refuse_float16, require_vmem

_BLOCK_KEYS, _LONE_KEYS, _STRIP_KEYS = 2048, 512, 1024
# A row is one head of one token. A strip of this many fills the matrix unit, and a tile of this
# many makes prefill compute-bound.
_STRIP_ROWS, _TILE_ROWS = 256, 1024


@dataclasses.dataclass(frozen=True)
class TpuTiling(Tiling[AttentionOperands]):
    block_q: int  # tokens of a grid step
    strip_q: int  # tokens of one product, in a prefill
    block_pages: int  # pages that are fetched together
    strip_pages: int  # pages of one product, in a prefill
    lone_pages: int  # pages of one product, for a lone token whose block is not full
    table_window: int | None  # entries of the page table in SMEM, or None for all of it
    group_sequences: int | None = None  # sequences of one launch, or None for all

    @classmethod
    def default(cls, operands: AttentionOperands, device: Device) -> Self:
        _check_operands(operands)
        (tokens, heads, _), keys = operands.q_nope.shape, operands.keys
        strip_q = min(pl.next_power_of_2(pl.cdiv(_STRIP_ROWS, heads)), pl.next_power_of_2(tokens))
        if keys.is_gathered:  # No two tokens share their keys.
            strip_q = 1
        tile_tokens = min(max(_TILE_ROWS // round_up(heads, SUBLANES), 1), tokens)
        mask = operands.mask
        # Under a window, a strip seldom needs more pages than a lone token does.
        lone_pages = pages_for(_LONE_KEYS, keys, mask, pages_of_whole_lanes(keys.page_size))
        strip_pages = pages_for(_STRIP_KEYS, keys, mask, lone_pages)
        block_pages = pages_for(_BLOCK_KEYS, keys, mask, strip_pages, tile_tokens)
        room = TableRoom.of(operands.mask, device)
        group = _default_group(keys, room)
        window = room.default_window(_table_size(keys, block_pages, group), block_pages)
        # Few heads are padded to eight, so that a strip may need more VMEM than its rows suggest.
        while strip_q:
            block_q = round_up(tile_tokens, max(strip_q, SUBLANES))
            tiling = cls(block_q, strip_q, block_pages, strip_pages, lone_pages, window, group)
            if tiling.is_valid(operands, device):
                return tiling
            strip_q //= 2
        raise Unsupported(
            f"{heads} heads and pages of {keys.page_size} do not fit the VMEM of a {device.kind}"
        )

    def check(self, operands: AttentionOperands, device: Device) -> None:
        _check_operands(operands)
        require_within("strip_q", self.strip_q, 1, self.block_q)
        require_multiple("block_q", self.block_q, math.lcm(self.strip_q, SUBLANES))
        for name, pages in (("strip_pages", self.strip_pages), ("lone_pages", self.lone_pages)):
            require_within(name, pages, 1, self.block_pages)
            require_multiple(name, pages, pages_of_whole_lanes(operands.keys.page_size))
            require_multiple("block_pages", self.block_pages, pages)
        room = TableRoom.of(operands.mask, device)
        if self.group_sequences is not None:
            require_within("group_sequences", self.group_sequences, 1, len(operands.mask.kv_lens))
        size = _table_size(operands.keys, self.block_pages, self.group_sequences)
        room.check_window(self.table_window, size, self.block_pages)
        require_vmem(self._vmem_bytes(operands), device)

    def padded_keys(self, keys: PagedKeys) -> int:
        """The most keys of a sequence, in whole blocks."""
        return round_up(keys.pages_per_sequence, self.block_pages) * keys.page_size

    def _vmem_bytes(self, operands: AttentionOperands) -> int:
        """An upper estimate, with everything in float32."""
        heads, page_size = round_up(operands.q_nope.shape[1], SUBLANES), operands.keys.page_size
        width = sum(round_up(field.width, LANES) for field in operands.keys.fields)
        # q and the result are double-buffered, and the softmax's state is kept twice.
        rows = 6 * self.block_q * heads * width
        # Two blocks of keys are buffered, and one of them is loaded and then widened.
        keys = 4 * self.block_pages * page_size * width
        # Keys that are read by row also have their shifts buffered.
        if operands.keys.is_gathered or any(map(has_pages_on_sublanes, operands.keys.arrays)):
            keys += 2 * self.block_pages * page_size * LANES
        # Scores are kept in four forms on their way to weights.
        scores = 4 * heads * page_size * max(self.strip_q * self.strip_pages, self.block_pages)
        if operands.selected is None:
            return 4 * (rows + keys + scores)
        # The flags of a product are a fifth.
        k = operands.selected.shape[1]
        flags = flag_bytes(self.block_q, self.padded_keys(operands.keys), k)
        return 4 * (rows + keys + scores) + scores + flags


def _check_operands(operands: AttentionOperands) -> None:
    keys = operands.keys
    refuse_float16(operands.q)
    require(
        keys.scaled_row is None or not keys.scaled_row.is_in_bytes,
        'a TPU cannot read fp8_ds_mla rows as bytes. Use layout="packed", which holds the same '
        "numbers",
    )
    for cache in keys.arrays:
        if keys.is_gathered:
            SlotRows.of(cache)
        else:
            way_to_read(cache)


def _default_group(keys: PagedKeys, room: TableRoom) -> int | None:
    """A table of slots has a row for each token, and is read through a window instead."""
    sequences, most = len(keys.page_table), room.entries // keys.pages_per_sequence
    if keys.is_gathered or not 0 < most < sequences:
        return None
    return pl.cdiv(sequences, pl.cdiv(sequences, most))


def _table_size(keys: PagedKeys, block_pages: int, group_sequences: int | None) -> int:
    """That of one launch. A table of slots is padded to whole blocks."""
    multiple = block_pages if keys.is_gathered else 1
    return (group_sequences or len(keys.page_table)) * round_up(keys.pages_per_sequence, multiple)


def pages_for(count: int, keys: PagedKeys, mask: RaggedMask, multiple: int, rows: int = 1) -> int:
    """The pages of `count` keys, or all that `rows` tokens can see, rounded up to `multiple`."""
    most = mask.most_pages(rows, keys.page_size, keys.pages_per_sequence)
    return round_up(min(pl.cdiv(count, keys.page_size), most), multiple)


def pages_of_whole_lanes(page_size: int) -> int:
    """The keys of a product lie along the lanes of its scores."""
    return LANES // math.gcd(page_size, LANES)
