"""Each op in plain NumPy, sharing no arithmetic with the implementations that it checks."""

from mla_jax.reference.cache import read_cache, reshape_and_cache, write_cache
from mla_jax.reference.front import mla_preprocess, mla_prolog
from mla_jax.reference.linear import quant_matmul

__all__ = [
    "mla_preprocess",
    "mla_prolog",
    "quant_matmul",
    "read_cache",
    "reshape_and_cache",
    "write_cache",
]
