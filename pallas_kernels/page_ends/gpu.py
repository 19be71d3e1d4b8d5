"""One block, with a thread for each sequence and then for each token."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import Ref, placeholder
from pallas_kernels.gpu.indexed import Indexed, by_thread
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import full, iota
from pallas_kernels.page_ends.gpu_tiling import GpuTiling
from pallas_kernels.page_ends.operands import (
    EndsOperands,
    EndsResults,
    Marks,
    Needs,
    Places,
    is_missed,
    marked,
)

_UNROLL = 2  # A window of 128 lies in this many pages of 128.


def page_ends(operands: EndsOperands, tiling: GpuTiling, device: Device) -> EndsResults:
    (sequences, count), num_pages = operands.needs.pages.shape, operands.ends.shape[-1]

    def kernel(
        block: Block,
        needs: Needs[Ref],  # flat
        marks: Marks[Ref],
        slots: tuple[Places[Ref], ...],
        layer: LayerIndex[Ref] | None,
        is_lost: Ref,
        *others: Ref,
    ) -> None:
        *kept, ends = others  # The ends are those of all layers.
        threads = Indexed(by_thread(THREADS), block.interpret)
        first = layer.nearest() * num_pages if layer is not None and operands.stacked else 0

        def take(ref: Ref, index: Array) -> Array:
            return threads.take(ref, [index])

        def find_lost(at: Array, exists: Array) -> None:
            def add_page(page: Array, lost: Array) -> Array:
                pages, least, most = (take(ref, at * count + page) for ref in needs)
                return jnp.where(is_missed(take(ends, first + pages), least, most), 1, lost)

            lost = full((THREADS,), 0, threads.layout, jnp.int32)
            lost = lax.fori_loop(0, count, add_page, lost, unroll=count <= _UNROLL)
            threads.put(is_lost, at, lost, exists)

        def unless_lost(places: Places[Ref], at: Array) -> Array:
            values, sequences = (take(ref, at) for ref in places)
            return jnp.where(take(is_lost, sequences) == 0, values, -1)

        def keep(source: Places[Ref], target: Ref) -> None:
            def copy(at: Array, exists: Array) -> None:
                threads.put(target, at, unless_lost(source, at), exists)

            _for_each_tile(len(target), copy)

        def mark(at: Array, exists: Array) -> None:
            skips = operands.skips_lost
            pages = unless_lost(marks.pages, at) if skips else take(marks.pages.values, at)
            if layer is not None:
                pages = jnp.minimum(pages, jnp.where(layer.exists(), num_pages, -1))
            place = first + jnp.maximum(pages, 0)
            new = marked(take(ends, place), take(marks.ends, at), take(marks.keeps_later, at))
            threads.put(ends, place, new, exists & (pages >= 0))

        _for_each_tile(sequences, find_lost)
        plgpu.commit_smem()  # Its barrier puts all of those stores and loads ahead of the next.
        for source, target in zip(slots, kept, strict=True):
            keep(source, target)
        _for_each_tile(len(marks.ends), mark)

    shapes = [placeholder(places.values.shape, jnp.int32) for places in operands.slots]
    (is_lost, *kept), (ends,) = launch(
        kernel,
        name="mla_page_ends",
        interpret=device.interpret,
        grid=(1,),
        inputs=(
            jax.tree.map(jnp.ravel, operands.needs),
            operands.marks,
            operands.slots,
            operands.layer,
        ),
        outputs=[placeholder((sequences,), jnp.int32), *shapes],
        in_place=(operands.ends.reshape(-1),),
        starts_early=True,
    )
    return EndsResults(ends.reshape(operands.ends.shape), is_lost, tuple(kept))


def _for_each_tile(count: int, action: Callable[[Array, Array], None]) -> None:
    """`action` takes each thread's index, and whether that exists. Past the end it is the last."""

    @pl.loop(0, pl.cdiv(count, THREADS))
    def _tile(step: Array) -> None:
        at = step * THREADS + iota((THREADS,), 0, by_thread(THREADS))
        action(jnp.minimum(at, count - 1), at < count)
