"""`compressor`, and the state that it keeps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from pallas_kernels.common.records import nbytes
from tests import reference
from tests.batches import layout_for
from tests.support import (
    BF16,
    F32,
    FP8,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_TPU,
    SMALL_V3,
    assert_same_bytes,
    normal,
    on_host,
    small_weights,
)
from tests.v4 import MIXED, RATIOS, assert_same_state, state_before, v4_config


@pytest.mark.parametrize(
    ("ratio", "fields"),
    [
        (4, {}),
        pytest.param(128, {}, marks=SLOW_ON_TPU),
        pytest.param(4, {"index_head_dim": 64}, marks=SLOW_IN_KERNELS),
    ],
    ids=str,
)
def test_a_mixed_batch(ratio, fields, backend):
    config, sequences = v4_config(ratio, **fields), (*MIXED, (40, 270))
    cache, batch, table = state_before(config, sequences, F32, 8, layout=layout_for(backend))
    x, weights = normal(70, 256), small_weights(config, None)
    want = reference.compressor(x, weights, on_host(cache), *batch, table)
    got = mla.compressor(x, weights, cache, *batch, window_table=table, **backend)
    assert_same_state(got, want, 1e-5)


@SLOW_ON_TPU
def test_gates_far_apart_do_not_overflow(backend):
    config = v4_config(128)
    cache, batch, table = state_before(config, [(128, 128)], F32, 8, layout=layout_for(backend))
    x, weights = normal(128, 256) * 64, small_weights(config, None)
    want = reference.compressor(x, weights, on_host(cache), *batch, table)
    assert_same_state(
        mla.compressor(x, weights, cache, *batch, window_table=table, **backend), want, 1e-4
    )


@pytest.mark.parametrize("ratio", [4, pytest.param(128, marks=SLOW)])
def test_a_sequence_forks_within_a_page(ratio):
    config, x = v4_config(ratio), normal(256, 256)
    weights, cache = small_weights(config), mla.init_cache(config, 2, 64, window_pages=3)
    cache = mla.attention_layer(
        x[:203], weights, cache, [[0]], [203], [0, 203], window_table=[[0, 1]]
    ).cache
    cache = mla.copy_pages(mla.copy_pages(cache, [0], [1]), [1], [2], in_window=True)
    batch, table = ([[0], [1]], [256, 256], [0, 53, 106]), [[0, 1], [0, 2]]
    out = mla.attention_layer(
        np.tile(x[203:], (2, 1)), weights, cache, *batch, window_table=table
    ).out
    assert_same_bytes(out[:53], out[53:])


@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize("ratio", RATIOS)
def test_copied_pages_are_those_of_one_table(ratio, window):
    cache, _, _ = state_before(v4_config(ratio), [(1, 600)], FP8, page_size=1)
    want = reference.copy_pages(on_host(cache), [0, 1], [1, 3], window)
    assert_same_bytes(mla.copy_pages(cache, [0, 1], [1, 3], in_window=window), want)


@pytest.mark.parametrize("dtype", [BF16, FP8, "fp8_ds_mla"], ids=str)
@pytest.mark.parametrize("ratio", RATIOS)
def test_a_state_is_wrapped_from_its_arrays(ratio, dtype):
    config = v4_config(ratio)
    cache, _, _ = state_before(config, [(1, 200)], dtype)
    parts = {name: vars(cache)[name] for name in ("indexer", "window_rows", "tails")}
    arrays = {name: part.arrays for name, part in parts.items() if part is not None}
    arrays["ends"] = (cache.tails or cache.window_rows).ends
    got = mla.wrap_cache(config, *cache.arrays, layout="rows", scale=cache.scale, **arrays)
    assert jax.tree.structure(got) == jax.tree.structure(cache)
    assert_same_bytes(got, cache)
    if ratio == 0:
        assert_same_bytes(mla.wrap_cache(config, layout="rows", scale=cache.scale, **arrays), cache)


def test_all_of_flash_keeps_37_mib_of_window_for_a_sequence():
    def window_bytes(ratio, layers):
        config = mla.preset("deepseek-v4-compressed", compress_ratio=ratio)
        cache = jax.eval_shape(lambda: mla.init_cache(config, 1, window_pages=2, num_layers=layers))
        return nbytes(cache.window_rows, cache.tails)

    assert round(sum(map(window_bytes, RATIOS, (2, 21, 20))) / 2**20) == 37


def test_without_window_pages_a_cache_is_the_prologs_one_array():
    cache = mla.init_cache(v4_config(4), 3)
    assert [leaf.shape for leaf in jax.tree.leaves(cache)] == [(3, 128, 128)]
    assert jax.tree.structure(cache) == jax.tree.structure(mla.init_cache(v4_config(0), 3))


def call(op, ratio=4, **changes):
    config = v4_config(ratio)
    cache, weights, x = (
        mla.init_cache(config, 1, window_pages=1),
        small_weights(config),
        normal(1, 256),
    )
    batch = dict(page_table=[[0]], kv_lens=[1], cu_q_lens=[0, 1])
    arguments = {
        mla.compressor: dict(x=x, cache=cache, window_table=[[0]], **batch),
        mla.indexer: dict(x=x, q_latent=normal(1, 128), cache=cache, **batch),
        mla.mla_prolog: dict(x=x, cos=None, sin=None, cache=cache, slots=[0]),
        mla.project_out: dict(latents=normal(1, 4, 128)),
    }
    return op(**{"weights": weights} | arguments[op] | changes)


ARRAY, TAILS = np.zeros((1, 128, 128), BF16), np.zeros((1, 16, 1024), F32)


def wrap(ratio, *arrays, **parts):
    if "tails" in parts:
        parts["ends"] = np.zeros(1, np.int32)
    return mla.wrap_cache(v4_config(ratio), *arrays, layout="rows", **parts)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: call(mla.compressor, 0), "weights have no compressor"),
        (lambda: call(mla.compressor, weights=small_weights()), "weights have no compressor"),
        (lambda: call(mla.compressor, window_table=None), "window_table is missing"),
        (lambda: call(mla.indexer, 128), "no indexer, expected .* compress_ratio=4"),
        (lambda: call(mla.indexer, cache=mla.init_cache(v4_config(4), 1)), "cache has no window"),
        (lambda: call(mla.mla_prolog), "whole state, expected its window: pass cache.window_rows"),
        (lambda: call(mla.project_out), "cos and sin are None, but V4's .*: pass both"),
        (lambda: call(mla.project_out, absorbed=False), "V4 has no other form"),
        (lambda: call(mla.project_out, weights=small_weights(), cos=normal(1, 32)), "only V4's"),
        (lambda: mla.init_cache(SMALL_V3, 1, window_pages=1), "only V4 has a window"),
        (lambda: mla.init_cache(v4_config(4), 1, window_pages=0), "window_pages is 0"),
        (lambda: mla.init_cache(v4_config(4), 0, window_pages=1), "num_pages is 0"),
        (lambda: mla.init_cache(v4_config(4), 1, window_pages=2**24), r"window_pages \* window_"),
        (
            lambda: mla.init_cache(v4_config(4), 1, window_pages=2**23),
            "window_pages 8388608, which",
        ),
        (lambda: mla.init_cache(v4_config(4), 1, indexer_dtype=BF16), "only a V4 cache with a win"),
        (lambda: mla.copy_pages(mla.init_cache(SMALL_V3, 1), [0], [0], in_window=True), "has none"),
        (lambda: wrap(4, ARRAY, window_rows=[ARRAY]), "tails has 0 arrays, expected 1"),
        (
            lambda: wrap(4, ARRAY, window_rows=[ARRAY], tails=[TAILS[:, :8]]),
            r"tails\[0\] has shape",
        ),
        (
            lambda: wrap(4, ARRAY.astype(F32), window_rows=[ARRAY], tails=[TAILS]),
            "has dtype float32",
        ),
        (lambda: wrap(4, ARRAY, tails=[TAILS]), "tails was given, but only"),
        (lambda: wrap(0, ARRAY, window_rows=[ARRAY]), "pass window_rows= alone"),
        (lambda: v4_config(2), "compress_ratio is 2, expected 0, or 4 or more"),
        (lambda: v4_config(4, indexer_type="shared"), "indexer_type is 'shared', expected 'full'"),
        (lambda: dataclasses.replace(SMALL_V3, sliding_window=8), "sliding_window is 8"),
        (lambda: mla.make_weights(v4_config(0), sinks=jnp.zeros(4)), "missing arrays .*'o_b_proj'"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
