"""The other models' layers compile for an H100, beyond test_launches.py's decode. Nothing runs."""

import jax
import pytest

import mla_jax as mla
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import compile_, names
from tests.compile.gpu.test_launches import OTHERS
from tests.shapes import batch_shapes, spec, weight_shapes
from tests.support import BF16, SLOW


@SLOW
@pytest.mark.parametrize(
    ("model", "quant", "dtype", "tokens", "kernel"),
    [
        ("A.X-K2", "fp8_block_w8a8", "fp8_ds_mla", 13, "mla_finish"),
        ("A.X-K2", "mxfp8", BF16, 1024, "mla_finish"),
        ("Kimi-K3", "fp8", BF16, 2048, "mla_finish"),
        ("GLM-5.3-Flash", "fp8_block", "fp8_ds_mla", 8, "mla_pool_groups"),
        ("GLM-5.3-Flash", "fp8_block", BF16, 1024, "mla_pool_groups"),
        ("Hy4", "fp8_block", "fp8_ds_mla", 1024, "mla_merge_parts"),
    ],
    ids=str,
)
def test_a_layer_keeps_its_kernels_and_its_cache(model, quant, dtype, tokens, kernel):
    config = OTHERS[model]
    x, weights = spec((tokens, config.hidden_size), BF16), weight_shapes(config, quant)
    cache = jax.eval_shape(lambda: mla.init_cache(config, 16_384, 128, dtype, layout="rows"))
    program = compile_(mla.attention_layer, x, weights, cache, *batch_shapes(8, 256), donate=(2,))
    assert kernel in names(program) and program.aliased_bytes >= nbytes(cache)
    assert program.temporary_bytes < 0.6e6 * max(tokens, 100)
