"""Reads the shapes in which the operators' callers pass RoPE tables and NZ caches."""

from collections.abc import Sequence
from typing import TypeVar, cast

from mla_jax.cache.layouts import nz_block
from mla_jax.runtime import checks
from mla_jax.runtime.types import Tensor

Table = TypeVar("Table", bound=Tensor)


def flat_table(name: str, table: Table) -> Table:
    """`[T, rope]`, from that or from `[T, 1, 1, rope]`, which broadcasts over heads."""
    checks.array(name, table)
    if table.ndim < 2 or any(size != 1 for size in table.shape[1:-1]):
        raise ValueError(
            f"{name} has shape {table.shape}, expected [tokens, rope] or [tokens, 1, 1, rope]"
        )
    return cast(Table, table.reshape(len(table), table.shape[-1]))


def nz_block_size(caches: Sequence[tuple[str, Tensor, int]]) -> int:
    """The block size that every `(name, cache, width)` shows. It decides where each byte goes."""
    sizes: set[int] = set()
    for name, cache, width in caches:
        shown = _block_sizes(cache, width)
        if sizes:
            shown &= sizes
        if not shown:
            size, c0 = max(sizes) if sizes else "block_size", nz_block(cache.dtype)
            what = f"{caches[0][0]}'s" if sizes else "its"
            raise ValueError(
                f"{name} has shape {cache.shape}, which does not show {what} block size: expected "
                f"[blocks, {width // c0}, {size}, {c0}] or [blocks, {size}, 1, {width}]"
            )
        sizes = shown
    return max(sizes)  # Two remain only if each row is one chunk, which any size places alike.


def _block_sizes(cache: Tensor, width: int) -> set[int]:
    """Axes that merely multiply to a row, such as `[..., 16, 32]` for 512, show none."""
    shape, c0, sizes = cache.shape, nz_block(cache.dtype), set()
    has_chunks = cache.ndim == 4 or (cache.ndim == 5 and shape[1:3] == (1, width // c0))
    if has_chunks and shape[-1] == c0:
        sizes.add(shape[-2])
    if shape[2:] in ((width,), (1, width)):
        sizes.add(shape[1])
    return sizes
