"""V4's layers through the real TPU compiler. Nothing runs."""

import functools

import pytest

import mla_jax as mla
from mla_jax.tools.bench.tpu_compiler import compile_for
from mla_jax.tools.cases import RATIOS, flash
from pallas_kernels.common.records import nbytes
from tests.compile.tpu.test_sparse import launches, temporaries
from tests.support import BF16, sampled
from tests.v4 import layer_shapes, one_layer, two_layers

ROWS = "fp8_ds_mla"


@sampled(3, ratio=RATIOS, chip=["v6e", "v7x"], dtype=[BF16, ROWS])
@pytest.mark.parametrize("implementation", ["tpu", None])
def test_a_scan_over_a_decode_of_flash_copies_no_array(ratio, chip, dtype, implementation):
    arguments = layer_shapes(flash(ratio), "fp8_block", dtype, "packed", 64, 64, layers=2)
    model = functools.partial(two_layers, implementation=implementation)
    executable = compile_for(chip, model, *arguments, donate=(2,))
    assert "mla_prolog" in launches(executable)
    assert implementation is None or "mla_attention_window" in launches(executable)
    assert executable.memory_analysis().alias_size_in_bytes >= nbytes(arguments[2])
    assert temporaries(executable) <= 100e6


@sampled(2, chip=["v6e", "v7x"], tokens=[8, 512])
def test_pro_in_int8_has_the_prolog_s_other_variants(chip, tokens):
    """Its indexer takes qr in floats."""
    arguments = layer_shapes(mla.preset("deepseek-v4-pro"), "int8", ROWS, "packed", tokens, 8)
    layer = functools.partial(one_layer, implementation="tpu")
    assert "mla_prolog" in launches(compile_for(chip, layer, *arguments, donate=(2,)))
