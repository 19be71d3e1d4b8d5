"""Stores a tile through two strips of shared memory, so that one fills while the other leaves."""

import itertools
from collections.abc import Sequence

from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.memory import repeated, store, strip


def staging(rows: int, columns: int, dtype: DTypeLike) -> Ref:
    """For slabs of that size."""
    return repeated(strip(rows, columns, dtype), 2)


def store_slabs(
    strips: Ref,
    target: Ref,
    slabs: Sequence[Array],
    token: Array,
    column: Array | int,
    part: Array | int = 0,
) -> None:
    """Starts to store slabs of tokens into `[tokens, columns]`. Rows past its end are dropped.

    `part` counts the earlier calls since `await_stores`, which all had slabs of these shapes.
    If rows lie just 16 bytes apart, Mosaic copies them as one run, which ends only with the whole
    array. Such a target must not be a part of one.
    """
    _, height, width = strips.shape
    pieces = list(itertools.product(range(len(slabs)), range(0, slabs[0].shape[1], width)))
    for count, (i, at) in enumerate(pieces):
        own = strips.at[lax.rem(part * len(pieces) + count, 2)]
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        store(own, slabs[i][:, at : at + width])
        plgpu.commit_smem()
        rows = pl.ds(token + i * height, height)
        plgpu.copy_smem_to_gmem(own, target.at[rows, pl.ds(column + at, width)])


def await_stores(*, only_reads: bool = False) -> None:
    """With `only_reads`, the strips are free, but global memory may not have the values yet."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=only_reads)
