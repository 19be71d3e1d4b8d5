"""Moves values between registers, shared memory and global memory.

TMA and wgmma reach shared memory by another path than loads and stores do. `commit_smem` orders
the two, so it comes before every TMA or wgmma whose buffer the block has touched, or may have
touched in an earlier scope that had the same bytes.
"""

# Mosaic GPU annotates refs with private classes, which our `Ref` is not one of.
# mypy: disable-error-code="arg-type"

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.compat import DECLARES_SLOW_STORES, pl, plgpu
from pallas_kernels.common.types import Allocation, Ref
from pallas_kernels.gpu.limits import THREADS, TMA_MOST_ELEMENTS

T = TypeVar("T")
# Which thread holds which element of a value. Mosaic GPU exports no type for it.
Layout: TypeAlias = Any

_TILING: Any = plgpu.TilingTransform
_SWIZZLE: Any = plgpu.SwizzleTransform
TILE = plgpu.Layout.WGMMA
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)

Copy = tuple[Ref, Ref]  # a source and its target


def swizzle(width: int, dtype: DTypeLike) -> int:
    """The widest swizzle that divides a row, in bytes."""
    return math.gcd(width * jnp.dtype(dtype).itemsize, 128)


def operand(
    shape: tuple[int, ...], dtype: DTypeLike, swizzle_bytes: int | None = None
) -> Allocation:
    """Shared memory as wgmma reads it. Both operands of a product must have one swizzle.

    What TMA copies into it must be whole tiles of 8 rows, or a single shorter one.
    """
    size = swizzle_bytes or swizzle(shape[-1], dtype)
    tiling = _TILING((8, size // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, _SWIZZLE(size)))


def strip(rows: int, columns: int, dtype: DTypeLike) -> Allocation:
    """Shared memory for the widest swizzle that divides `columns`.

    It is just one swizzle wide, so it needs no tiling, and TMA takes arrays of any row count.
    """
    size = swizzle(columns, dtype)
    transforms = (_SWIZZLE(size),) if size >= 32 else ()
    return plgpu.SMEM((rows, size // jnp.dtype(dtype).itemsize), dtype, transforms=transforms)


def strips(rows: int, columns: int, dtype: DTypeLike) -> list[Allocation]:
    """As many as hold `columns`."""
    one = strip(rows, columns, dtype)
    return [one] * (columns // one.shape[1])


def repeated(allocation: Allocation, count: int) -> Allocation:
    """The same with a leading axis."""
    if isinstance(allocation, plgpu.Barrier):
        return plgpu.Barrier(num_arrivals=allocation.num_arrivals, num_barriers=count)
    shape = count, *allocation.shape
    return plgpu.SMEM(shape, allocation.dtype, transforms=allocation.transforms)


def load(ref: Ref, layout: Layout) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: Array) -> None:
    if DECLARES_SLOW_STORES:
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def prefetch(source: Ref) -> None:
    """Brings it into L2. A box that is too large would compile, and then abort the launch."""
    most = TMA_MOST_ELEMENTS
    spans = ([pl.ds(at, min(most, n - at)) for at in range(0, n, most)] for n in source.shape)
    for box in itertools.product(*spans):
        plgpu.async_prefetch(source.at[box])


def vector_layout(width: int, most_together: int = 4) -> Layout:
    """Spreads a vector over all threads if they divide it. Otherwise every warp has a copy."""
    if width % THREADS:
        return BY_COLUMN
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, most_together))


def load_vector(ref: Ref) -> Array:
    return load(ref, vector_layout(ref.shape[0]))


def iota(shape: tuple[int, ...], axis: int, layout: Layout = TILE) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def full(
    shape: tuple[int, ...], value: float, layout: Layout, dtype: DTypeLike = jnp.float32
) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    """A tile with `vector` along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), TILE)


def through_shared(action: Callable[..., T], *buffers: Allocation) -> T:
    """`action(*refs)`, whose result comes out of shared memory. All warps then meet.

    A reduction across warps writes its scratch with no barrier ahead of it, and that scratch
    reuses these bytes. A fast warp would overwrite what a slow one has yet to load.
    """
    result = pl.run_scoped(action, *buffers)
    plgpu.commit_smem()
    return result


def fetch(*copies: Copy, in_bounds: bool = False) -> None:
    """Returns when the copies have arrived. What lies outside an array arrives as zeros.

    That limits a copy to 256 elements along an axis. A flat one that is `in_bounds` may be longer.
    """
    mode = plgpu.OOBFillMode.PROMISE_IN_BOUNDS if in_bounds else plgpu.OOBFillMode.ZEROS

    def run(barrier: Ref) -> None:
        plgpu.commit_smem()
        for source, target in copies:
            plgpu.copy_gmem_to_smem(source, target, barrier, oob_mode=mode)
        plgpu.barrier_wait(barrier)

    pl.run_scoped(run, plgpu.Barrier(num_arrivals=len(copies)))


def send(*copies: Copy) -> None:
    """Copies from shared to global memory, and waits. What lies outside an array is dropped."""
    plgpu.commit_smem()
    for source, target in copies:
        plgpu.copy_smem_to_gmem(source, target)
    plgpu.wait_smem_to_gmem(0)
