"""Moves values between registers, shared memory and global memory.

TMA and wgmma reach shared memory by another path than loads and stores do. `commit_smem` orders
the two, so it comes before every TMA or wgmma whose buffer the block has touched, or may have
touched in an earlier scope that had the same bytes.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.compat import (
    DECLARES_SLOW_STORES,
    Fragmented,
    Layout,
    Value,
    ir,
    map_registers,
    pl,
    plgpu,
    vector,
)
from pallas_kernels.common.types import Ref, as_ref
from pallas_kernels.gpu.limits import THREADS, TMA_MOST_ELEMENTS

T = TypeVar("T")

TILE = plgpu.Layout.WGMMA
BY_ROW, BY_COLUMN = TILE.reduce(1), TILE.reduce(0)


def smem(shape: tuple[int, ...], dtype: DTypeLike, *transforms: plgpu.Transform) -> Ref:
    return as_ref(plgpu.SMEM(shape, dtype, transforms=transforms))


def barrier(arrivals: int = 1) -> Ref:
    return as_ref(plgpu.Barrier(num_arrivals=arrivals))


def swizzle(width: int, dtype: DTypeLike) -> int:
    """The widest swizzle that divides a row, in bytes."""
    return math.gcd(width * jnp.dtype(dtype).itemsize, 128)


def operand(shape: tuple[int, ...], dtype: DTypeLike, swizzle_bytes: int | None = None) -> Ref:
    """Shared memory as wgmma reads it. Both operands of a product must have one swizzle.

    What TMA copies into it must be whole tiles of 8 rows, or a single shorter one.
    """
    size = swizzle_bytes or swizzle(shape[-1], dtype)
    tiling = plgpu.TilingTransform((8, size // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return smem(shape, dtype, tiling, plgpu.SwizzleTransform(size))  # type: ignore[abstract]


def strip(rows: int, columns: int, dtype: DTypeLike) -> Ref:
    """Shared memory for the widest swizzle that divides `columns`.

    It is just one swizzle wide, so it needs no tiling, and TMA takes arrays of any row count.
    """
    size = swizzle(columns, dtype)
    transforms = (plgpu.SwizzleTransform(size),) if size >= 32 else ()  # type: ignore[abstract]
    return smem((rows, size // jnp.dtype(dtype).itemsize), dtype, *transforms)


def strips(rows: int, columns: int, dtype: DTypeLike) -> list[Ref]:
    """As many as hold `columns`."""
    one = strip(rows, columns, dtype)
    return [one] * (columns // one.shape[1])


def repeated(allocation: Ref, count: int) -> Ref:
    """The same with a leading axis."""
    if isinstance(allocation, plgpu.Barrier):
        return as_ref(plgpu.Barrier(num_arrivals=allocation.num_arrivals, num_barriers=count))
    return smem((count, *allocation.shape), allocation.dtype, *allocation.transforms)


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


def spans(width: int, longest: int) -> Iterator[tuple[int, int]]:
    """Starts and sizes that `vector_layout` can hold."""
    whole = width - width % THREADS
    yield from ((at, min(longest, whole - at)) for at in range(0, whole, longest))
    if width > whole:
        yield whole, width - whole


def by_lines(height: int, columns: int) -> Layout:
    """Neighbouring threads span the columns of such a tile, so a warp reads few cache lines."""
    tiling = plgpu.Tiling(
        ((height, columns), (height // 4, columns), (height * columns // THREADS,))
    )
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def load_vector(ref: Ref) -> Array:
    return load(ref, vector_layout(ref.shape[0]))


def iota(shape: tuple[int, ...], axis: int, layout: Layout = TILE) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def full(
    shape: tuple[int, ...], value: float, layout: Layout, dtype: DTypeLike = jnp.float32
) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def spread(values: Array, shape: tuple[int, ...], axis: int, layout: Layout = TILE) -> Array:
    """A tile with the vector `values` along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, [axis]), layout)


def swap_neighbours(values: Array, layout: Layout, interpret: bool) -> Array:
    """Each even channel with the next. The layout must have the two in one register."""
    if interpret:
        return values.reshape(*values.shape[:-1], -1, 2)[..., ::-1].reshape(values.shape)

    def swap_in(register: Value) -> Value:
        (length,) = ir.VectorType(register.type).shape
        return vector.shuffle(register, register, [i ^ 1 for i in range(length)])

    swapped = plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=swapped)
    def swap(_: object, own: Fragmented) -> Fragmented:
        return map_registers(own, swap_in)

    return swap(values)


def through_shared(action: Callable[..., T], *buffers: Ref) -> T:
    """`action(*refs)`, whose result comes out of shared memory. All warps then meet.

    A reduction across warps writes its scratch with no barrier ahead of it, and that scratch
    reuses these bytes. A fast warp would overwrite what a slow one has yet to load.
    """
    result = pl.run_scoped(action, *buffers)
    plgpu.commit_smem()
    return result


def fetch(source: Ref, target: Ref) -> None:
    """Returns when the copy has arrived. What lies outside an array arrives as zeros.

    That limits a copy to 256 elements along an axis.
    """

    def run(arrived: Ref) -> None:
        plgpu.commit_smem()
        plgpu.copy_gmem_to_smem(source, target, arrived, oob_mode=plgpu.OOBFillMode.ZEROS)
        plgpu.barrier_wait(arrived)

    pl.run_scoped(run, barrier())


def send(source: Ref, target: Ref) -> None:
    """Starts a copy of what the block has stored. What lies outside an array is dropped."""
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(source, target)
