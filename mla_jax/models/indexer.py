"""The weights of the indexer with which V3.2, GLM-5 and their kin select their keys."""

from jax import Array

from mla_jax.models.config import Config, indexer_shape, input_width
from mla_jax.models.weights import LayerTensors, TensorShapes
from mla_jax.quant.projections import float_matrix
from pallas_kernels.common.operands import Norm, Projection
from pallas_kernels.common.records import record

# In `make_weights`, each name has "indexer_" where transformers has "indexer.".
PREFIX = "indexer_"
KEY_NORM, HEAD_WEIGHTS = "indexer_k_norm", "indexer_weights_proj"
POOL_GATE, POOL_BIAS = "indexer_index_kpool_compress_gate", "indexer_index_kpool_compress_ape"


@record
class IndexerWeights:
    """Its channels stay in the checkpoint's order, so that its keys are those of other engines."""

    q_up: Projection
    k_down: Projection
    k_norm: Norm  # It is a LayerNorm, so the mean is subtracted first.
    head_weights: Projection  # always floats
    # A pool weighs its keys by a softmax of the sum of these two, for each channel.
    pool_gate: Projection | None = None  # floats
    pool_bias: Array | None = None  # float32 [index_kpool, width]


def tensor_shapes(config: Config) -> TensorShapes:
    """A layer without an indexer has none."""
    if (shape := indexer_shape(config)) is None or config.q_lora_rank is None:
        return TensorShapes()
    (heads, width), hidden, tables = shape, input_width(config), {}
    matrices = {
        "indexer_wq_b": (heads * width, config.q_lora_rank),
        "indexer_wk": (width, hidden),
        HEAD_WEIGHTS: (heads, hidden),
    }
    if config.index_kpool:
        matrices[POOL_GATE], tables[POOL_BIAS] = (width, hidden), (config.index_kpool, width)
    return TensorShapes(matrices, {KEY_NORM: width}, tables)


def collect(tensors: LayerTensors) -> IndexerWeights | None:
    matrices, norms, tables = tensors
    if KEY_NORM not in norms:
        return None
    if POOL_GATE in matrices and matrices[POOL_GATE].bias is not None:
        raise ValueError(f"{POOL_GATE} has a bias, expected none: it would cancel in the softmax")
    return IndexerWeights(
        q_up=matrices["indexer_wq_b"],
        k_down=matrices["indexer_wk"],
        k_norm=norms[KEY_NORM],
        head_weights=matrices[HEAD_WEIGHTS],
        pool_gate=Projection(float_matrix(matrices[POOL_GATE])) if POOL_GATE in matrices else None,
        pool_bias=tables.get(POOL_BIAS),
    )


def unpack(own: IndexerWeights) -> LayerTensors:
    """The reverse of `collect`."""
    matrices = {"indexer_wq_b": own.q_up, "indexer_wk": own.k_down, HEAD_WEIGHTS: own.head_weights}
    if own.pool_gate is None or own.pool_bias is None:
        return LayerTensors(matrices, {KEY_NORM: own.k_norm}, {})
    matrices[POOL_GATE] = own.pool_gate
    return LayerTensors(matrices, {KEY_NORM: own.k_norm}, {POOL_BIAS: own.pool_bias})


def rope_start(config: Config) -> int:
    """The first of the channels that turn, in the indexer's q and keys."""
    return (config.index_head_dim or 0) - config.qk_rope_head_dim if config.indexer_rope_last else 0
