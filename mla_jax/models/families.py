"""Which family a config belongs to."""

from mla_jax.models.config import V4, Config
from mla_jax.models.mla import MlaWeights
from mla_jax.models.v4 import V4Weights
from mla_jax.models.weights import Weights


def family_of(config: Config) -> type[Weights]:
    return V4Weights if config.model_type == V4 else MlaWeights


def stays_float(matrix: str, config: Config) -> bool:
    """Whatever `quant` says."""
    return matrix in family_of(config).float_matrices(config)
