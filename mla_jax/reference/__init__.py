"""Each op in plain NumPy, sharing no arithmetic with the implementations that it checks."""

from mla_jax.reference.attention import attention_layer, paged_attention, project_out
from mla_jax.reference.cache import copy_pages, read_cache, reshape_and_cache, write_cache
from mla_jax.reference.front import mla_preprocess, mla_prolog
from mla_jax.reference.linear import quant_matmul

__all__ = [
    "attention_layer",
    "copy_pages",
    "mla_preprocess",
    "mla_prolog",
    "paged_attention",
    "project_out",
    "quant_matmul",
    "read_cache",
    "reshape_and_cache",
    "write_cache",
]
