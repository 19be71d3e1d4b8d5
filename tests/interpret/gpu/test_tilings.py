"""Tilings that small shapes would not reach, in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.runtime.stages import use_tilings
from mla_jax.tools.compare import qkv_op
from pallas_kernels.common.compat import load_mosaic_gpu
from pallas_kernels.common.device import Unsupported, gpu_device
from pallas_kernels.gpu.gemm_planner import side_by_side
from pallas_kernels.gpu.gemm_tiling import LIGHT_EPILOGUE, Gemm, GemmTiling
from pallas_kernels.quant_matmul.gpu_tiling import GpuTiling as MatmulTiling
from pallas_kernels.write_cache.gpu_tiling import GpuTiling as WriteTiling
from tests import reference
from tests.jax_internals import reset_gpu_interpreter
from tests.ops.test_unabsorbed import assert_matches
from tests.shapes import weight_shapes
from tests.support import (
    BF16,
    GPU,
    SLOW,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    race_expected,
    small_weights,
    used_cache,
)


def assert_matches_in_clusters(config, tokens, cluster):
    weights, (x, cos, sin) = small_weights(config), inputs(config, tokens)
    op = qkv_op(weights)
    (stage,) = mla.explain(op, x, weights, cos, sin, **GPU).stages
    block_n = weights.up.projections[0].fan_out // cluster
    heads = changed(stage.tiling.heads, block_n=block_n, side_stages=1)
    with use_tilings({stage.name: changed(stage.tiling, heads=heads)}):
        assert f"_c{cluster}" in str(jax.make_jaxpr(lambda: op(x, weights, cos, sin, **GPU))())
        assert_matches_reference(x, weights, cos, sin, GPU)


@pytest.mark.parametrize(
    "replay", [pytest.param(True, marks=SLOW), False], ids=["replayed", "in threads"]
)
@pytest.mark.parametrize("config", [SMALL_V3, SMALL_V4], ids=["preprocess", "prolog"])
def test_a_cluster_shares_a_head(retrace, monkeypatch, config, replay):
    """In threads, the race detector sees the cluster's barrier.

    With one head, since the interpreter mixes up the barriers of later clusters.
    """
    monkeypatch.setattr("pallas_kernels.gpu.launch.REPLAY_THREADS", replay)
    assert_matches_in_clusters(changed(config, num_attention_heads=1), tokens=2, cluster=2)


def test_a_large_cluster_swaps_over_256_sums():
    config = changed(SMALL_V4, num_attention_heads=1, head_dim=256)
    assert_matches_in_clusters(config, tokens=40, cluster=8)


@pytest.mark.parametrize(
    ("quant", "tokens", "tiling"),
    [
        (None, 264, GemmTiling(128, 32, 64, 3, consumers=2)),
        ("int8", 70, GemmTiling(64, 16, 128, 2, consumers=2)),
        ("fp8", 200, GemmTiling(128, 32, 128, 2, consumers=2)),
        ("fp8_block_w8a8", 66, GemmTiling(64, 32, 128, 2, consumers=2)),
    ],
    ids=["floats", "int8", "fp8", "by block"],
)
def test_a_producer_feeds_two_consumers(in_threads_on_two_sms, quant, tokens, tiling):
    x, projection = normal(tokens, 384), mla.quantize(normal(96, 384), quant, bias=normal(96))
    with use_tilings({"quant_matmul": MatmulTiling(tiling)}):
        assert_close(mla.quant_matmul(x, projection, **GPU), reference.quant_matmul(x, projection))


@pytest.mark.parametrize(
    ("config", "cluster"),
    [
        (SMALL_V3, 1),
        pytest.param(SMALL_V4, 1, marks=SLOW),
        (changed(SMALL_V4, head_dim=512, num_attention_heads=2), 2),
    ],
    ids=["preprocess", "prolog", "prolog in a cluster"],
)
def test_the_heads_with_two_consumers(in_threads_on_two_sms, config, cluster):
    weights, (x, cos, sin) = small_weights(config, None), inputs(config, 72)
    (stage,) = mla.explain(qkv_op(weights), x, weights, cos, sin, **GPU).stages
    assert [tiling.consumers for tiling in (*stage.tiling.down, stage.tiling.heads)] == [2, 2, 2]
    assert stage.tiling.heads.block_n * cluster * config.num_attention_heads == (
        weights.up.projections[0].fan_out
    )
    assert_matches_reference(x, weights, cos, sin, GPU)


def test_two_consumers_are_replayed_as_blocks_of_their_own():
    x, projection = normal(136, 128), mla.quantize(normal(32, 128), None)
    with use_tilings({"quant_matmul": MatmulTiling(GemmTiling(64, 16, 64, 2, consumers=2))}):
        assert_close(mla.quant_matmul(x, projection, **GPU), reference.quant_matmul(x, projection))


def test_tasks_cover_several_bands_of_tiles():
    x, projection = normal(17 * 64 + 8, 32), mla.quantize(normal(16, 32), None)
    with use_tilings({"quant_matmul": MatmulTiling(GemmTiling(64, 8, 64, 1))}):
        assert_close(mla.quant_matmul(x, projection, **GPU), reference.quant_matmul(x, projection))


@pytest.mark.parametrize(
    "quant", ["int8_static", pytest.param("fp8_block", marks=SLOW), "fp8_block_w8a8"]
)
def test_the_down_projections_split_their_inputs(quant):
    config = changed(SMALL_V3, num_attention_heads=1, hidden_size=512)
    weights, (x, cos, sin) = small_weights(config, quant), inputs(config, 3)
    (stage,) = mla.explain(mla.mla_preprocess, x, weights, cos, sin, **GPU).stages
    down = tuple(changed(own, splits=2, block_k=128, stages=2) for own in stage.tiling.down)
    with use_tilings({stage.name: changed(stage.tiling, down=down)}):
        assert_matches_reference(x, weights, cos, sin, GPU)


def test_a_split_may_be_steps_of_one_and_a_half_blocks():
    config = changed(SMALL_V3, num_attention_heads=1, hidden_size=768)
    weights, (x, cos, sin) = small_weights(config, None), inputs(config, 3)
    (stage,) = mla.explain(mla.mla_preprocess, x, weights, cos, sin, **GPU).stages
    down = tuple(changed(own, splits=2, block_k=192, stages=2) for own in stage.tiling.down)
    with use_tilings({stage.name: changed(stage.tiling, down=down)}):
        (forced,) = mla.explain(mla.mla_preprocess, x, weights, cos, sin, **GPU).stages
        assert forced.tiling.down == down
        assert_matches_reference(x, weights, cos, sin, GPU)


@pytest.mark.parametrize("quant", [None, "int8", "fp8_block"])
def test_the_planner_s_splits_pass_the_check_at_every_width(quant):
    """Kimi-Linear's 2,304 inputs are six splits of two steps of 192."""
    device, splits = gpu_device("NVIDIA H100"), set()
    for hidden in range(128, 8192 + 1, 128):
        weight = jax.ShapeDtypeStruct((576, hidden), BF16)
        projection = jax.eval_shape(lambda w: mla.quantize(w, quant), weight)
        gemm = Gemm(projection, jnp.dtype(BF16), LIGHT_EPILOGUE)
        for tokens in (1, 64, 128):
            for (tiling,) in side_by_side([gemm], tokens, device, may_split=True):
                tiling.check(gemm, tokens, 576, device, may_split=True)
                splits.add(tiling.splits)
    assert splits == set(range(1, 9))


