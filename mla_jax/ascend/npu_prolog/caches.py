"""Where a token's row goes in the operator's caches, in each `cache_mode`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.ascend.npu_prolog.modes import RowMode, WeightMode, check_given
from mla_jax.models.config import Config, row_widths
from mla_jax.runtime import checks
from mla_jax.runtime.types import BF16, INT8, MAX_INT32, Indices, Tensor
from pallas_kernels.common.cache_array import CacheArray
from pallas_kernels.common.clipped_rows import ClippedRow
from pallas_kernels.common.scaled_rows import TILE_CHANNELS

_UNPAGED = {"BSND": 2, "TND": 1}  # the leading axes of x, which the caches then have too
_CACHE_MODES = "PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", *_UNPAGED
_NZ_BYTES = 32  # of a token's channels that lie together


class Stored(NamedTuple):
    """What one of the caches keeps of a token."""

    name: str
    width: int
    dtype: np.dtype


class Paging(NamedTuple):
    cache_mode: str
    pages: int
    page_size: int

    @property
    def is_by_page(self) -> bool:
        """Whether `cache_index` names pages, or else slots."""
        return "BLK" in self.cache_mode

    def view(self, cache: Array) -> CacheArray:
        """An NZ cache has the shape of the others, but its memory is in another order."""
        width = cache.shape[-1]
        if not self.cache_mode.endswith("NZ"):
            return CacheArray(cache.reshape(self.pages, self.page_size, width), (1,))
        block = _NZ_BYTES // cache.dtype.itemsize
        return CacheArray(cache.reshape(self.pages, width // block, self.page_size, block), (2,))


def tiled_row(config: Config, weights: WeightMode) -> ClippedRow:
    latent, rope = row_widths(config)
    if latent % TILE_CHANNELS:
        raise ValueError(
            f"kv_cache_quant_mode is 3, but the latent has {latent} channels, expected a multiple "
            f"of tile_size={TILE_CHANNELS}"
        )
    return ClippedRow(latent, rope, weights.up_dtype)


def stored_fields(config: Config, weights: WeightMode, rows: RowMode) -> list[Stored]:
    if rows is RowMode.BY_TILE:
        return [Stored("kv_cache", tiled_row(config, weights).width, weights.up_dtype)]
    latent, rope = row_widths(config)
    return [
        Stored("kv_cache", latent, BF16 if rows is RowMode.FLOATS else weights.up_dtype),
        Stored("kr_cache", rope, INT8 if rows is RowMode.BY_CHANNEL else BF16),
    ]


def find_paging(
    cache_mode: str, leading: tuple[int, ...], caches: Sequence[Tensor], fields: Sequence[Stored]
) -> Paging:
    """Checks the caches. `leading` is the shape of the tokens."""
    is_one_row = len(fields) == 1
    legal = ("PA_BSND", *_UNPAGED) if is_one_row else _CACHE_MODES
    checks.one_of(
        "cache_mode (for kv_cache_quant_mode=3)" if is_one_row else "cache_mode", cache_mode, legal
    )
    if cache_mode in _UNPAGED:
        if len(leading) != _UNPAGED[cache_mode]:
            axes = "[B, S, hidden]" if cache_mode == "BSND" else "[T, hidden]"
            raise ValueError(
                f"token_x has {len(leading) + 1} axes, expected {axes} for {cache_mode}"
            )
        outer = dict(zip(("sequences", "tokens")[-len(leading) :], leading, strict=True))
        paging = Paging(cache_mode, math.prod(leading[:-1]), leading[-1])
    else:
        checks.array("kv_cache", caches[0], pages=None, page_size=None, heads=1, row=None)
        paging = Paging(cache_mode, *caches[0].shape[:2])
        outer = {"pages": paging.pages, "page_size": paging.page_size}
        if not 0 < paging.pages * paging.page_size <= MAX_INT32:
            raise ValueError(f"kv_cache has shape {caches[0].shape}, expected 1 to 2**31 - 1 rows")
    for cache, (name, width, dtype) in zip(caches, fields, strict=False):
        checks.array(name, cache, (dtype,), **outer, heads=1, row=width)
        if cache_mode.endswith("NZ") and width * dtype.itemsize % _NZ_BYTES:
            raise ValueError(
                f"{name} has rows of {width}, expected a multiple of {_NZ_BYTES} bytes in NZ"
            )
    if is_one_row:
        checks.array("kr_cache (for kv_cache_quant_mode=3)", caches[1], empty=0)
    return paging


def host_index(
    paging: Paging,
    leading: tuple[int, ...],
    cache_index: Indices | None,
    actual_seq_len: Indices | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Checks those two, as far as they are on the host."""
    (cache_mode, pages, page_size), is_flat = paging, len(leading) == 1
    check_given("cache_index", cache_index, cache_mode not in _UNPAGED, cache_mode)
    described = f"{cache_mode} with token_x of {len(leading) + 1} axes"
    check_given("actual_seq_len", actual_seq_len, paging.is_by_page and is_flat, described)
    if cache_index is None:
        return None, None
    limit = pages if paging.is_by_page else pages * page_size
    size = f"kv_cache's {pages} pages of {page_size}"
    index = checks.host_indices("cache_index", cache_index, limit, size)
    if not paging.is_by_page:
        axes = ("sequences", "tokens")[-len(leading) :]
        checks.array("cache_index", index, None, **dict(zip(axes, leading, strict=True)))
        return index, None
    if actual_seq_len is None:
        checks.array("cache_index", index, sequences=leading[0], pages=-(-leading[1] // page_size))
        return index, None
    ends = checks.host_indices("actual_seq_len", actual_seq_len, leading[0] + 1, "the tokens and 1")
    checks.array("actual_seq_len", ends, sequences=None)
    runs = None
    if isinstance(ends, np.ndarray):
        lengths = np.diff(ends, prepend=0)
        if (lengths < 0).any() or lengths.sum() != leading[0]:
            raise ValueError(
                f"actual_seq_len is {ends}, expected running totals that end at token_x's "
                f"{leading[0]} tokens"
            )
        runs = int(np.sum(-(-lengths // page_size)))
    checks.array("cache_index", index, pages=runs)
    return index, ends


def find_slots(
    paging: Paging, leading: tuple[int, ...], cache_index: Array | None, ends: Array | None
) -> Array:
    """A token whose page does not exist gets -1."""
    token, size = jnp.arange(math.prod(leading), dtype=jnp.int32), paging.page_size
    if cache_index is None or token.size == 0:
        return token
    index = checks.indices("cache_index", cache_index).ravel()
    if not paging.is_by_page:
        return index
    if ends is None:
        ends = (jnp.arange(leading[0], dtype=jnp.int32) + 1) * leading[1]
    starts = jnp.pad(checks.indices("actual_seq_len", ends), (1, 0))
    first_runs = jnp.pad(jnp.cumsum(-(-jnp.diff(starts) // size)), (1, 0))
    sequence = jnp.searchsorted(starts[1:], token, side="right", method="compare_all")
    run, offset = jnp.divmod(token - starts[sequence], size)
    page = index.at[first_runs[sequence] + run].get(mode="fill", fill_value=-1)
    exists = (page >= 0) & (page < paging.pages) & (token < starts[-1])
    return jnp.where(exists, page * size + offset, -1)
