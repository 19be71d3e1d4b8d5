"""`read_cache`."""

from typing import Annotated

from jax import Array

from mla_jax.cache.cache import (
    Cache,
    cache_arrays,
    field_codecs,
    host_slots,
    row_format_of,
    scale_pages_of,
)
from mla_jax.cache.rows import places_of, to_fields
from mla_jax.ops.read_cache import xla
from mla_jax.ops.read_cache.xla import ReadOperands
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stacking import host_layer, layer_index, nan_unless_it_exists
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import Index, Indices
from pallas_kernels.common.row_codecs import decode

READ_ROWS: Stage[ReadOperands, Array] = Stage(
    name="read_rows", count_tokens=lambda operands: len(operands.slots), xla=xla.read_rows
)


def read_cache(
    cache: Cache,
    slots: Annotated[Indices, "tokens"],
    *,
    layer: Index | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Annotated[Array, "tokens latent"], Annotated[Array, "tokens rope"] | None]:
    """The rows at `slots`, with zeros for skipped ones. It is a gather, and always runs on XLA.

    Args:
      cache: it is not donated.
      slots: int32 `[T]`, with the rules of `write_cache`.
      layer: which layer of a stacked cache; it may be traced.
      implementation: None or `"xla"`.
      interpret: as for the other ops; there is no kernel to interpret.

    Returns:
      `latent`, `[T, latent]`, and `k_rope`, `[T, rope]`, which is None for V4 and an indexer. They
      have the cache's dtype, but 8-bit caches are dequantised to float32.

    Raises:
      ValueError: a shape, `layer` or a slot on the host is wrong; the cache was donated; or a
        kernel is named.
      TypeError: an argument has the wrong type or dtype.
    """
    slots = host_slots(slots, cache)
    checks.alive("cache", cache)
    layer = host_layer(layer, cache.num_layers)
    return _OP(Request(implementation, bool(interpret)), cache=cache, slots=slots, layer=layer)


def _read_cache(
    dispatcher: Dispatcher, cache: Cache, slots: Array, layer: Array | None
) -> tuple[Array, Array | None]:
    slots = checks.indices("slots", slots, tokens=None)
    index = layer_index(layer, cache.num_layers)
    places = places_of(cache_arrays(cache), scale_pages_of(cache), slots)
    rows = [dispatcher.run(READ_ROWS, ReadOperands(*place, index)) for place in places]
    fields = to_fields(cache, rows)
    if row_format_of(cache).is_scaled:
        fields = list(map(decode, fields, field_codecs(cache, index)))
    fields = nan_unless_it_exists(index, fields)
    if len(cache.widths) == 1:
        return fields[0], None
    k_rope = fields[1] if cache.widths[1] else fields[0][:, :0]
    return fields[0], k_rope


_OP = Op(_read_cache)
