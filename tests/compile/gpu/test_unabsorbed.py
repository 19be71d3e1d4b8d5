"""The ops of a prefill without absorption, through the real compiler, for sm_90a. Nothing runs."""

import functools

import pytest

import mla_jax as mla
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import TENSOR_OPS, compile_, tensor_ops
from tests.compile.gpu.test_front import is_widened_ahead, projections
from tests.shapes import NO_ROPE, OTHER_MODELS, V3, front_shapes, spec, weight_shapes
from tests.support import BF16, F32, SLOW, sampled


def assert_front(config, quant, tokens, **options):
    arguments = front_shapes(config, quant, tokens, "rows")
    op = functools.partial(mla.mla_preprocess, absorbed=False, implementation="gpu", **options)
    program = compile_(op, *arguments, donate=(4,))
    # Without rope channels, XLA makes the empty `q_rope`.
    widened = len(projections(arguments[1])) if is_widened_ahead(quant, tokens) else 0
    assert program.launches - widened - (config.qk_rope_head_dim == 0) <= len(program.kernels) <= 4
    assert program.aliased_bytes >= nbytes(arguments[4])
    # With 8-bit inputs, absorption would be the only 16-bit product.
    assert tensor_ops(program, "heads") == {TENSOR_OPS.get(quant, "HGMMA")}
    return program


@sampled(1, quant=["int8", "fp8_block_w8a8", None, "fp8", "fp8_block"], tokens=[1, 32, 4096])
def test_preprocess(quant, tokens):
    program = assert_front(V3, quant, tokens)
    # Nothing as large as q is kept, but for a decode's sums, of up to eight splits.
    split_sums = 8 * tokens * (V3.q_lora_rank + 576) * 4 if tokens <= 32 else 0
    assert program.temporary_bytes < tokens * 128 * 192 * 2 + split_sums


@sampled(1, model=OTHER_MODELS, case=[("int8", 5), ("fp8", 4096), (None, 1025)])
def test_other_models_with_heads_first(model, case):
    assert_front(OTHER_MODELS[model], *case, head_major=True)


@pytest.mark.parametrize(
    ("config", "quant", "tokens"),
    [(V3, "fp8", 300), pytest.param(NO_ROPE, "fp8_block_w8a8", 4096, marks=SLOW)],
    ids=["a producer with room for five stages", "a consumer with half of a head"],
)
def test_fp8_fits_the_registers(config, quant, tokens):
    assert_front(config, quant, tokens)


@pytest.mark.parametrize("tokens", [1, 1024, 4096])
def test_expand_kv_is_two_products_and_nothing_else(tokens):
    program = compile_(mla.expand_kv, spec((tokens, 512), BF16), weight_shapes(V3, "int8"))
    assert (program.launches, program.temporary_bytes) == (2, 0)


@pytest.mark.parametrize(("parts", "tokens", "width"), [(2, 4096, 128), (8, 32, 512)])
def test_the_merge_keeps_no_copy_of_its_parts(parts, tokens, width):
    out, lse = spec((parts, tokens, 128, width), BF16), spec((parts, tokens, 128), F32)
    program = compile_(mla.merge_attention, out, lse)
    assert program.launches <= 2  # The first works out the weights, from `lse` alone.
    assert program.temporary_bytes <= 2 * nbytes(lse)
