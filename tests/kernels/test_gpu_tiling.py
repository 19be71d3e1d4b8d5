"""Tilings that small shapes would not reach, in the interpreter."""

import importlib

import jax
import pytest

import mla_jax as mla
from mla_jax import reference
from mla_jax.cli.compare import front_op
from tests.support import (
    HAS_GPU_KERNELS,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_matches_reference,
    changed,
    inputs,
    normal,
    race_expected,
    small_weights,
)

pytestmark = [
    pytest.mark.gpu_kernels,
    pytest.mark.skipif(not HAS_GPU_KERNELS, reason="needs JAX 0.11.2"),
]
GPU = {"implementation": "gpu", "interpret": True}


@pytest.fixture
def patch(monkeypatch):
    """Sets a name in a module of the GPU kernels, for programs that are traced afresh."""
    jax.clear_caches()
    yield lambda module, name, value: monkeypatch.setattr(
        importlib.import_module(f"pallas_kernels.gpu.{module}"), name, value
    )
    jax.clear_caches()


@pytest.mark.parametrize("replay", [True, False], ids=["replayed", "in threads"])
@pytest.mark.parametrize("config", [SMALL_V3, SMALL_V4], ids=["preprocess", "prolog"])
def test_a_cluster_shares_a_head(patch, config, replay):
    """In threads, the race detector sees the cluster's barrier.

    With one head, since the interpreter mixes up the barriers of later clusters.
    """
    patch("launch", "REPLAY_CLUSTERS", replay)
    patch("tiling", "_FEWEST_BYTES", 0)
    patch("tiling", "ENOUGH_BLOCKS", 2)
    config = changed(config, num_attention_heads=1)
    weights, (x, cos, sin) = small_weights(config), inputs(config, 2)
    op = front_op(weights)
    assert "_c2" in str(jax.make_jaxpr(lambda: op(x, weights, cos, sin, **GPU))())
    assert_matches_reference(x, weights, cos, sin, GPU)


def test_a_large_cluster_swaps_over_256_sums(patch):
    patch("tiling", "_FEWEST_BYTES", 0)
    config = changed(SMALL_V4, num_attention_heads=1, head_dim=256)
    weights, (x, cos, sin) = small_weights(config), inputs(config, 40)
    assert "_c8" in str(jax.make_jaxpr(lambda: mla.mla_prolog(x, weights, cos, sin, **GPU))())
    assert_matches_reference(x, weights, cos, sin, GPU)


def test_several_tiles_of_tokens():
    config = changed(SMALL_V3, num_attention_heads=1)
    x, cos, sin = inputs(config, 70)
    assert_matches_reference(x, small_weights(config, "int8_static"), cos, sin, GPU)


@pytest.mark.parametrize("quant", ["int8", "fp8_block", None])
def test_a_long_product_reuses_its_slots(quant):
    x, projection = normal(3, 4224), mla.quantize(normal(16, 4224), quant)
    assert_close(mla.quant_matmul(x, projection, **GPU), reference.quant_matmul(x, projection))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its interpreter reports no race")
def test_the_interpreter_would_notice_a_missing_fence(patch, monkeypatch, capsys):
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state
    from jax.experimental.pallas import mosaic_gpu

    monkeypatch.setattr(mosaic_gpu, "commit_smem", lambda: None)
    with race_expected(capsys):
        mla.quant_matmul(
            normal(3, 64), mla.quantize(normal(16, 64), None), **GPU
        ).block_until_ready()
    reset_gpu_interpret_mode_state()
