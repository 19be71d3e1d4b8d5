"""The weights of the indexer with which V3.2 and GLM-5 select their keys."""

from collections.abc import Mapping

from mla_jax.models.config import Config, indexer_shape
from pallas_kernels.common.operands import Norm, Projection
from pallas_kernels.common.records import record

# In `make_weights`, each name has "indexer_" where transformers has "indexer.".
PREFIX = "indexer_"
KEY_NORM, HEAD_WEIGHTS = "indexer_k_norm", "indexer_weights_proj"
KEY_NORM_EPS = 1e-6


@record
class IndexerWeights:
    """Its channels stay in the checkpoint's order, so that its keys are those of other engines."""

    q_up: Projection
    k_down: Projection
    k_norm: Norm  # It is a LayerNorm, so the mean is subtracted first.
    head_weights: Projection  # always floats


def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
    """Each projection's `[out, in]`. A layer without an indexer has none."""
    if (shape := indexer_shape(config)) is None or config.q_lora_rank is None:
        return {}
    heads, width = shape
    return {
        "indexer_wq_b": (heads * width, config.q_lora_rank),
        "indexer_wk": (width, config.hidden_size),
        HEAD_WEIGHTS: (heads, config.hidden_size),
    }


def norm_sizes(config: Config) -> dict[str, int]:
    return {} if (shape := indexer_shape(config)) is None else {KEY_NORM: shape[1]}


def collect(matrices: Mapping[str, Projection], norms: Mapping[str, Norm]) -> IndexerWeights | None:
    if KEY_NORM not in norms:
        return None
    q_up, k_down = matrices["indexer_wq_b"], matrices["indexer_wk"]
    return IndexerWeights(q_up, k_down, norms[KEY_NORM], matrices[HEAD_WEIGHTS])
