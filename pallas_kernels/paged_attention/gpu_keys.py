"""The key source on a GPU: brings a segment's keys into shared memory, 64 at a time."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.cache_array import FieldPlace
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.indexed import Indexed
from pallas_kernels.gpu.memory import TILE, by_lines, iota, load, operand, prefetch, store
from pallas_kernels.gpu.roles import Role, Stages, stages
from pallas_kernels.gpu.widening import widen
from pallas_kernels.paged_attention.gpu_plan import BLOCK_KEYS, Segment
from pallas_kernels.paged_attention.gpu_tiling import STAGES, run_keys
from pallas_kernels.paged_attention.operands import PagedKeys


def wait_for_keys(ring: Stages, segment: Segment, step: Array, masked: bool) -> list[Ref]:
    """Latents past the segment's keys become zeros: a weight of zero would not hide a NaN."""
    block = ring.wait(step)
    if masked:
        in_use = segment.group.keys - segment.position(step)
        run_if(in_use < BLOCK_KEYS, _keep_first_rows, block[0], in_use)
    return block


def key_views(keys: PagedKeys) -> list[Array]:
    """Each array as `[pages of all layers, tokens, channels]`, or by row as `[slots, channels]`."""
    if is_read_by_row(keys):
        return [cache.array.reshape(-1, cache.width) for cache in keys.arrays]
    return [cache.array.reshape(-1, cache.page_size, cache.width) for cache in keys.arrays]


def field_buffer(
    keys: PagedKeys, field: FieldPlace, shape: tuple[int, ...], dtype: np.dtype
) -> Ref:
    """Shared memory for a field, or for what it is multiplied with, which needs its swizzle."""
    return operand(shape, dtype, tile_channels(keys, field) * dtype.itemsize)


def key_ring(keys: PagedKeys, dtype: np.dtype) -> Stages:
    """For keys in `dtype`, which is q's."""
    copies = 1 if is_widened(keys) or is_read_by_row(keys) else len(keys.fields) * count_runs(keys)
    slot = [field_buffer(keys, field, (BLOCK_KEYS, field.width), dtype) for field in keys.fields]
    return stages(slot, STAGES, copies=copies, consumers=1)


def count_runs(keys: PagedKeys) -> int:
    """How many copies a block of one field takes."""
    return BLOCK_KEYS // run_keys(keys)


def is_read_by_row(keys: PagedKeys) -> bool:
    """TMA takes only whole tiles of 8 rows, which other pages would cut."""
    return keys.is_gathered or keys.scaled_row is not None or keys.page_size % 8 != 0


def is_widened(keys: PagedKeys) -> bool:
    return any(cache.array.dtype.itemsize == 1 for cache in keys.arrays)


@dataclasses.dataclass(frozen=True)
class KeySource:
    keys: PagedKeys  # It gives only shapes.
    views: list[Ref]
    page_table: Ref
    first_page: Array | int
    segment: Segment

    def runs(self, step: Array) -> list[Ref]:
        """Global memory for each of `targets`. Past the segment's end, it is the last step's.

        The runs always fill a whole block. Past the sequence's end, any page that exists will do.
        """
        keys, run, sequence = self.keys, run_keys(self.keys), self.segment.group.sequence
        first, sources = self._position(step), []
        for at in range(0, BLOCK_KEYS, run):
            column = jnp.minimum(lax.div(first + at, keys.page_size), keys.pages_per_sequence - 1)
            page = self.first_page + keys.nearest_page(self.page_table[sequence, column])
            tokens = pl.ds(pl.multiple_of(lax.rem(first + at, keys.page_size), run), run)
            sources += [self.views[f.array].at[page, tokens, f.channels] for f in keys.fields]
        return sources

    def look_up(self, step: Array, by_key: Indexed) -> Callable[[], Array]:
        """Asks the table for the keys of `runs`. The result waits for it, and gives their slots."""
        keys, size = self.keys, self.keys.page_size
        first, key = self._position(step), iota((BLOCK_KEYS,), 0, by_key.layout)
        table = self.page_table.at[self.segment.group.sequence]
        if count_runs(keys) == 1:  # One entry serves the block, which saves registers.
            entries, offsets = table[lax.div(first, size)], lax.rem(first, size) + key
        else:
            columns = jnp.minimum(lax.div(first + key, size), keys.pages_per_sequence - 1)
            entries, offsets = by_key.take(table, [columns]), lax.rem(first + key, size)

        def slots() -> Array:
            return (self.first_page + keys.nearest_page(entries)) * size + offsets

        return slots

    def targets(self, block: list[Ref]) -> list[Ref]:
        run = run_keys(self.keys)
        return [field.at[pl.ds(at, run)] for at in range(0, BLOCK_KEYS, run) for field in block]

    def _position(self, step: Array) -> Array:
        segment = self.segment
        position = segment.position(jnp.minimum(step, jnp.maximum(segment.steps - 1, 0)))
        return position + segment.group.skipped