def test_sorted_slots_keep_the_rules_of_a_write():
    """The last of equal slots wins, and one that does not exist is skipped."""
    config = changed(SMALL_V3, num_attention_heads=1)
    slots = jnp.array([383, 5, -1, 5, 130, 384, 0, 5, 383])
    weights, (x, cos, sin) = small_weights(config), inputs(config, len(slots))

    def preprocess(sorts_slots):
        arguments = x, weights, cos, sin, used_cache(config)[0], slots
        (stage,) = mla.explain(mla.mla_preprocess, *arguments, **GPU).stages
        with use_tilings({stage.name: changed(stage.tiling, sorts_slots=sorts_slots)}):
            return mla.mla_preprocess(*arguments, **GPU)

    assert_same_bytes(preprocess(sorts_slots=True), preprocess(sorts_slots=False))

    rows, (cache, before) = (normal(9, 128), normal(9, 32)), used_cache(config)
    with use_tilings({"write_rows": WriteTiling(sorts_slots=True)}):
        got = mla.write_cache(cache, *rows, slots, **GPU)
    assert_same_bytes(got, reference.write_cache(before, *rows, np.asarray(slots)))


@pytest.mark.parametrize("sms", [132, 114, 78])
@pytest.mark.parametrize("model", ["deepseek-v3", "deepseek-v2-lite", "glm-4.7-flash", "minicpm3"])
def test_no_int8_tile_has_a_width_that_wgmma_lacks(model, sms):
    """Only ptxas knows this rule: the interpreter and Mosaic take any multiple of 8."""
    widths = {8, 16, 24, 32, *range(48, 257, 16)}
    weights, device = weight_shapes(mla.preset(model), "int8"), gpu_device("NVIDIA H100", sms)
    gemms = [Gemm(projection, BF16, LIGHT_EPILOGUE) for projection in weights.down.projections]
    for tokens in range(64, 1100, 64):
        for plan in side_by_side(gemms, tokens, device, may_split=True):
            assert {tiling.block_n for tiling in plan} <= widths
    with pytest.raises(Unsupported, match="no int8 product 72 columns wide"):
        GemmTiling(64, 72, 128, 2).check(gemms[0], 256, 576, device)


