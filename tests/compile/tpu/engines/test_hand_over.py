"""Our preprocess ahead of the engines' kernels, through the TPU compiler. Nothing runs."""

import functools

import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.tools.bench.tpu_compiler import compile_for, kernels, other_ops
from pallas_kernels.common.records import nbytes
from tests.chips import largest_array
from tests.integration.engines.test_hand_over import LAYOUTS, attend, rows_for
from tests.shapes import V3, cache_shapes, spec, weight_shapes
from tests.support import BF16, F32, FP8, changed


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
@pytest.mark.parametrize("engine", LAYOUTS)
def test_their_kernel_follows_ours_with_no_copy_of_the_cache(engine, dtype):
    (scale, options), table = rows_for(dtype), spec((128, 64), F32)
    (array,) = cache_shapes(V3, dtype=dtype, **LAYOUTS[engine]).arrays
    preprocess = functools.partial(mla.mla_preprocess, **options)

    def step(array, x, weights, cos, sin, *batch):
        return attend(engine, preprocess(x, weights, cos, sin), array, *batch, scale, kernel=True)

    weights = weight_shapes(changed(V3, num_attention_heads=16), "int8")
    batch = [spec(shape, jnp.int32) for shape in ((16, 32), (16,), (17,))]
    arguments = array, spec((128, 7168), BF16), weights, table, table, *batch
    chip = "v7x" if engine == "tokamax" else "v6e"  # tokamax's kernel needs v7x
    executable = compile_for(chip, step, *arguments, donate=(0,))
    assert any(op.name.startswith("mla_preprocess") for op in kernels(executable))
    assert len(kernels(executable)) > 1
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(array)
    assert executable.memory_analysis().temp_size_in_bytes < nbytes(array) / 10
    assert all(largest_array(op) < array.size for op in other_ops(executable))
