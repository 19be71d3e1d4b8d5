"""Every op's NumPy reference, in one place."""

from mla_jax.layers.attention_layer.reference import attention_layer, v4_layer
from mla_jax.ops.compressor.reference import compressor
from mla_jax.ops.copy_pages.reference import copy_pages
from mla_jax.ops.expand_kv.reference import expand_kv
from mla_jax.ops.export_pages.reference import export_pages
from mla_jax.ops.import_pages.reference import import_pages
from mla_jax.ops.indexer.reference import index_scores, indexer
from mla_jax.ops.merge_attention.reference import merge_attention
from mla_jax.ops.mla_preprocess.reference import mla_preprocess
from mla_jax.ops.mla_prolog.reference import mla_prolog
from mla_jax.ops.paged_attention.reference import live_sequences, locate, paged_attention
from mla_jax.ops.prepare_batch.reference import prepare_batch
from mla_jax.ops.project_out.reference import project_out
from mla_jax.ops.quant_matmul.reference import quant_matmul
from mla_jax.ops.read_cache.reference import read_cache
from mla_jax.ops.reshape_and_cache.reference import reshape_and_cache
from mla_jax.ops.top_k.reference import top_k
from mla_jax.ops.write_cache.reference import write_cache

__all__ = [
    "attention_layer",
    "compressor",
    "copy_pages",
    "expand_kv",
    "export_pages",
    "import_pages",
    "index_scores",
    "indexer",
    "live_sequences",
    "locate",
    "merge_attention",
    "mla_preprocess",
    "mla_prolog",
    "paged_attention",
    "prepare_batch",
    "project_out",
    "quant_matmul",
    "read_cache",
    "reshape_and_cache",
    "top_k",
    "v4_layer",
    "write_cache",
]
