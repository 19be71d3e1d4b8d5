"""The result of a layer of either family."""

from typing import Annotated

from jax import Array

from mla_jax.cache.cache import Cache
from pallas_kernels.common.records import record


@record
class LayerResult:
    """What `attention_layer` returns."""

    out: Annotated[Array, "tokens hidden"]
    cache: Cache
    # In a sparse model, the int32 positions that each token attended to: rising, and then -1.
    indices: Annotated[Array, "tokens k"] | None = None
