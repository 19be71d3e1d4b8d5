"""The scale that a checkpoint was calibrated with for an 8-bit cache."""

import re

import numpy as np

from mla_jax.checkpoint.tensors import Tensor, Tensors
from mla_jax.runtime.types import INT8

# All that quantisers store for attention's own operands. ModelOpt and Quark put them under
# projections, and the `fa_` modules are msmodelslim's.
CACHE_TENSOR = re.compile(
    r"(\w+\.)?([qkv]|kv|prob|prob_output)_(scale|zero_point)"
    r"|[kv]_proj\.([kv]_bias|output_scale)"
    r"|fa_[qkv]\.(scale|offset)"
)
# transformers caches the latent as its key and the rope key as its value, so calibration gives each
# a scale. Ours is for both, and has to be the larger.
_ROW_SCALE = re.compile(
    r"(?!indexer|compressor)(\w+\.)?(k|v|kv)_scale|[kv]_proj\.output_scale|fa_k\.scale"
)


def read_kv_scale(
    tensors: Tensors, attention: str, stored_for: np.dtype | None, wanted: np.dtype
) -> float | None:
    """None without one for a cache of the dtype `wanted`. One for another dtype may clip it.

    `stored_for` is the cache's dtype by the checkpoint's settings, which msmodelslim leaves out.
    """
    parts = [part for part in tensors.under(attention) if _ROW_SCALE.fullmatch(part)]
    scales = {attention + part: _largest(tensors[attention + part]) for part in parts}
    if "fa_k.scale" in parts:
        stored_for = INT8
    if stored_for is None or stored_for != wanted:
        return None
    if any(_has_offset(tensors, name) or not 0 < scale < np.inf for name, scale in scales.items()):
        return None
    return max(scales.values(), default=None)


def _has_offset(tensors: Tensors, scale: str) -> bool:
    offsets = [scale.removesuffix("scale") + kind for kind in ("zero_point", "offset", "bias")]
    return any(tensors[offset].read().any() for offset in offsets if offset in tensors)


def _largest(scale: Tensor) -> float:
    """All heads share the row. A plain vector is no cache's scale, and may well be learned."""
    values = scale.read().astype(np.float32)
    is_by_head = values.ndim > 1 and 0 < len(values) == values.size
    if values.size != 1 and not is_by_head:
        raise ValueError(f"{scale} has shape {scale.shape}, expected one value, or one a head")
    return float(values.max())
