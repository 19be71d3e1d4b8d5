"""Preprocess without absorption, through the real TPU compiler. Nothing runs."""

from mla_jax.tools.bench.tpu_compiler import kernels, other_ops
from tests.chips import CHIPS, largest_array
from tests.compile.tpu.test_front import assert_one_lean_launch, compile_front
from tests.shapes import V3, cache_shapes, weight_shapes
from tests.support import sampled


@sampled(4, chip=CHIPS, quant=["int8", "fp8_block", None], tokens=[1, 32, 4096])
def test_preprocess_is_one_launch(chip, quant, tokens):
    cache = cache_shapes(V3)
    options = dict(absorbed=False, implementation="tpu")
    executable = compile_front(chip, weight_shapes(V3, quant), tokens, cache, **options)
    assert_one_lean_launch(executable, tokens, cache)


def test_the_hand_over_to_an_engine():
    options = dict(absorbed=False, head_major=True, implementation="tpu")
    executable = compile_front("v7x", weight_shapes(V3, "int8"), 512, None, **options)
    assert len(kernels(executable)) == 1
    assert all(largest_array(op) <= 512 * 64 for op in other_ops(executable))
