import warnings

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from tests.shapes import V3, batch_shapes, cache_shapes, spec, weight_shapes
from tests.support import (
    BF16,
    F16,
    F32,
    HAS_GPU_KERNELS,
    SMALL_V3,
    changed,
    inputs,
    normal,
    small_weights,
    targeting,
)


def explain_preprocess(kind, platform="tpu", config=SMALL_V3, dtype=BF16, **options):
    weights, (x, cos, sin) = small_weights(config), inputs(config, 2, dtype)
    with targeting(kind, platform):
        return mla.explain(mla.mla_preprocess, x, weights, cos, sin, **options)


@pytest.mark.parametrize(
    ("kind", "options", "implementation", "reason"),
    [
        ("TPU v6 lite", {}, "tpu", "TPU v6 lite"),
        ("TPU7x", {}, "tpu", "TPU7x"),
        ("TPU v6 lite", {"implementation": "xla"}, "xla", "asked for"),
        ("TPU v4", {}, "xla", "not TPU v4"),
        ("TPU v6 lite", {"dtype": F16}, "xla", "float16"),
        ("TPU v6 lite", {"config": changed(SMALL_V3, hidden_size=37)}, "xla", "hidden size, 37"),
        (
            "NVIDIA A100",
            {"platform": "gpu"},
            "xla",
            "not NVIDIA A100" if HAS_GPU_KERNELS else "JAX",
        ),
        (
            "NVIDIA H200",
            {"platform": "gpu"},
            *(("gpu", "H200") if HAS_GPU_KERNELS else ("xla", "JAX 0.11.2")),
        ),
        (
            "NVIDIA H100 PCIe",
            {"platform": "gpu", "dtype": F32},
            "xla",
            "float32" if HAS_GPU_KERNELS else "JAX",
        ),
    ],
)
def test_explain(kind, options, implementation, reason):
    choice = explain_preprocess(kind, **options)
    assert choice.implementation == implementation
    assert reason in choice.reason
    assert str(choice).startswith(f"{implementation}: ")


def test_a_named_kernel_never_falls_back():
    with pytest.raises(ValueError, match="cannot run: the hidden size, 37"):
        explain_preprocess("TPU7x", config=changed(SMALL_V3, hidden_size=37), implementation="tpu")


def test_explain_donates_nothing():
    cache = mla.init_cache(SMALL_V3, 1)
    assert (
        mla.explain(mla.write_cache, cache, normal(1, 128), normal(1, 32), [0]).implementation
        == "xla"
    )
    assert not cache.arrays[0].is_deleted()


def test_explain_takes_only_ops():
    with pytest.raises(TypeError, match="op is init_cache, expected an op"):
        mla.explain(mla.init_cache, SMALL_V3, 1)
    with pytest.raises(TypeError, match="op is append, expected an op"):
        mla.explain([].append)


def test_the_default_layout_follows_the_target():
    assert mla.init_cache(SMALL_V3, 1).layout == "rows"
    with targeting("TPU v5 lite"):
        assert jax.eval_shape(lambda: mla.init_cache(SMALL_V3, 1)).layout == "packed"


@pytest.mark.parametrize(
    ("options", "cure"),
    [({"dtype": F16}, "Use bfloat16"), ({"page_size": 64, "layout": "rows"}, "128 tokens a page")],
)
def test_a_write_that_cannot_be_in_place_warns_once(options, cure):
    with targeting("TPU v6 lite"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cache = jax.eval_shape(lambda: mla.init_cache(SMALL_V3, 1152, **options))
        for tokens in (1, 2):
            row = normal(tokens, 128), normal(tokens, 32)
            choice = mla.explain(mla.write_cache, cache, *row, jnp.arange(tokens))
    assert choice.implementation == "xla"
    assert [cure in str(warning.message) for warning in caught] == [True]


def layer_stages(kind, platform, layout, heads=16, **options):
    config = changed(V3, num_attention_heads=heads)
    arguments = (
        spec((8, 7168), BF16),
        weight_shapes(config, "int8"),
        cache_shapes(V3, layout, **options),
    )
    with targeting(kind, platform):
        return mla.explain(mla.attention_layer, *arguments, *batch_shapes(8, 32))


def test_explain_shows_each_stage_with_its_tiling():
    choice = layer_stages("TPU v6 lite", "tpu", "rows")
    names = ["mla_preprocess", "write_rows", "paged_attention", "project_values", "quant_matmul"]
    assert [(stage.name, stage.implementation) for stage in choice.stages] == [
        (name, "tpu") for name in names
    ]
    assert choice.implementation == "tpu" and not choice.stages[0].tiling.fuses_write
    assert str(choice).splitlines()[2].split()[:3] == ["write_rows", "tpu", "TpuTiling(block_m=8,"]
    assert len({stage.tiling for stage in choice.stages}) == 5


def test_a_cache_that_no_kernel_takes_keeps_the_others_and_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for heads in (16, 32):
            choice = layer_stages("TPU7x", "tpu", "rows", heads, page_size=24)
    assert [stage.implementation for stage in choice.stages] == ["tpu", "xla", "xla", "tpu", "tpu"]
    assert [str(warning.message).split()[0] for warning in caught] == [
        "write_rows",
        "paged_attention",
    ]
    assert all("may copy all of the cache" in str(warning.message) for warning in caught)


def test_explain_sees_the_stages_of_a_call_that_has_run():
    arguments = normal(2, 64), mla.quantize(normal(8, 64), None)
    mla.quant_matmul(*arguments)
    for _ in range(2):
        assert [stage.name for stage in mla.explain(mla.quant_matmul, *arguments).stages] == [
            "quant_matmul"
        ]