def test_no_tile_is_taller_than_a_decode_s_scales():
    gemm, device = Gemm(mla.quantize(normal(32, 128), "int8"), BF16), gpu_device("NVIDIA H100", 132)
    GemmTiling(128, 32, 128, 1).check(gemm, 65, 32, device)
    with pytest.raises(Unsupported, match="a tile's tokens"):
        GemmTiling(128, 32, 128, 1).check(gemm, 64, 32, device)


def test_several_tiles_of_tokens():
    config = changed(SMALL_V3, num_attention_heads=1)
    x, cos, sin = inputs(config, 70)
    assert_matches_reference(x, small_weights(config, "int8_static"), cos, sin, GPU)


@pytest.mark.parametrize(
    "quant",
    [
        "int8",
        pytest.param("fp8_block", marks=SLOW),
        "fp8_block_w8a8",
        pytest.param(None, marks=SLOW),
    ],
)
def test_a_long_product_reuses_its_slots(quant):
    x, projection = normal(3, 4224), mla.quantize(normal(16, 4224), quant)
    assert_close(mla.quant_matmul(x, projection, **GPU), reference.quant_matmul(x, projection))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its interpreter reports no race")
def test_the_interpreter_would_notice_a_missing_fence(retrace, monkeypatch, capsys):
    monkeypatch.setattr(load_mosaic_gpu(), "commit_smem", lambda: None)
    with race_expected(capsys):
        mla.quant_matmul(
            normal(3, 64), mla.quantize(normal(16, 64), None), **GPU
        ).block_until_ready()
    reset_gpu_interpreter()


@SLOW
def test_a_gpu_producer_feeds_two_consumers(in_threads_on_two_sms):
    weights, (x, cos, sin) = small_weights(quant=None), inputs(SMALL_V3, 72)
    options = dict(absorbed=False, implementation="gpu", interpret=True)
    (stage,) = mla.explain(mla.mla_preprocess, x, weights, cos, sin, **options).stages
    assert stage.tiling.heads.consumers == 2
    assert_matches(mla.mla_preprocess(x, weights, cos, sin, **options), x, weights, cos, sin)
