"""Where the kv rows go: into a cache, or back to the caller."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from mla_jax.cache.cache import Cache, check_rows_fit, field_codecs
from mla_jax.cache.layouts import stored_widths
from mla_jax.cache.row_formats import requested_format
from mla_jax.cache.rows import write_to
from mla_jax.models.config import Config, row_widths
from mla_jax.ops.write_cache.steps import write_fields
from mla_jax.runtime import checks
from mla_jax.runtime.stages import Dispatcher
from pallas_kernels.common.cache_write import CacheWrite
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.row_codecs import Codec
from pallas_kernels.qkv.operands import QkvOperands, QkvResults


class KvRows(NamedTuple):
    """How the rows are encoded and, with a cache, where they are written."""

    codecs: tuple[Codec, ...]
    cache: Cache | None = None
    write: CacheWrite | None = None

    def written(self, results: QkvResults) -> Cache | None:
        if self.cache is None or results.cache is None:
            return None
        return dataclasses.replace(self.cache, arrays=results.cache)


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
    return KvRows(field_codecs(cache, layer), cache, write_to(cache, slots))


def finish_write(dispatcher: Dispatcher, operands: QkvOperands, results: QkvResults) -> QkvResults:
    """If no kernel fused the write, it runs here as a stage. With a cache, no `kv` is left."""
    if operands.write is None or results.kv is None:
        return results
    arrays = write_fields(dispatcher, operands.write, results.kv, operands.layer)
    return results._replace(kv=None, cache=arrays)
