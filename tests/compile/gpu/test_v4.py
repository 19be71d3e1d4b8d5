"""V4's layers through the real compiler, down to SASS for sm_90a. Nothing runs."""

import functools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.tools.cases import flash
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import compile_, names
from tests.shapes import batch_shapes, spec
from tests.support import BF16, F16, SLOW
from tests.v4 import CONTEXT, layer_shapes, one_layer, two_layers

ROWS, PRO = "fp8_ds_mla", mla.preset("deepseek-v4-pro")
EVERY_KIND = {"mla_finish", "mla_attention_window", "quant_matmul"}
OWN = {
    0: set(),
    4: {"mla_pool_groups", "mla_index_scores", "mla_attention_gathered"},
    128: {"mla_pool_groups", "mla_attention"},
}


@pytest.mark.parametrize(
    ("ratio", "dtype", "most_launches", "most_bytes"),
    [
        pytest.param(4, ROWS, 58, 50e6, marks=SLOW),
        pytest.param(0, BF16, 25, 10e6, marks=SLOW),
        pytest.param(0, ROWS, 25, 10e6, marks=SLOW),
        pytest.param(4, BF16, 58, 50e6, marks=SLOW),
        pytest.param(128, BF16, 40, 50e6, marks=SLOW),
        pytest.param(128, ROWS, 40, 50e6, marks=SLOW),
    ],
    ids=str,
)
def test_a_decode_of_flash_copies_no_array(ratio, dtype, most_launches, most_bytes):
    arguments = layer_shapes(flash(ratio), "fp8_block", dtype, "rows", tokens=64, sequences=64)
    program = compile_(one_layer, *arguments, donate=(2,))
    assert names(program) >= EVERY_KIND | OWN[ratio]
    assert program.aliased_bytes >= nbytes(arguments[2])
    assert program.temporary_bytes <= most_bytes and program.launches <= most_launches


@SLOW
@pytest.mark.parametrize(
    ("config", "quant", "dtype", "tokens", "page_tokens"),
    [
        (PRO, "fp8_block", BF16, 61, 256),
        (flash(128, share=8), "int8", BF16, 3, 256),
        (flash(4, share=4), "fp8_block_w8a8", ROWS, 300, 256),
    ],
    ids=["pro", "an eighth", "a quarter"],
)
def test_a_scan_over_other_shapes(config, quant, dtype, tokens, page_tokens):
    options = dict(tokens=tokens, sequences=3, page_tokens=page_tokens, layers=2)
    arguments = layer_shapes(config, quant, dtype, "rows", **options)
    program = compile_(two_layers, *arguments, donate=(2,))
    assert names(program) >= EVERY_KIND | OWN[config.compress_ratio]
    assert program.aliased_bytes >= nbytes(arguments[2]) and program.temporary_bytes < 120e6


@SLOW
@pytest.mark.parametrize("ratio", [4, 128])
def test_a_chunks_temporaries_do_not_grow_with_the_context(ratio):
    def temporaries(context):
        options = dict(tokens=2048, sequences=1, context=context)
        arguments = layer_shapes(flash(ratio), "int8", BF16, "rows", **options)
        return compile_(one_layer, *arguments, donate=(2,)).temporary_bytes

    assert temporaries(8 * CONTEXT) <= temporaries(CONTEXT) + 1e6


@pytest.mark.parametrize(
    ("heads", "dtype", "page_size", "window"),
    [
        (8, ROWS, 64, 128),
        pytest.param(16, F16, 2, 128, marks=SLOW),
        pytest.param(64, BF16, 16, 4096, marks=SLOW),
    ],
    ids=str,
)
def test_a_window_alone(heads, dtype, page_size, window):
    cache = jax.eval_shape(lambda: mla.init_cache(flash(0), 4096, page_size, dtype, layout="rows"))
    op = functools.partial(mla.paged_attention, sm_scale=0.1, window=window, implementation="gpu")
    q = spec((40, heads, 512), F16 if dtype is F16 else jnp.bfloat16)
    program = compile_(op, q, None, cache, *batch_shapes(20, 4096))
    assert names(program) == {"mla_attention_window", "mla_merge_parts"}
