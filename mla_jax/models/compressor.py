"""The weights with which a V4 layer pools its tokens into entries, and into its indexer's keys.

The two compressors pool the same tokens, each channel on its own. So they are kept as one, whose
channels are an entry's and then a key's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mla_jax.models.config import SELECTING_RATIO, Config, head_width, indexer_shape
from mla_jax.models.indexer import HEAD_WEIGHTS
from mla_jax.models.weights import (
    LayerTensors,
    TensorShapes,
    channel_order,
    in_stored_order,
    without_absent,
)
from mla_jax.quant.projections import float_matrix, map_outputs
from mla_jax.runtime.types import F32
from pallas_kernels.common.operands import Norm, Projection
from pallas_kernels.common.records import record

INDEX_Q = "indexer_q_b_proj"
_VALUES_AND_GATES = "kv_proj", "gate_proj"
FLOAT_MATRICES = (
    *(f"{owner}_{part}" for owner in ("compressor", "indexer") for part in _VALUES_AND_GATES),
    HEAD_WEIGHTS,
)
_ROW_MULTIPLE = 128  # The projection is padded to this, so that wide tiles divide it.


class Pooling(NamedTuple):
    """The sizes of a layer's compressor."""

    ratio: int  # tokens of a group
    groups: int  # that one entry pools: its own, and at ratio 4 the one before it too
    widths: dict[str, int]  # of an entry and of an indexer's key, by their tensors' prefix

    @classmethod
    def of(cls, config: Config) -> "Pooling":
        assert config.compress_ratio
        widths = {"compressor": head_width(config)}
        if (indexer := indexer_shape(config)) is not None:
            widths["indexer"] = indexer[1]
        return cls(
            config.compress_ratio, 2 if config.compress_ratio == SELECTING_RATIO else 1, widths
        )

    @property
    def span(self) -> int:
        """The tokens that one entry pools."""
        return self.groups * self.ratio

    @property
    def channels(self) -> int:
        return sum(self.widths.values())

    @property
    def row_width(self) -> int:
        """A token has values for each group that it is pooled as, the earlier first, then gates."""
        return 2 * self.groups * self.channels


@record
class CompressorWeights:
    # Floats, from x to a token's row, then the indexer's head weights, and then zeros.
    projection: Projection
    position_bias: Array  # float32 [span, channels]: what is added to each pooled token's gates
    entry_norm: Norm
    key_norm: Norm | None


def tensor_shapes(config: Config) -> TensorShapes:
    if not config.compress_ratio:
        return TensorShapes()
    pooling, matrices, norms, tables = Pooling.of(config), {}, {}, {}
    for owner, width in pooling.widths.items():
        for part in _VALUES_AND_GATES:
            matrices[f"{owner}_{part}"] = pooling.groups * width, config.hidden_size
        norms[f"{owner}_kv_norm"] = width
        tables[f"{owner}_position_bias"] = pooling.ratio, pooling.groups * width
    if (indexer := indexer_shape(config)) is not None:
        assert config.q_lora_rank is not None
        matrices[INDEX_Q] = indexer[0] * indexer[1], config.q_lora_rank
        matrices[HEAD_WEIGHTS] = indexer[0], config.hidden_size
    return TensorShapes(matrices, norms, tables)


def collect(config: Config, tensors: LayerTensors) -> CompressorWeights | None:
    if not config.compress_ratio:
        return None
    (matrices, norms, tables), pooling = tensors, Pooling.of(config)
    order = _channel_orders(config)

    def channels(owner: str, group: int) -> np.ndarray:
        return group * pooling.widths[owner] + order[owner]

    parts = [
        (matrices[f"{owner}_{part}"], channels(owner, group))
        for part in _VALUES_AND_GATES
        for group in range(pooling.groups)
        for owner in order
    ]
    if HEAD_WEIGHTS in matrices:
        parts.append((matrices[HEAD_WEIGHTS], np.arange(matrices[HEAD_WEIGHTS].fan_out)))
    biases = [
        [tables[f"{owner}_position_bias"][:, channels(owner, group)] for owner in order]
        for group in range(pooling.groups)
    ]
    return CompressorWeights(
        projection=_joined(parts),
        position_bias=jnp.block(biases),
        entry_norm=jax.tree.map(lambda v: v[:, order["compressor"]], norms["compressor_kv_norm"]),
        key_norm=norms.get("indexer_kv_norm"),
    )


def unpack(config: Config, weights: CompressorWeights) -> LayerTensors:
    """The reverse of `collect`. If one matrix had a bias, all have one now."""
    pooling, matrices, tables = Pooling.of(config), {}, {}
    bias, xp = weights.position_bias, weights.position_bias.__array_namespace__()
    # With the groups side by side, as in the projection's outputs.
    bias = xp.concatenate(xp.split(bias, pooling.groups, axis=-2), axis=-1)

    def take(channels: np.ndarray) -> Projection:
        return map_outputs(lambda axis, a: xp.take(a, channels, axis=axis), weights.projection)

    start, groups = 0, np.arange(pooling.groups)[:, None] * pooling.channels
    for owner, order in _channel_orders(config).items():
        channels = (groups + start + np.argsort(order)).ravel()
        for index, part in enumerate(_VALUES_AND_GATES):
            matrices[f"{owner}_{part}"] = take(index * pooling.row_width // 2 + channels)
        tables[f"{owner}_position_bias"] = xp.take(bias, channels, axis=-1)
        start += len(order)
    if (indexer := indexer_shape(config)) is not None:
        matrices[HEAD_WEIGHTS] = take(pooling.row_width + np.arange(indexer[0]))
    entry_norm = jax.tree.map(lambda v: in_stored_order(config, -1, v), weights.entry_norm)
    norms = {"compressor_kv_norm": entry_norm, "indexer_kv_norm": weights.key_norm}
    return LayerTensors(matrices, without_absent(norms), tables)


def _channel_orders(config: Config) -> dict[str, np.ndarray]:
    """An entry's rope channels go into `config.rope_order`. A key's stay as they are stored."""
    order = {owner: np.arange(width) for owner, width in Pooling.of(config).widths.items()}
    return order | {"compressor": channel_order(config, head_width(config))}


def _joined(parts: list[tuple[Projection, np.ndarray]]) -> Projection:
    """Those rows of each projection, as one of floats."""
    weight = jnp.concatenate([float_matrix(projection)[rows] for projection, rows in parts])
    padding, bias = -len(weight) % _ROW_MULTIPLE, None
    if any(projection.bias is not None for projection, _ in parts):
        biases = [jnp.zeros(len(r), F32) if p.bias is None else p.bias[0, r] for p, r in parts]
        bias = jnp.pad(jnp.concatenate(biases), (0, padding))[None]
    return Projection(jnp.pad(weight, [(0, padding), (0, 0)]), bias=bias)
