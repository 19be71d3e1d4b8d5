"""Fused preprocess, prolog and cache-update ops for Multi-head Latent Attention."""

from mla_jax import export as _export
from mla_jax.cache.cache import Cache
from mla_jax.cache.create import init_cache
from mla_jax.cache.wrap import wrap_cache
from mla_jax.calibration import cache_scale
from mla_jax.checkpoint.load import load_config, load_layer
from mla_jax.checkpoint.reader import CheckpointReader
from mla_jax.checkpoint.save import save_layers
from mla_jax.checkpoint.stack import load_layers
from mla_jax.layers.attention_layer.op import attention_layer
from mla_jax.layers.attention_layer.result import LayerResult
from mla_jax.layers.plain_attention.op import PlainResult, plain_attention
from mla_jax.models.config import Config
from mla_jax.models.make import make_weights
from mla_jax.models.presets import preset
from mla_jax.models.rope import rope_tables
from mla_jax.models.rope_scaling import RopeScaling
from mla_jax.models.synthetic import random_weights
from mla_jax.models.weights import Weights, quantize_o_proj_input
from mla_jax.ops.compressor.op import compressor
from mla_jax.ops.copy_pages.op import copy_pages
from mla_jax.ops.expand_kv.op import expand_kv
from mla_jax.ops.export_pages.op import export_pages
from mla_jax.ops.import_pages.op import import_pages
from mla_jax.ops.indexer.op import IndexerResult, indexer
from mla_jax.ops.merge_attention.op import merge_attention
from mla_jax.ops.mla_preprocess.op import mla_preprocess
from mla_jax.ops.mla_preprocess.result import PreprocessResult
from mla_jax.ops.mla_prolog.op import PrologResult, mla_prolog
from mla_jax.ops.paged_attention.op import AttentionResult, paged_attention
from mla_jax.ops.prepare_batch.op import prepare_batch
from mla_jax.ops.prepare_batch.prepared import PreparedBatch
from mla_jax.ops.project_out.op import project_out
from mla_jax.ops.quant_matmul.op import quant_matmul
from mla_jax.ops.read_cache.op import read_cache
from mla_jax.ops.reshape_and_cache.op import reshape_and_cache
from mla_jax.ops.top_k.op import top_k
from mla_jax.ops.write_cache.op import write_cache
from mla_jax.parallel import Parallel
from mla_jax.quant.quantize import quantize
from mla_jax.runtime.explain import Choice, explain
from mla_jax.tuning.autotune import autotune
from mla_jax.tuning.files import load_tuning
from pallas_kernels.common.operands import Projection

__version__ = "0.2.0"

_export.register_records()

__all__ = [
    "AttentionResult",
    "Cache",
    "CheckpointReader",
    "Choice",
    "Config",
    "IndexerResult",
    "LayerResult",
    "Parallel",
    "PlainResult",
    "PreparedBatch",
    "PreprocessResult",
    "Projection",
    "PrologResult",
    "RopeScaling",
    "Weights",
    "attention_layer",
    "autotune",
    "cache_scale",
    "compressor",
    "copy_pages",
    "expand_kv",
    "explain",
    "export_pages",
    "import_pages",
    "indexer",
    "init_cache",
    "load_config",
    "load_layer",
    "load_layers",
    "load_tuning",
    "make_weights",
    "merge_attention",
    "mla_preprocess",
    "mla_prolog",
    "paged_attention",
    "plain_attention",
    "prepare_batch",
    "preset",
    "project_out",
    "quant_matmul",
    "quantize",
    "quantize_o_proj_input",
    "random_weights",
    "read_cache",
    "reshape_and_cache",
    "rope_tables",
    "save_layers",
    "top_k",
    "wrap_cache",
    "write_cache",
]
