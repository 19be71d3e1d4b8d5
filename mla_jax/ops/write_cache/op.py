"""`write_cache`."""

import dataclasses
from typing import Annotated

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.cache import Cache, cache_arrays, field_codecs, host_slots, scale_pages_of
from mla_jax.cache.page_ends import forget_ends
from mla_jax.cache.rows import places_of, to_rows
from mla_jax.ops.write_cache import xla
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stacking import host_layer, layer_index
from mla_jax.runtime.stages import Dispatcher, Request, Stage
from mla_jax.runtime.types import FLOATS, Index, Indices, Tensor
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.row_codecs import encode
from pallas_kernels.write_cache import entry
from pallas_kernels.write_cache.gpu_tiling import GpuTiling
from pallas_kernels.write_cache.operands import WriteOperands
from pallas_kernels.write_cache.tpu_tiling import TpuTiling

WRITE_ROWS: Stage[WriteOperands, Array] = Stage(
    name="write_rows",
    count_tokens=lambda operands: len(operands.rows),
    xla=xla.write_rows,
    kernel=entry.write_rows,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
    copy_warning=xla.copy_warning,
)
WRITE_SCALES: Stage[WriteOperands, Array] = Stage(
    name="write_scales",
    count_tokens=WRITE_ROWS.count_tokens,
    xla=xla.write_rows,
    left_to_xla=dict.fromkeys(("tpu", "gpu"), "it is a scatter of a few bytes a token"),
)


def write_cache(
    cache: Cache,
    latent: Annotated[Tensor, "tokens latent"],
    k_rope: Annotated[Tensor, "tokens rope"] | None,
    slots: Annotated[Indices, "tokens"],
    *,
    layer: Index | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> Cache:
    """Writes one row for each token, in place. `cache` is donated: use the one returned.

    In a sparse model's cache, the tokens' indexer keys become NaN until they are written too.

    Args:
      cache: from `init_cache` or `wrap_cache`, or the `indexer` or `window_rows` of one.
      latent: floats `[T, latent]`, cast or quantised to the cache's dtype.
      k_rope: floats `[T, rope]`; None for V4 and an indexer. Where rope is 0, either will do.
      slots: int32 `[T]`, each `page * page_size + offset`. Negative slots are skipped, and of
        equal slots the last wins. Too-large slots raise if they are on the host, and are
        skipped otherwise.
      layer: which layer of a stacked cache; it may be traced.
      implementation: None for the best that can run, `"xla"`, `"tpu"` or `"gpu"`.
      interpret: run the named kernel in its interpreter, on the CPU.

    Returns:
      The cache with the new rows, in the shapes that it had.

    Raises:
      ValueError: a shape, `layer` or a slot on the host is wrong; `k_rope` is given for rows of one
        vector; the cache cannot be donated; or the named kernel cannot run.
      TypeError: an argument has the wrong type or dtype.
    """
    return _OP(
        Request(implementation, bool(interpret)),
        cache=cache,
        latent=latent,
        k_rope=k_rope,
        slots=host_slots(slots, cache),
        layer=host_layer(layer, cache.num_layers),
    )


def _write_cache(
    dispatcher: Dispatcher,
    cache: Cache,
    latent: Array,
    k_rope: Array | None,
    slots: Array,
    layer: Array | None,
) -> Cache:
    checks.array("latent", latent, FLOATS, tokens=None, latent=cache.widths[0])
    if len(cache.widths) == 1:
        if k_rope is not None:
            raise ValueError("k_rope was given, but cache holds one vector a token: pass None")
    elif cache.widths[1] or k_rope is not None:
        checks.array("k_rope", k_rope, FLOATS, tokens=len(latent), rope=cache.widths[1])
    slots = checks.indices("slots", slots, tokens=len(latent))
    index = layer_index(layer, cache.num_layers)
    values = (latent,) if k_rope is None or not k_rope.shape[1] else (latent, k_rope)
    fields = tuple(map(encode, values, field_codecs(cache, index)))
    cache = write_fields(dispatcher, cache, fields, slots, index)
    return outdate_the_rest(dispatcher, cache, slots, index)


def outdate_the_rest(
    dispatcher: Dispatcher, cache: Cache, slots: Array, layer: LayerIndex | None
) -> Cache:
    """After a write of rows alone, what else is kept for those slots is another token's."""
    if cache.ends is not None:
        cache = forget_ends(cache, slots, layer)
    if cache.indexer is None:
        return cache
    # A selection that meets NaN keys gives NaN. Of fp8 keys, the scales are enough.
    *codes, last = cache_arrays(cache.indexer)
    nan = jnp.full((len(slots), last.width), jnp.nan, last.array.dtype)
    stage = WRITE_SCALES if codes else WRITE_ROWS
    written = dispatcher.run(stage, WriteOperands(last, nan, slots, layer))
    keys = dataclasses.replace(cache.indexer, arrays=(*cache.indexer.arrays[:-1], written))
    return dataclasses.replace(cache, indexer=keys)


def write_fields(
    dispatcher: Dispatcher,
    cache: Cache,
    fields: tuple[Array, ...],
    slots: Array,
    layer: LayerIndex | None,
) -> Cache:
    """Writes the fields of each row, which are already encoded. Each array is a stage."""
    if (pages := scale_pages_of(cache)) is not None:
        (whole,), (rows, scales) = cache_arrays(cache), to_rows(cache, fields)
        place, _ = places_of([whole], pages, slots)
        array = dispatcher.run(WRITE_ROWS, WriteOperands(whole, rows, place.slots, layer))
        _, place = places_of([dataclasses.replace(whole, array=array)], pages, slots)
        array = dispatcher.run(WRITE_SCALES, WriteOperands(place.array, scales, place.slots, layer))
        return dataclasses.replace(cache, arrays=(array.reshape(whole.array.shape),))
    arrays = []
    for own, rows in zip(cache_arrays(cache), to_rows(cache, fields), strict=True):
        stage = WRITE_ROWS if own.channel_axes else WRITE_SCALES
        arrays.append(dispatcher.run(stage, WriteOperands(own, rows, slots, layer)))
    return dataclasses.replace(cache, arrays=tuple(arrays))


_OP = Op(_write_cache, donated=("cache",))
