"""Fused preprocess, prolog and cache-update ops for Multi-head Latent Attention."""

from mla_jax.cache import Cache, init_cache, wrap_cache
from mla_jax.checkpoint.load import load_layer
from mla_jax.checkpoint.stack import load_layers
from mla_jax.config import Config, RopeScaling
from mla_jax.dispatch import explain
from mla_jax.ops.attention import paged_attention
from mla_jax.ops.cache_access import read_cache, write_cache
from mla_jax.ops.copy_pages import copy_pages
from mla_jax.ops.layer import attention_layer
from mla_jax.ops.matmul import quant_matmul
from mla_jax.ops.preprocess import mla_preprocess
from mla_jax.ops.project_out import project_out
from mla_jax.ops.prolog import mla_prolog
from mla_jax.ops.reshape_and_cache import reshape_and_cache
from mla_jax.parallel import Parallel
from mla_jax.presets import preset
from mla_jax.quantization import quantize
from mla_jax.rope import rope_tables
from mla_jax.synthetic import random_weights
from mla_jax.weights import Weights, make_weights

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "Config",
    "Parallel",
    "RopeScaling",
    "Weights",
    "attention_layer",
    "copy_pages",
    "explain",
    "init_cache",
    "load_layer",
    "load_layers",
    "make_weights",
    "mla_preprocess",
    "mla_prolog",
    "paged_attention",
    "preset",
    "project_out",
    "quant_matmul",
    "quantize",
    "random_weights",
    "read_cache",
    "reshape_and_cache",
    "rope_tables",
    "wrap_cache",
    "write_cache",
]
