"""Every candidate tiling through the real TPU compiler. Nothing runs."""

import functools

import pytest

import mla_jax as mla
from mla_jax.runtime.stages import use_tilings
from mla_jax.tools.bench.tpu_compiler import compile_for, kernels
from tests.shapes import MODELS, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import BF16, SLOW, stages_of, targeting


@SLOW
@pytest.mark.parametrize("tokens", [32, 1024])
@pytest.mark.parametrize(
    "stage", ["mla_preprocess", "paged_attention", "project_values", "quant_matmul"]
)
def test_the_candidates_compile_for_a_tpu(stage, tokens):
    config = MODELS["v3-16-heads"]
    arguments = (
        spec((tokens, 7168), BF16),
        weight_shapes(config, "int8"),
        cache_shapes(config),
        *batch_shapes(32, 32),
    )
    with targeting("TPU v6 lite"):
        candidates = stages_of(mla.attention_layer, *arguments)[stage].candidates
    assert len(candidates) > 1
    for tiling in candidates:
        with use_tilings({stage: tiling}):
            layer = functools.partial(mla.attention_layer, implementation="tpu")
            assert len(kernels(compile_for("v6e", layer, *arguments, donate=(2,)))) >= 4
