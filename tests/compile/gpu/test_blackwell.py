"""Blackwell's kernels through the real compiler, down to SASS. Nothing runs."""

import pytest

import mla_jax as mla
from mla_jax.tools.compare import qkv_op
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import compile_, on_gpu, tensor_ops
from tests.shapes import MODELS, V3, cache_shapes, front_shapes, spec, weight_shapes
from tests.support import BF16, SLOW

TENSOR_OPS = {"int8": "UTCIMMA", "fp8_block_w8a8": "UTCQMMA", "mxfp8": "UTCQMMA"}


@pytest.mark.parametrize(
    ("model", "quant", "tokens", "gpu"),
    [
        ("v3-16-heads", "mxfp8", 32, "b200"),
        *(
            pytest.param(*case, marks=SLOW)
            for case in (
                ("v3", "int8", 1, "b200"),
                ("v3", "fp8_block", 32, "b200"),
                ("v3", "fp8_block_w8a8", 512, "b200"),
                ("v3", "mxfp8", 4096, "b300"),
                ("v4", "mxfp8", 32, "b200"),
                ("v4", "int8", 4096, "b200"),
                ("v4", "fp8_block", 512, "b200"),
            )
        ),
    ],
)
def test_preprocess_and_the_prolog(model, quant, tokens, gpu):
    arguments = front_shapes(MODELS[model], quant, tokens, "rows")
    program = compile_(on_gpu(qkv_op(arguments[1])), *arguments, donate=(4,), gpu=gpu)
    assert program.aliased_bytes >= nbytes(arguments[4])
    assert tensor_ops(program, "mla_down") == {TENSOR_OPS.get(quant, "UTCHMMA")}
    assert any("block_scale" in kernel.ptx for kernel in program.kernels) == (quant == "mxfp8")


@SLOW
@pytest.mark.parametrize(("quant", "tokens"), [("mxfp8", 4096), ("fp8_block", 64)])
def test_the_matmul(quant, tokens):
    arguments = spec((tokens, 16384), BF16), weight_shapes(V3, quant).output
    program = compile_(on_gpu(mla.quant_matmul), *arguments, gpu="b200")
    assert tensor_ops(program, "quant_matmul") == {TENSOR_OPS.get(quant, "UTCHMMA")}


@SLOW
def test_the_write():
    cache, rows = cache_shapes(V3, "rows"), [spec((64, width), BF16) for width in (512, 64)]
    arguments = cache, *rows, spec((64,), "int32")
    program = compile_(on_gpu(mla.write_cache), *arguments, donate=(0,), gpu="b200")
    assert len(program.kernels) == 1 and program.aliased_bytes >= nbytes(cache)
