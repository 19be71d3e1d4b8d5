"""The scale that a checkpoint was calibrated with for an 8-bit cache."""

import re
import warnings

import numpy as np

from mla_jax.checkpoint.tensors import Tensor, Tensors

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


def has_kv_scales(tensors: Tensors) -> bool:
    """Whether any layer has one. Only names are read, so no other shard is downloaded."""
    return any(_ROW_SCALE.fullmatch(name.partition("attn.")[2]) for name in tensors.under(""))


def read_kv_scale(tensors: Tensors, attention: str, bits: object) -> float | None:
    """None without one that our caches could use. `bits` are those that it was made for."""
    names = [attention + part for part in tensors.under(attention) if _ROW_SCALE.fullmatch(part)]
    scales = []
    for name in names:
        scales.append(_largest(tensors[name]))
        if fault := _why_unusable(tensors, name, scales[-1], bits):
            warnings.warn(f"{tensors[name]} {fault}, so weights.kv_scale is None", stacklevel=2)
            return None
    return max(scales, default=None)


def _why_unusable(tensors: Tensors, name: str, scale: float, bits: object) -> str | None:
    if bits != 8:
        return f"is for {bits} bits"
    offsets = [name.removesuffix("scale") + kind for kind in ("zero_point", "offset", "bias")]
    if any(tensors[offset].read().any() for offset in offsets if offset in tensors):
        return "comes with an offset"
    return None if 0 < scale < np.inf else f"is {scale}"


def _largest(scale: Tensor) -> float:
    """All heads share the row. A plain vector is no cache's scale, and may well be learned."""
    values = scale.read().astype(np.float32)
    is_by_head = values.ndim > 1 and 0 < len(values) == values.size
    if values.size != 1 and not is_by_head:
        raise ValueError(f"{scale} has shape {scale.shape}, expected one value, or one a head")
    return float(values.max())
