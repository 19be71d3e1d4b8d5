"""`wrap_cache`."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache
from mla_jax.cache.layouts import LAYOUTS, array_rank, array_widths, page_size_of
from mla_jax.cache.page_ends import UNKNOWN_END
from mla_jax.cache.parts import Parts, check_has_keys, check_has_window, check_slot_count, own_scale
from mla_jax.cache.row_formats import (
    FP8_KEYS,
    SCALED_ROW_UNITS,
    OwnScales,
    RowFormat,
    next_dtypes,
    stored_format,
)
from mla_jax.cache.shapes import ArrayShape, check_layout, scaled_row
from mla_jax.models.config import Config, check_config, row_widths
from mla_jax.runtime import checks
from mla_jax.runtime.types import FLOATS, FP8, Scale, Tensor
from pallas_kernels.common.scaled_vectors import ScaledVector

# A V4 layer with only a window is given no arrays, and gets empty ones under this name.
_NO_ENTRIES = "no entries"
# Where other libraries' arrays have an axis for their one head.
_HEAD_AXES = {"rows": (1, 2), "split": (1, 2), "nz": (1,)}


def wrap_cache(
    config: Config,
    *arrays: Tensor,
    layout: str,
    scale: Scale | None = None,
    indexer: Sequence[Tensor] | None = None,
    window_rows: Sequence[Tensor] | None = None,
    tails: Sequence[Tensor] | None = None,
    ends: Tensor | None = None,
    num_layers: int | None = None,
) -> Cache:
    """An engine's own arrays as a `Cache`, with no copy. The first write donates them.

    Args:
      config: the layer whose rows they hold.
      *arrays: each in a dtype of `init_cache` and the shape that `Cache` lists for its layout,
        after an optional leading axis of layers. One of uint8, or of int16 in `"packed"`, holds
        rows of `"fp8_ds_mla"`. A V4 layer with only a window needs none.
      layout: as for `init_cache`.
      scale: likewise, for float8_e4m3fn and int8.
      indexer: the arrays of a sparse model's indexer keys, as `cache.indexer.arrays` has them:
        `[keys]` of floats, or `[codes, scales]` of float8_e4m3fn and float32.
      window_rows: those of `cache.window_rows`, for a V4 layer's whole state.
      tails: those of `cache.tails`, in float32, which a compressed V4 layer needs with its window.
        Pooled indexer keys need theirs too, in the keys' float, or in bfloat16 beside fp8.
      ends: int32 `[window pages]`: `cache.tails.ends`, which must come with the tails. With only a
        window it is `cache.window_rows.ends`, and an engine's own pages need none.
      num_layers: the size of the leading axis. It is needed only where that could be the pages,
        with an axis for the one head: in a stack of single pages, or of pages of one token.

    Returns:
      A `Cache` of those arrays. NumPy arrays are first put on the default device.

    Raises:
      ValueError: `layout`, `scale`, a shape or the number of arrays is wrong; a part is missing, or
        the config has no such part; the leading axis may be layers or pages; an array was donated;
        or there are over 2**31 - 1 slots.
      TypeError: an argument has the wrong type or dtype.
    """
    check_config(config)
    checks.one_of("layout", layout, LAYOUTS)
    parts_given = dict(indexer=indexer, window_rows=window_rows, tails=tails)
    given = _given_arrays(config, arrays, **parts_given, ends=None if ends is None else [ends])
    leading = "arrays" if window_rows is None else "window_rows"
    row_format, first = _format_of(leading, given[leading], layout, config), given[leading][0]
    num_layers = _count_layers(f"{leading}[0]", first.shape, layout, num_layers)

    def adopt(name: str, shapes: list[ArrayShape]) -> tuple[Array, ...]:
        layers = {} if num_layers is None else {"layers": num_layers}
        sizes = [((*layers.values(), *dims.values()), kind) for dims, kind in shapes]
        if name == _NO_ENTRIES:
            return tuple(jnp.zeros(shape, kind) for shape, kind in sizes)
        if name == "ends" and ends is None:
            return tuple(jnp.full(shape, UNKNOWN_END, kind) for shape, kind in sizes)
        if len(given.get(name, ())) != len(shapes):
            raise ValueError(
                f"{name} has {len(given.get(name, ()))} arrays, expected {len(shapes)}"
            )
        for i, (array, (dims, dtype)) in enumerate(zip(given[name], shapes, strict=True)):
            own = name if name == "ends" else f"{name}[{i}]"
            checks.array(own, array, (dtype,), **layers, **dims)
        return tuple(jnp.asarray(a) if isinstance(a, np.ndarray) else a for a in given[name])

    scales = own_scale(scale, row_format, num_layers)
    parts = Parts(config, row_format, layout, num_layers, scales, adopt)
    own_window = None if window_rows is None else _wrap_rows(parts, "window_rows", window_rows)
    if own_window is not None and not config.compress_ratio:
        rows = parts.rows(_NO_ENTRIES, 0, own_window.page_size, first.shape[-2])
    else:
        _format_of("arrays", arrays, layout, config)
        rows = _wrap_rows(parts, "arrays", arrays)
    keys = None
    if indexer is not None:
        check_has_keys("indexer", config, own_window)
        keys = parts.keys(_key_format(indexer), rows)
    return parts.join(rows, keys, own_window)


def _given_arrays(
    config: Config, arrays: Sequence[Tensor], **others: Sequence[Tensor] | None
) -> dict[str, Sequence[Tensor]]:
    given = {"arrays": arrays} | {name: own for name, own in others.items() if own is not None}
    for name, own in given.items():
        if not isinstance(own, list | tuple) or (name == "indexer" and len(own) not in (1, 2)):
            expected = "[keys] or [codes, scales]" if name == "indexer" else "a list of arrays"
            raise TypeError(f"{name} is {checks.describe(own)}, expected {expected}")
        checks.alive(name, own)
    is_compressed = "window_rows" in given and config.compress_ratio
    if "tails" in given and not (is_compressed or ("indexer" in given and config.index_kpool)):
        raise ValueError(
            "tails was given, but only a compressed V4 layer's window has them, and pooled keys"
        )
    if "tails" in given and is_compressed and "ends" not in given:
        raise ValueError("ends is None, but tails were given: pass cache.tails.ends with them")
    if "ends" in given and "window_rows" not in given:
        raise ValueError("ends was given, but only the pages of a V4 layer's window have them")
    if "window_rows" in given:
        check_has_window("window_rows", config)
        if not config.compress_ratio and any(map(np.size, arrays)):
            raise ValueError(
                "arrays were given, but config has only a window: pass window_rows= alone"
            )
    return given


def _count_layers(
    name: str, shape: tuple[int, ...], layout: str, num_layers: int | None
) -> int | None:
    found = shape[0] if len(shape) > array_rank(layout) else None
    if num_layers is not None and checks.count("num_layers", num_layers) != found:
        raise ValueError(f"num_layers is {num_layers}, expected {found}: {name} has shape {shape}")
    head_axes = [axis for axis in _HEAD_AXES.get(layout, ()) if shape[axis] == 1]
    if found and num_layers is None and head_axes:
        without = shape[: head_axes[0]] + shape[head_axes[0] + 1 :]
        raise ValueError(
            f"{name} has shape {shape}, which may be {found} pages with an axis for their one "
            f"head, as FlashMLA's and Ascend's are, or {found} layers. For pages, reshape it to "
            f"{without}, which inside jit copies nothing. For layers, pass num_layers={found}"
        )
    return found


def _format_of(name: str, arrays: Sequence[Tensor], layout: str, config: Config) -> RowFormat:
    if len(arrays) != (count := len(array_widths(layout, row_widths(config)))):
        raise ValueError(f"got {len(arrays)} arrays, expected {count} for {layout=}")
    checks.array(f"{name}[0]", arrays[0], [*next_dtypes(), *SCALED_ROW_UNITS.values()])
    check_layout(layout, stored_format([arrays[0].dtype]))
    for i, array in enumerate(arrays[1:], 1):
        checks.array(f"{name}[{i}]", array, next_dtypes([earlier.dtype for earlier in arrays[:i]]))
    shape, rank = arrays[0].shape, array_rank(layout)
    if len(shape) not in (rank, rank + 1) or 0 in shape:
        raise ValueError(f"{name}[0] has shape {shape}, expected {rank} axes for {layout=}")
    return stored_format([array.dtype for array in arrays])


def _wrap_rows(parts: Parts, name: str, arrays: Sequence[Tensor]) -> Cache:
    shape, config, layout = arrays[0].shape, parts.config, parts.layout
    page_size = page_size_of(layout, shape)
    if parts.row_format.own_scales is OwnScales.BY_TILE:
        row = scaled_row(layout, row_widths(config), config.qk_rope_head_dim)
        if isinstance(row, ScaledVector) and row.pages is not None:
            if shape[-1] != row.width or page_size == 1:
                raise ValueError(
                    f"{name}[0] has shape {shape}, expected [pages, rows, {row.width}]: V4's "
                    "scales follow a page's rows, so view each page, with its padding, as such rows"
                )
            page_size = row.pages.page_size(page_size)
    pages = shape[-array_rank(layout)]
    check_slot_count(f"the slot count of {name}[0]", pages * page_size, parts.num_layers)
    return parts.rows(name, pages, page_size, packing=shape[-2])


def _key_format(arrays: Sequence[Tensor]) -> RowFormat:
    checks.array("indexer[0]", arrays[0], FLOATS if len(arrays) == 1 else (FP8,))
    return stored_format([arrays[0].dtype]) if len(arrays) == 1 else FP8_KEYS
