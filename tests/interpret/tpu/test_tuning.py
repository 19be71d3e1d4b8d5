"""`autotune`, with the TPU's kernels."""

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from pallas_kernels.write_cache import tpu as write_kernel
from tests.batches import filled
from tests.support import (
    BF16,
    INTERPRETED,
    SLOW,
    SMALL_V3,
    SMALL_V32,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    on_host,
    small_weights,
    used_cache,
)
from tests.unit.tuning.small_matmul import DEFAULT, OTHER, XLA, choice, tune
from tests.unit.tuning.test_autotune import ONE_HEAD
from tests.v4 import state_before, v4_config

pytestmark = pytest.mark.usefixtures("no_winners")


def test_it_runs_on_the_real_clock():
    (contest,) = tune(**INTERPRETED).contests
    assert set(contest.times) == {XLA, DEFAULT, OTHER} and not contest.dropped
    assert choice(**INTERPRETED) == (contest.winner.tiling, True)


def test_one_wrong_bit_in_a_write_is_found(monkeypatch, times):
    kernel = write_kernel.write_rows

    def spoilt(operands, tiling, device):
        array = kernel(operands, tiling, device)
        if tiling.unit_rows == 1:
            return array
        bits = jax.lax.bitcast_convert_type(array, jnp.uint16)
        return jax.lax.bitcast_convert_type(bits ^ jnp.zeros_like(bits).at[1, 0, 0].set(1), BF16)

    monkeypatch.setattr(write_kernel, "write_rows", spoilt)
    cache, before = used_cache(SMALL_V3, 2, layout="packed")
    rows = normal(2, 128), normal(2, 32)
    (contest,) = mla.autotune(mla.write_cache, cache, *rows, [5, 9], **INTERPRETED).contests
    assert list(contest.dropped.values()) == ["it writes other bytes than XLA"]
    assert contest.winner.tiling.unit_rows == 1
    assert_same_bytes(cache, before)


def test_no_kernel_of_a_selection_is_dropped(times):
    cache, batch = filled(SMALL_V32, [(1, 200)], "fp8_ds_mla", with_new=False, layout="packed")
    arguments = normal(1, 256), normal(1, 128), small_weights(SMALL_V32), cache, *batch
    tuned = mla.autotune(mla.indexer, *arguments, **INTERPRETED)
    assert {"index_scores", "top_k"} <= {contest.key.stage for contest in tuned.contests}
    assert not any(contest.dropped for contest in tuned.contests)


def test_a_layer_tunes_each_stage(times, few_candidates):
    cache, batch = filled(ONE_HEAD, [(2, 5)], layout="packed", with_new=False)
    arguments = normal(2, 256), small_weights(ONE_HEAD), cache, *(b.tolist() for b in batch)
    before = on_host(cache)
    fused = mla.explain(mla.attention_layer, *arguments, **INTERPRETED).stages[0].tiling
    times[changed(fused, fuses_write=False)] = 0.5
    tuned = mla.autotune(mla.attention_layer, *arguments, **INTERPRETED)
    assert "dropped" not in str(tuned)
    assert_same_bytes(cache, before)
    stages = mla.explain(mla.attention_layer, *arguments, **INTERPRETED).stages
    names = ["mla_preprocess", "write_rows", "paged_attention", "project_values", "quant_matmul"]
    assert [(stage.name, stage.is_tuned) for stage in stages] == [(name, True) for name in names]


@SLOW
@pytest.mark.parametrize(("ratio", "dtype"), [(0, BF16), (4, "fp8_ds_mla")], ids=str)
def test_no_kernel_of_a_v4_layer_is_dropped(times, few_candidates, ratio, dtype):
    config = v4_config(ratio)
    cache, batch, table = state_before(config, [(1, 200)], dtype, layout="packed")
    arguments = normal(1, 256), small_weights(config), cache, *batch
    tuned = mla.autotune(mla.attention_layer, *arguments, window_table=table, **INTERPRETED)
    assert {"mla_prolog", "window_attention"} <= {contest.key.stage for contest in tuned.contests}
    assert [contest.dropped for contest in tuned.contests if contest.dropped] == []


def test_a_write_that_stays_fused_is_not_timed(times, few_candidates):
    x, cos, sin = inputs(ONE_HEAD, 2)
    cache = mla.init_cache(ONE_HEAD, 1, layout="packed")
    arguments = x, small_weights(ONE_HEAD), cos, sin, cache, range(2)
    tuned = mla.autotune(mla.mla_preprocess, *arguments, **INTERPRETED)
    assert "write_rows (tpu interpreter)\n  not timed" in str(tuned)
    assert [key.stage for key in tuned.entries()] == ["mla_preprocess"]

    def is_tuned(cache):
        arguments = x, small_weights(ONE_HEAD), cos, sin, cache, range(2)
        return mla.explain(mla.mla_preprocess, *arguments, **INTERPRETED).stages[0].is_tuned

    # The winner holds for any number of pages, but for no other size of page.
    assert is_tuned(mla.init_cache(ONE_HEAD, 9, layout="packed"))
    assert not is_tuned(mla.init_cache(ONE_HEAD, 1, 64, layout="packed"))