@dataclasses.dataclass(frozen=True)
class CopyKeys(Role[None]):
    """Fills the ring by TMA. A role in the same warpgroup may use a stage without releasing it."""

    source: KeySource
    ring: Stages

    def begin(self) -> None:
        first_steps = jnp.minimum(self.source.segment.steps, self.ring.depth)
        pl.loop(0, first_steps)(lambda step: self._copy(self.source.runs(step), step))

    def step(self, step: Array, state: None, masked: bool) -> None:
        refill = self.prepare_refill(step)
        self.ring.await_release(step)
        refill()

    def prepare_refill(self, step: Array) -> Callable[[], None]:
        """Reads the page table while the step's stage is still in use. The result refills that."""
        ahead = step + self.ring.depth
        runs = self.source.runs(ahead)

        def refill() -> None:
            run_if(ahead < self.source.segment.steps, self._copy, runs, ahead)

        return refill

    def _copy(self, runs: list[Ref], step: Array) -> None:
        self.ring.copy(step, runs, self.source.targets(self.ring.slot(step)))


@dataclasses.dataclass(frozen=True)
class WidenKeys(Role[list[Array]]):
    """Fills the ring from an 8-bit cache, through registers: shared memory has no room for codes.

    Its state is the next block, whose loads stay in flight for a whole step.
    """

    source: KeySource
    ring: Stages

    def begin(self) -> list[Array]:
        first_steps = jnp.minimum(self.source.segment.steps, STAGES)
        first_codes = self._load(self.source.runs(jnp.int32(0)))
        return lax.fori_loop(0, first_steps, self._fill, first_codes)

    def step(self, step: Array, state: list[Array], masked: bool) -> list[Array]:
        self.ring.await_release(step)
        return self._fill(step + STAGES, state)

    def _fill(self, step: Array, codes: list[Array]) -> list[Array]:
        # The page table is read first, so that the wait for it passes during the widening.
        # With runs of 8 keys, the registers hold only one block's pages for that long.
        following = self.source.runs(step + 1)
        after_that = self.source.runs(step + 2) if run_keys(self.source.keys) > 8 else None

        @pl.when(step < self.source.segment.steps)
        def _store() -> None:
            for run, target in zip(codes, self.source.targets(self.ring.slot(step)), strict=True):
                store(target, widen(run, target.dtype))
            self.ring.publish(step)

        next_codes = self._load(following)
        for run in after_that or self.source.runs(step + 2):
            prefetch(run)
        return next_codes

    def _load(self, runs: list[Ref]) -> list[Array]:
        return [load_by_lines(self.source.keys, run) for run in runs]


def tile_channels(keys: PagedKeys, field: FieldPlace) -> int:
    """TMA needs a tile to divide the whole row too. Rows that threads fetch share one layout."""
    if is_read_by_row(keys):
        return math.gcd(*(own.width for own in keys.fields), 64)
    return math.gcd(field.width, keys.arrays[field.array].width, 64)


def load_by_lines(keys: PagedKeys, source: Ref) -> Array:
    """The value is bound for a `field_buffer`. Mosaic cannot store longer lines to tiles of 32."""
    rows, width = source.shape
    columns = math.gcd(width, 128 if tile_channels(keys, keys.fields[0]) == 64 else 32)
    return load(source, by_lines(math.gcd(rows, 1024 // columns), columns))


def _keep_first_rows(latents: Ref, count: Array) -> None:
    @pl.loop(0, latents.shape[1] // 64)
    def _for_each_strip(strip: Array) -> None:
        columns = latents.at[:, pl.ds(pl.multiple_of(strip * 64, 64), 64)]
        values = load(columns, TILE)
        store(columns, jnp.where(iota(values.shape, 0) < count, values, 0))

    plgpu.commit_smem()
