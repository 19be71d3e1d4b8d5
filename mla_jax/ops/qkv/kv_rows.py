"""Where the kv rows go: into a cache, or back to the caller."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache, cache_arrays, check_rows_fit, field_codecs, row_format_of
from mla_jax.cache.layouts import LAYOUTS, stored_widths
from mla_jax.cache.row_formats import requested_format
from mla_jax.models.config import Config, row_widths
from mla_jax.ops.write_cache.op import write_fields
from mla_jax.runtime import checks
from mla_jax.runtime.stages import Dispatcher
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.qkv.operands import CacheWrite, QkvResults


class KvRows(NamedTuple):
    """How the rows are encoded and, with a cache, where they are written."""

    codecs: tuple[Codec, ...]
    cache: Cache | None = None
    slots: Array | None = None

    @property
    def write(self) -> CacheWrite | None:
        """What a kernel may fuse. Rows with their own scales leave it as float32."""
        cache = self.cache
        if cache is None or self.slots is None or row_format_of(cache).own_scales is not None:
            return None
        return CacheWrite(cache_arrays(cache), self.slots, LAYOUTS[cache.layout].align)


def to_caller(config: Config, dtype: np.dtype, scale: Array | None = None) -> KvRows:
    num_fields = len(stored_widths(row_widths(config)))
    return KvRows(requested_format("kv_dtype", dtype).codecs(num_fields, scale))


def to_cache(
    config: Config, cache: Cache, slots: Array, tokens: int, layer: LayerIndex | None
) -> KvRows:
    check_rows_fit(cache, config)
    if cache.window_rows is not None:
        raise ValueError(
            "cache is a V4 layer's whole state, expected its window: pass cache.window_rows"
        )
    slots = checks.indices("slots", slots, tokens=tokens)
    return KvRows(field_codecs(cache, layer), cache, slots)


def finish_write(
    dispatcher: Dispatcher, rows: KvRows, results: QkvResults, layer: LayerIndex | None
) -> tuple[QkvResults, Cache | None]:
    """If no kernel fused the write, it runs here as a stage. With a cache, no `kv` is left."""
    if rows.cache is None or rows.slots is None:
        return results, None
    if results.cache is not None:
        return results, dataclasses.replace(rows.cache, arrays=results.cache)
    assert results.kv is not None
    cache = write_fields(dispatcher, rows.cache, results.kv, rows.slots, layer)
    return results._replace(kv=None), cache
