"""Whether a cache can take a part."""

import jax
import numpy as np

from mla_jax.cache.cache import Cache, row_format_of
from mla_jax.cache.row_formats import FP8_KEYS, ROW_FORMATS
from mla_jax.ops.pages.lists import PageLists
from mla_jax.runtime import checks
from mla_jax.runtime.types import Tensor

_FORMAT_NAMES = {row_format: name for name, row_format in ROW_FORMATS.items()}
_FORMAT_NAMES[FP8_KEYS] = "float8_e4m3fn"


def count_targets(part: Cache, cache: Cache) -> int:
    """The pages of `cache` that the part's own rows take."""
    return -(-part.num_pages * part.page_size // cache.page_size)


def check_part(cache: Cache, part: Cache, lists: PageLists) -> None:
    checks.instance("part", part, Cache, "export_pages or wrap_cache")
    checks.alive("part", part)
    ours, theirs = _traits(cache), _traits(part)
    for trait, expected in ours.items():
        if theirs[trait] != expected:
            raise ValueError(
                f"part has {trait} {theirs[trait]}, expected the cache's {expected}: only the "
                "layout and the sizes of pages may differ"
            )
    _check_scale(cache, part)
    _check_count("pages", lists.pages, cache, part)
    if cache.window_rows and part.window_rows and lists.window_pages is not None:
        _check_count("window_pages", lists.window_pages, cache.window_rows, part.window_rows)
    donated = {id(array) for array in jax.tree.leaves(cache) if array.ndim > 1 and array.size}
    if any(id(array) in donated for array in jax.tree.leaves(part) if checks.is_on_device(array)):
        raise ValueError(
            "part and cache have one array, expected a copy from export_pages: cache is donated"
        )


def _traits(cache: Cache) -> dict[str, object]:
    """All that gives the stored bits their meaning, but for the scale."""
    keys, window, tails = cache.indexer, cache.window_rows, cache.tails
    return {
        "the row format": _format_name(cache),
        "rows of widths": cache.widths,
        "num_layers": cache.num_layers,
        "rope_order": repr(cache.rope_order),
        "LongRoPE's position_limit": cache.position_limit,
        "compress_ratio": cache.compress_ratio,
        "unscaled rope channels": cache.unscaled_channels,
        "indexer keys of": keys and f"{_format_name(keys)}[{keys.widths[0]}]",
        "indexer keys for pools of": keys and keys.compress_ratio,
        "window rows of": window and _format_name(window),
        "tails of widths": tails and tails.widths,
        # Only a whole V4 state has all that it takes to cut such pages anew.
        "ends of pages of": None if cache.ends is None else cache.page_size,
    }


def _format_name(cache: Cache) -> str:
    return _FORMAT_NAMES[row_format_of(cache)]


def _check_scale(cache: Cache, part: Cache) -> None:
    """This waits for both. In a trace, rows with another scale become NaN."""
    if cache.scale is None or checks.is_traced(cache.scale) or checks.is_traced(part.scale):
        return
    ours, theirs = np.asarray(cache.scale), np.asarray(part.scale)
    if not np.array_equal(ours, theirs):
        at = int((ours != theirs).argmax())
        layer = f" in layer {at}" if ours.ndim else ""
        raise ValueError(
            f"part has the scale {theirs.flat[at]!s}{layer}, expected the cache's "
            f"{ours.flat[at]!s}: codes move as they are, so give both caches one scale"
        )


def _check_count(name: str, pages: Tensor, cache: Cache, part: Cache) -> None:
    if pages.shape[0] < (needed := count_targets(part, cache)):
        raise ValueError(
            f"{name} has {pages.shape[0]} pages, expected at least {needed} of {cache.page_size} "
            f"for the part's {part.num_pages} of {part.page_size}. A -1 leaves one out"
        )
