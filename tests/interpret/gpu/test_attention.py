"""Both GPU attention kernels with a thread for each warpgroup, so that races between them show."""

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.runtime.stages import use_tilings
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.paged_attention.gpu_plan import Cut, make_plan
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from tests import reference
from tests.batches import assert_attends, assert_layer_matches, filled, queries
from tests.ops.test_indexer import MIXED, assert_scores
from tests.ops.test_selection import chosen
from tests.shapes import V3, batch_shapes, cache_shapes, spec
from tests.support import (
    BF16,
    F16,
    FP8,
    GPU,
    INT8,
    SMALL_V3,
    changed,
    normal,
    small_weights,
    stages_of,
)
from tests.v4 import state_before, v4_config


@pytest.mark.parametrize(
    ("heads", "latent", "dtype", "options", "tiling"),
    [
        (32, 128, BF16, {}, GpuTiling(32, 2, 2)),
        (20, 192, FP8, {"page_size": 16}, GpuTiling(32, 2, 3)),
        (8, 64, F16, {"page_size": 24}, GpuTiling(8, 1, 2)),
        (3, 128, INT8, {"layout": "split"}, GpuTiling(8, 2, 3)),
        (8, 64, FP8, {"page_size": 8}, GpuTiling(8, 1, 2)),
    ],
    ids=["wide", "wide and widened", "narrow", "narrow and widened", "runs of 8 keys"],
)
def test_a_block_walks_whole_split_and_empty_segments(
    in_threads, heads, latent, dtype, options, tiling
):
    config = changed(SMALL_V3, num_attention_heads=heads, kv_lora_rank=latent)
    cache, batch = filled(config, [(1, 70), (1, 0), (2, 769), (1, 3)], dtype, **options)
    with use_tilings({"paged_attention": tiling}):
        assert_attends(queries(config, 6, F16 if dtype == F16 else BF16), cache, batch, GPU)


def test_results_do_not_depend_on_the_order_of_the_blocks(blocks_in_reverse):
    config = changed(SMALL_V3, num_attention_heads=8)
    cache, batch = filled(config, [(1, 400), (3, 129), (5, 300), (1, 3)], BF16)
    with use_tilings({"paged_attention": GpuTiling(8, 2, 7)}):
        assert_attends(queries(config, 11), cache, batch, GPU)


@pytest.mark.parametrize(
    ("heads", "dtype", "tiling"),
    [
        (64, BF16, GpuTiling(64, 1, 3)),
        (64, "fp8_ds_mla", GpuTiling(64, 1, 2)),
        (8, F16, GpuTiling(8, 1, 3)),
        (8, INT8, GpuTiling(8, 1, 2)),
    ],
    ids=["wide", "wide and widened", "narrow", "narrow and widened"],
)
def test_gathered_rows_in_whole_split_and_empty_segments(in_threads, heads, dtype, tiling):
    config = changed(SMALL_V3, num_attention_heads=heads)
    cache, batch = filled(config, [(1, 70), (1, 0), (1, 1200), (1, 3)], dtype)
    q, indices = queries(config, 5, F16 if dtype is F16 else BF16), chosen(batch, 900)
    with use_tilings({"gathered_attention": tiling}):
        assert_attends(q, cache, batch, GPU, indices=indices)


@pytest.mark.parametrize(
    ("heads", "dtype", "page_size", "window", "tiling"),
    [
        (32, BF16, 128, 128, GpuTiling(32, 2, 2)),
        (64, "fp8_ds_mla", 64, 128, GpuTiling(64, 1, 3)),
        (8, BF16, 2, 700, GpuTiling(8, 2, 3)),
    ],
    ids=["wide", "V4's pages", "narrow, by row and split"],
)
def test_a_block_walks_several_windows(in_threads, heads, dtype, page_size, window, tiling):
    config = v4_config(0, num_attention_heads=heads, sliding_window=window)
    sequences = (1, 70), (1, 0), (3, 900), (1, 3)
    cache, (_, *lengths), table = state_before(config, sequences, dtype, window_page_size=page_size)
    slots = reference.locate(7, cache.window_rows, table, *lengths)[1]
    rows = mla.write_cache(cache.window_rows, normal(7, 128), None, slots)
    with use_tilings({"window_attention": tiling}):
        assert_attends((normal(7, heads, 128), None), rows, (table, *lengths), GPU, window=window)


def test_a_huge_window_in_one_part():
    lengths = jnp.full(200, 70, jnp.int32), jnp.arange(201, dtype=jnp.int32)
    plan = make_plan(RaggedMask(*lengths, sliding_window=2**30 - 1), 200, Cut(1, 1))
    dense = make_plan(RaggedMask(*lengths), 200, Cut(1, 1))
    assert (plan.share, plan.first_tokens) == (dense.share, 0)


def test_a_mask_may_leave_a_row_no_key_in_some_parts_or_in_all():
    cache, batch = filled(SMALL_V3, [(5, 1100)])
    indices = np.full((5, 1100), -1, np.int32)
    indices[0, 0], indices[1, 0], indices[3:] = 1090, 0, np.arange(1100)
    with use_tilings({"masked_attention": GpuTiling(8, 4, 9)}):
        assert_attends(queries(SMALL_V3, 5), cache, batch, GPU, indices=indices)


def test_a_group_in_more_parts_than_the_merge_takes_at_once():
    cache, batch = filled(SMALL_V3, [(1, 2900)])
    with use_tilings({"paged_attention": GpuTiling(8, 1, 12)}):
        assert_attends(queries(SMALL_V3, 1), cache, batch, GPU)


def test_a_producer_feeds_two_consumers_over_two_pieces(in_threads):
    config = changed(SMALL_V3, num_attention_heads=1, v_head_dim=48)
    cache, batch = filled(config, [(3, 5), (70, 940), (2, 2)], with_new=False)
    x, weights = normal(76, 256), small_weights(config, None)
    assert_layer_matches(x, weights, cache, batch, GPU, 8e-3, form="expanded", expanded=range(3))


@pytest.mark.parametrize(
    ("heads", "tokens", "block_heads", "block_q"),
    [(128, 64, 64, 1), (32, 64, 32, 1), (20, 64, 24, 1), (16, 128, 16, 2), (16, 4096, 16, 4)],
)
def test_few_rows_take_the_narrow_form(heads, tokens, block_heads, block_q):
    q = spec((tokens, heads, 512), BF16), spec((tokens, heads, 64), BF16)
    arguments = *q, cache_shapes(V3, "rows"), *batch_shapes(64, 32)
    tiling = stages_of(mla.paged_attention, *arguments, sm_scale=1, **GPU)["paged_attention"].tiling
    assert tiling == GpuTiling(block_heads, block_q, 132 // -(-heads // block_heads))


def test_scores_do_not_depend_on_the_order_of_a_gpus_blocks(blocks_in_reverse):
    assert_scores(64, 128, BF16, 128, MIXED, {"implementation": "gpu", "interpret": True})
