"""Moves values between registers, shared memory and global memory.

TMA and wgmma reach shared memory by another path than loads and stores do. `commit_smem` orders
the two, so it comes before every TMA or wgmma whose buffer the block has touched, or may have
touched in an earlier scope that had the same bytes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.compat import DECLARES_SLOW_STORES

THREADS = 128
_TILING: Any = plgpu.TilingTransform
_SWIZZLE: Any = plgpu.SwizzleTransform
TILE = plgpu.Layout.WGMMA
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)

Copy = tuple[Any, Any]  # from global to shared memory


def swizzle(width: int, dtype: DTypeLike) -> int:
    """The widest that divides a row, in bytes."""
    return math.gcd(width * jnp.dtype(dtype).itemsize, 128)


def operand(shape: tuple[int, ...], dtype: DTypeLike, swizzle_bytes: int | None = None) -> Any:
    """Shared memory as wgmma reads it. Both operands of a product must have one swizzle.

    What TMA copies into it must be whole tiles of 8 rows, or a single shorter one.
    """
    size = swizzle_bytes or swizzle(shape[-1], dtype)
    tiling = _TILING((8, size // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, _SWIZZLE(size)))


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    if DECLARES_SLOW_STORES:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def vector_layout(width: int, most_together: int = 4) -> Any:
    """Over all threads if they divide it; else, for a multiple of 8, copied in every warp."""
    if width % THREADS:
        return BY_COLUMN
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, most_together))


def load_vector(ref: Any) -> Array:
    return load(ref, vector_layout(ref.shape[0]))


def iota(shape: tuple[int, ...], axis: int, layout: Any = TILE) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def full(shape: tuple[int, ...], value: float, layout: Any, dtype: DTypeLike = jnp.float32) -> Any:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    """A tile with `vector` along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), TILE)


def through_shared(action: Callable[..., Array], *buffers: Any) -> Array:
    """`action(*refs)`, whose result comes out of shared memory. All warps then meet.

    A reduction across warps writes its scratch with no barrier ahead of it, and that scratch
    reuses these bytes. A fast warp would overwrite what a slow one has yet to load.
    """
    result = pl.run_scoped(action, *buffers)
    plgpu.commit_smem()
    return result


def stream(
    steps: Array | int,
    slots: int,
    copies: Callable[[Array, Array], Sequence[Copy]],
    consume: Callable[[Array, Array, Any], Any],
    carry: Any = None,
    *,
    lag: int = 0,
) -> Any:
    """Folds `consume(step, slot, carry)` over a ring of buffers that `copies(step, slot)` fill.

    A slot is refilled once `consume` has returned for `lag` further steps. Pallas makes all warps
    meet before a TMA is issued, so that then holds for the whole block.
    """

    def run(barriers: Any) -> Any:
        def start(step: Array) -> None:
            slot = lax.rem(step, slots)
            for source, target in copies(step, slot):
                plgpu.copy_gmem_to_smem(source, target, barriers.at[slot])

        def advance(step: Array, carry: Any) -> Any:
            slot, refill = lax.rem(step, slots), step - lag + slots
            plgpu.barrier_wait(barriers.at[slot])
            carry = consume(step, slot, carry)

            @pl.when((step >= lag) & (refill < steps))
            def _() -> None:
                plgpu.commit_smem()
                start(refill)

            return carry

        plgpu.commit_smem()
        pl.loop(0, jnp.minimum(slots, steps))(start)
        return lax.fori_loop(0, steps, advance, carry)

    arrivals = len(copies(jnp.int32(0), jnp.int32(0)))
    return pl.run_scoped(run, plgpu.Barrier(num_arrivals=arrivals, num_barriers=slots))


def fetch(*copies: Copy, in_bounds: bool = False) -> None:
    """Returns when the copies have arrived. What lies outside an array arrives as zeros.

    That limits a copy to 256 elements along an axis. A flat one that is `in_bounds` may be longer.
    """
    mode = plgpu.OOBFillMode.PROMISE_IN_BOUNDS if in_bounds else plgpu.OOBFillMode.ZEROS

    def run(barrier: Any) -> None:
        plgpu.commit_smem()
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, barrier, oob_mode=mode)
        plgpu.barrier_wait(barrier)

    pl.run_scoped(run, plgpu.Barrier(num_arrivals=len(copies)))


def send(*copies: tuple[Any, Any]) -> None:
    """From shared to global memory, and waits. What lies outside an array is dropped."""
    plgpu.commit_smem()
    for source, target in copies:
        plgpu.copy_smem_to_gmem(source, target)
    plgpu.wait_smem_to_gmem(0)


def with_strips(like: Any, action: Callable[[list[tuple[Any, slice]]], Any]) -> Any:
    """Calls `action` with shared memory for a tile: strips, each with the columns that it holds.

    A strip is one swizzle wide, so it needs no tiling, and TMA takes arrays of any row count.
    """
    (rows, columns), size = like.shape, swizzle(like.shape[1], like.dtype)
    width = size // like.dtype.itemsize
    spans = [slice(at, at + width) for at in range(0, columns, width)]
    transforms = (_SWIZZLE(size),) if size >= 32 else ()
    strips = [plgpu.SMEM((rows, width), like.dtype, transforms=transforms) for _ in spans]
    return pl.run_scoped(lambda refs: action(list(zip(refs, spans, strict=True))), strips)


def shifted(span: slice, start: Array | int) -> Any:
    return pl.ds(start + span.start, span.stop - span.start)


def store_tile(target: Any, tile: Array, start: Array | int = 0) -> None:
    """Into the rows that `target` is a ref to, from column `start`."""

    def run(strips: list[tuple[Any, slice]]) -> None:
        for strip, span in strips:
            store(strip, tile[:, span])
        send(*((strip, target.at[:, shifted(span, start)]) for strip, span in strips))

    with_strips(tile, run)


def load_tile(source: Any) -> Array:
    def run(strips: list[tuple[Any, slice]]) -> Array:
        fetch(*((source.at[:, span], strip) for strip, span in strips))
        return jnp.concatenate([load(strip, TILE) for strip, _ in strips], axis=1)

    return with_strips(source, run)
