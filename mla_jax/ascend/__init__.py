"""The Ascend operators, with their own arguments and layouts, on the same kernels."""

from mla_jax.ascend.npu_prolog.calls import npu_mla_prolog, npu_mla_prolog_v2, npu_mla_prolog_v3
from mla_jax.ascend.npu_prolog.step import npu_prolog_prepared
from mla_jax.ascend.npu_prolog.weights import prepare_npu_prolog
from mla_jax.ascend.prepared import preprocess_prepared
from mla_jax.ascend.preprocess import mla_preprocess, npu_mla_preprocess
from mla_jax.ascend.prolog import mla_prolog_quant, mla_prolog_v4, prepare_prolog
from mla_jax.ascend.weights import prepare_preprocess

__all__ = [
    "mla_preprocess",
    "mla_prolog_quant",
    "mla_prolog_v4",
    "npu_mla_preprocess",
    "npu_mla_prolog",
    "npu_mla_prolog_v2",
    "npu_mla_prolog_v3",
    "npu_prolog_prepared",
    "prepare_npu_prolog",
    "prepare_preprocess",
    "prepare_prolog",
    "preprocess_prepared",
]
