"""The reverse of formats.py: a layer's weights on the host, as a checkpoint's tensors."""

from typing import NamedTuple

import numpy as np

from mla_jax.checkpoint.fields import Fields
from mla_jax.checkpoint.model_types import ModelType
from mla_jax.checkpoint.names import BARE_MATRICES, saved_name
from mla_jax.models.weights import Weights, without_absent
from mla_jax.runtime.types import F32, FLOATS, Tensor
from pallas_kernels.common.operands import MX_BLOCK, SCALE_BLOCK, Projection

Parts = dict[str, np.ndarray]


class WrittenLayer(NamedTuple):
    tensors: Parts
    kinds: Fields  # for each module in 8 bits, what its tensors do not show


def written_layer(weights: Weights, layer: int, model: ModelType) -> WrittenLayer:
    matrices, norms, tables = weights.unpack()
    dtypes = [p.weight.dtype for p in matrices.values() if p.weight.dtype in FLOATS]
    written = WrittenLayer({}, {})

    def add_vectors(module: str, **rows: Tensor | None) -> None:
        for part, row in without_absent(rows).items():
            written.tensors[f"{module}.{part}"] = _narrowed(row[0], dtypes)

    for name, projection in matrices.items():
        module = saved_name(name, layer, model)
        if name in BARE_MATRICES:
            written.tensors[module] = np.asarray(projection.weight)
            continue
        parts: Parts = {}
        if projection.weight.dtype not in FLOATS:
            parts, written.kinds[module] = _coding(projection)
        parts["weight"] = np.asarray(projection.weight)
        written.tensors.update({f"{module}.{part}": array for part, array in parts.items()})
        add_vectors(module, bias=projection.bias)
    for name, norm in norms.items():
        add_vectors(saved_name(name, layer, model), weight=norm.gamma, bias=norm.beta)
    for name, table in tables.items():
        written.tensors[saved_name(name, layer, model)] = _narrowed(table, dtypes)
    # safetensors writes an array's memory as it lies.
    return written._replace(
        tensors={n: np.ascontiguousarray(t) for n, t in written.tensors.items()}
    )


def _narrowed(values: Tensor, dtypes: list[np.dtype]) -> np.ndarray:
    """We hold these in float32. They go back to the matrices' dtype if that changes no value."""
    values = np.asarray(values)
    with np.errstate(over="ignore"):
        narrow = values.astype(dtypes[0] if dtypes else F32)
    return narrow if np.array_equal(narrow.astype(F32), values) else values


def _coding(projection: Projection) -> tuple[Parts, Fields]:
    """The tensors beside the codes, and their entry under our key."""
    quantizer = projection.quantizer
    kind: Fields = {"inputs": "floats" if quantizer is None else "dynamic"}
    if projection.block_scale is not None:
        scales = np.asarray(projection.block_scale).T
        if projection.has_microscales:
            return {"weight_scale": scales}, kind | {"block": [1, MX_BLOCK]}
        grid = scales[::SCALE_BLOCK]
        if np.array_equal(grid.repeat(SCALE_BLOCK, axis=0)[: len(scales)], scales):
            return {"weight_scale_inv": grid}, kind | {"block": [SCALE_BLOCK, SCALE_BLOCK]}
        return {"weight_scale_inv": scales}, kind | {"block": [1, SCALE_BLOCK]}
    scales = np.asarray(projection.scale).T
    if quantizer is None or quantizer.affine is None:
        return {"weight_scale": scales}, kind
    input_scale, offset = np.asarray(quantizer.affine).T
    parts = {"weight_scale": _unfolded(scales, input_scale), "input_scale": input_scale}
    if projection.code_bias is not None:
        parts["input_zero_point"] = offset.astype(np.int8)
    return parts, {"inputs": "static"}


def _unfolded(product: np.ndarray, input_scale: np.ndarray) -> np.ndarray:
    """The weights' scales. The loader multiplies by `input_scale` again, and must get `product`."""
    scales = product / input_scale
    for neighbours in (
        np.nextafter(scales, F32.type(np.inf)),
        np.nextafter(scales, -F32.type(np.inf)),
    ):
        scales = np.where(scales * input_scale == product, scales, neighbours)
    return scales
