"""V4's layers on a mesh."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from tests.mesh.cases import parallel
from tests.support import (
    BF16,
    F32,
    SLOW,
    assert_same_bytes,
    inputs,
    normal,
    sampled,
    small_weights,
    token_errors,
)
from tests.v4 import v4_config

AXIS_TYPES, ROWS = (AxisType.Auto, AxisType.Explicit), "fp8_ds_mla"
# Four sequences, with 70 rows of x, 8 pages of entries and 2 of the window each.
Q_LENS, PAGES, WINDOW_PAGES = np.array([70, 70, 70, 65]), 32, 8


def config_of(ratio):
    return v4_config(ratio, num_attention_heads=8, o_groups=4)


def batch(step, shares):
    table, window_table = (
        np.arange(n).reshape(4, -1) % (n // shares) for n in (PAGES, WINDOW_PAGES)
    )
    cu_q_lens = np.pad(Q_LENS.reshape(shares, -1).cumsum(1), [(0, 0), (1, 0)])
    return (table, Q_LENS * (step + 1), cu_q_lens), window_table


def two_steps(ops, ratio, dtype=BF16, shares=1, place=lambda value: value, **options):
    config = config_of(ratio)
    weights = place(small_weights(config, "fp8_block"))
    cache = place(
        ops.init_cache(config, PAGES, 8, dtype, layout="packed", window_pages=WINDOW_PAGES)
    )
    for step in range(2):
        (own, table), x = batch(step, shares), normal(280, 256, seed=step)
        result = ops.attention_layer(x, weights, cache, *own, window_table=table, **options)
        cache = result.cache
    return result


def assert_same(got, want):
    np.testing.assert_array_equal(got.indices, want.indices)
    assert token_errors(got.out, want.out).max() < 1e-2


@sampled(2, ratio=[4, 128, 0], axis_type=AXIS_TYPES, dtype=[BF16, ROWS])
def test_the_layer(ratio, axis_type, dtype):
    got = two_steps(parallel(2, 4, axis_type), ratio, dtype, shares=2)
    assert_same(got, two_steps(mla, ratio, dtype))
    assert len(got.cache.window_rows.arrays[0].addressable_shards[0].data) == WINDOW_PAGES // 2


@SLOW
def test_the_layer_in_blocks_of_rows(monkeypatch, retrace):
    want = two_steps(mla, 4)
    jax.clear_caches()
    monkeypatch.setattr("mla_jax.cache.row_blocks._BLOCK_PAIRS", 2**12)
    assert_same(two_steps(parallel(2, 2), 4, shares=2), want)


@sampled(1, ratio=[4, 128, 0], axis_type=AXIS_TYPES[::-1])
def test_sharded_outside_a_shard_map(ratio, axis_type):
    assert_same(two_steps(mla, ratio, place=parallel(1, 4, axis_type).shard), two_steps(mla, ratio))


def test_the_only_collective_is_one_sum():
    ops, ((own, table), config) = parallel(2, 4), (batch(0, 2), config_of(4))
    cache = ops.init_cache(config, PAGES, 8, window_pages=WINDOW_PAGES)
    layer = jax.jit(lambda *arrays: ops.attention_layer(*arrays, *own, window_table=table))
    text = (
        layer.lower(normal(280, 256), ops.shard(small_weights(config)), cache).compile().as_text()
    )
    assert text.count(" all-reduce(") == 1
    assert not any(
        f" {name}(" in text for name in ("all-gather", "all-to-all", "collective-permute")
    )


@SLOW
def test_the_ops_alone():
    def run(ops, shares):
        (own, table), (x, cos, sin) = batch(0, shares), inputs(config, 280, F32)
        cache = ops.init_cache(config, PAGES, 8, F32, window_pages=WINDOW_PAGES)
        front = ops.mla_prolog(x, weights, cos, sin)
        cache = ops.compressor(x, weights, cache, *own, window_table=table)
        selected = ops.indexer(x, front.qr, weights, cache, *own)
        options = dict(sm_scale=0.1, indices=selected.indices, sinks=weights.sinks)
        attended = ops.paged_attention(front.q, None, selected.cache, *own, **options)
        return ops.project_out(attended.out, weights, cos=cos, sin=sin)

    config = config_of(4)
    weights = small_weights(config, None, dtype=F32)
    assert token_errors(run(parallel(2, 2), 2), run(mla, 1)).max() < 1e-5


def test_window_pages_are_copied_within_each_share():
    ops = parallel(2, 1)
    cache = two_steps(ops, 4, shares=2).cache
    cache = ops.copy_pages(cache, [0, 1], [2, 3], in_window=True)
    for array in map(np.asarray, (*cache.window_rows.arrays, *cache.tails.arrays)):
        assert array[[0, 5]].any()
        assert_same_bytes(array[[2, 7]], array[[0, 5]])


def test_more_devices_than_groups_run_the_prolog_and_refuse_the_layer():
    ops, config = parallel(1, 8), config_of(0)
    weights, (x, cos, sin) = small_weights(config, None), inputs(config, 4)
    got, want = (own.mla_prolog(x, weights, cos, sin).q for own in (ops, mla))
    assert token_errors(got, want).max() < 1e-2
    cache = ops.init_cache(config, 0, window_pages=1)
    with pytest.raises(ValueError, match="1 of 8 heads on a device.* a divisor of o_groups=4"):
        ops.attention_layer(x, weights, cache, None, [4], [0, 4], window_table=[[0]])
    assert not cache.window_rows.arrays[0].is_deleted()


def test_a_short_ring_is_refused_before_anything_is_donated():
    ops, ((own, table), config) = parallel(2, 1), (batch(1, 2), config_of(0))
    cache, table[2] = ops.init_cache(config, 0, window_pages=WINDOW_PAGES), 0
    with pytest.raises(ValueError, match=r"window_table\[2\] repeats page 0"):
        ops.attention_layer(
            normal(280, 256), small_weights(config), cache, *own, window_table=table
        )
    assert not cache.window_rows.arrays[0].is_deleted()
