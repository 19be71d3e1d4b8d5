"""`write_cache`."""

import dataclasses
from typing import Annotated

from jax import Array

from mla_jax.cache.cache import Cache, field_codecs, host_slots
from mla_jax.cache.rows import write_to
from mla_jax.ops.write_cache.steps import finish_rows, outdate_the_rest, write_fields
from mla_jax.runtime import checks
from mla_jax.runtime.op import Op
from mla_jax.runtime.stacking import host_layer, layer_index
from mla_jax.runtime.stages import Dispatcher, Request
from mla_jax.runtime.types import CODES, FLOATS, Index, Indices, Tensor
from pallas_kernels.common.row_codecs import Codec, encode
from pallas_kernels.finish_rows.operands import Rows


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
      latent: floats `[T, latent]`, cast or quantised to the cache's dtype. A cache with a `scale`
        also takes codes of its own dtype and that scale, as `mla_preprocess` gives them with
        `kv_dtype` and `kv_scale`. They are stored as they are.
      k_rope: `[T, rope]`, likewise; None for V4 and an indexer. Where rope is 0, either will do.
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
    index = layer_index(layer, cache.num_layers)
    codecs = field_codecs(cache, index)
    _check_field("latent", latent, codecs[0], tokens=None, latent=cache.widths[0])
    if len(cache.widths) == 1:
        if k_rope is not None:
            raise ValueError("k_rope was given, but cache holds one vector a token: pass None")
    elif cache.widths[1] or k_rope is not None:
        _check_field("k_rope", k_rope, codecs[-1], tokens=len(latent), rope=cache.widths[1])
    write = write_to(cache, checks.indices("slots", slots, tokens=len(latent)))
    values = (latent,) if k_rope is None or not k_rope.shape[1] else (latent, k_rope)
    if write.own_scales is None:
        pairs = zip(values, codecs, strict=True)
        fields = [field if field.dtype in CODES else encode(field, codec) for field, codec in pairs]
        arrays = write_fields(dispatcher, write, fields, index)
    else:
        rows = Rows(values, codecs, write, index, width=cache.widths[0])
        arrays = finish_rows(dispatcher, rows)[0]
    cache = dataclasses.replace(cache, arrays=arrays)
    return outdate_the_rest(dispatcher, cache, write.slots, index)


def _check_field(name: str, field: Array | None, codec: Codec, **dims: int | None) -> None:
    """Codes come with no scale, so only a cache that stores them as they are can take them."""
    checks.array(name, field, (*FLOATS, codec.dtype) if codec.dtype in CODES else FLOATS, **dims)


_OP = Op(_write_cache, donated=("cache",))
