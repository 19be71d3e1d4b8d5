"""The op that most of these tests tune, and its contenders."""

import functools

import mla_jax as mla
from mla_jax.runtime import winners
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling
from tests.support import BF16, normal

DEFAULT, OTHER = TpuTiling(8, 256, 1), TpuTiling(8, 128, 1)
XLA = None


def forget():
    winners._in_use.set_global(winners._Table({}))


@functools.cache
def matmul(tokens=8, dtype=BF16, quant="int8"):
    return normal(tokens, 128, dtype=dtype), mla.quantize(normal(256, 128), quant)


def tune(*arguments, **options):
    return mla.autotune(mla.quant_matmul, *(arguments or matmul()), **options)


def choice(*arguments, **options):
    (stage,) = mla.explain(mla.quant_matmul, *(arguments or matmul()), **options).stages
    return stage.tiling, stage.is_tuned
