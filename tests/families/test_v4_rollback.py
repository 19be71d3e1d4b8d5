"""A V4 sequence may go back as far as its state allows. Further back it gets NaN."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.cache.page_ends import for_repeating
from tests import reference
from tests.support import F32, SLOW, assert_same_bytes, normal, on_host, small_weights, token_errors
from tests.v4 import v4_config

PAGE, ROWS, LONGEST = 32, 16, 128
TOKENS = normal(LONGEST, 256, dtype=F32)
DRAFTS = normal(LONGEST, 256, dtype=F32, seed=1)
APART, RING = [[0, 1, 2, 3]], [[0, 1, 0, 1]]


def small(ratio):
    config = v4_config(ratio, sliding_window=8)
    return config, small_weights(config, None, dtype=F32)


def new_state(config):
    return mla.init_cache(config, 1, 32, F32, window_pages=8, window_page_size=PAGE)


def feed(weights, cache, x, start, stop, table=APART):
    """Returns the last step's rows. One program serves every step."""
    for first in range(start, stop, ROWS):
        count = min(ROWS, stop - first)
        rows = np.pad(x[first : first + count], [(0, ROWS - count), (0, 0)])
        batch = [[0]], [first + count], [0, count]
        result = mla.attention_layer(rows, weights, cache, *batch, window_table=table)
        cache = result.cache
    return np.asarray(result.out)[:count], cache


def after_drafts(weights, config, accepted, longest, table=APART):
    _, cache = feed(weights, new_state(config), TOKENS, 0, accepted, table)
    return feed(weights, cache, DRAFTS, accepted, longest, table)[1]


@pytest.mark.parametrize(
    ("ratio", "table"), [(4, APART), (4, RING), (0, RING), pytest.param(8, RING, marks=SLOW)]
)
def test_every_rollback_is_right_or_nan(ratio, table):
    config, weights = small(ratio)
    refused = set()
    for accepted in (29, 32, 35, 39, 40, 42, 64):
        _, cache = feed(weights, new_state(config), TOKENS, 0, accepted)
        want, _ = feed(weights, cache, TOKENS, accepted, accepted + 8)
        for longest in (accepted + 9, accepted + 13, 70 if accepted < 64 else 100):
            cache = after_drafts(weights, config, accepted, longest, table)
            before = on_host(cache)
            got, cache = feed(weights, cache, TOKENS, accepted, accepted + 8, table)
            if np.isnan(got).any():
                assert np.isnan(got).all()
                assert_same_bytes(on_host(cache), before)
                refused.add((accepted, longest))
            else:
                assert token_errors(got, want).max() < 1e-5
    assert refused and all(longest - accepted > 9 for accepted, longest in refused)
    assert ((32, 70) in refused) == (table is RING)
    assert ((40, 53) in refused) == (ratio == 4)


def test_the_greatest_length_is_remembered_over_several_rollbacks():
    config, weights = small(4)
    cache = after_drafts(weights, config, 50, 60)
    out, cache = feed(weights, cache, TOKENS, 52, 53)
    assert np.isfinite(out).all()
    assert np.isnan(feed(weights, cache, TOKENS, 46, 47)[0]).all()


def test_a_timer_may_repeat_a_chunk():
    config, weights = small(4)
    cache = for_repeating(after_drafts(weights, config, 40, 56))
    assert np.isfinite(feed(weights, cache, DRAFTS, 40, 56)[0]).all()


def test_tokens_that_were_skipped_are_missed_and_a_new_sequence_starts_afresh():
    config, weights = small(4)
    _, cache = feed(weights, new_state(config), TOKENS, 0, 28)
    out, cache = feed(weights, cache, TOKENS, 29, 30)
    assert np.isnan(out).all()
    _, cache = feed(weights, cache, DRAFTS, 0, 5)
    assert np.isfinite(feed(weights, cache, DRAFTS, 5, 6)[0]).all()


@pytest.mark.parametrize("ratio", [0, 4])
def test_a_page_that_was_never_written_is_missed(ratio):
    """After a fork without `copy_pages`, and after tokens that were skipped into a new page."""
    config, weights = small(ratio)
    _, cache = feed(weights, new_state(config), TOKENS, 0, 32)
    forked, cache = feed(weights, cache, TOKENS, 30, 31, [[5, 1, 2, 3]])
    skipped, cache = feed(weights, cache, TOKENS, 36, 37)
    assert np.isnan(forked).all() and np.isnan(skipped).all()
    assert np.isfinite(feed(weights, cache, TOKENS, 32, 33)[0]).all()


def test_a_copied_or_stored_state_knows_it_too():
    config, weights = small(4)
    cache = mla.copy_pages(after_drafts(weights, config, 40, 60), [1], [5], in_window=True)
    stored = on_host(cache)
    parts = {name: getattr(stored, name).arrays for name in ("indexer", "window_rows", "tails")}
    with pytest.raises(ValueError, match="ends is None, but tails were given"):
        mla.wrap_cache(config, *stored.arrays, layout="rows", **parts)
    cache = mla.wrap_cache(config, *stored.arrays, layout="rows", ends=stored.tails.ends, **parts)
    out, cache = feed(weights, cache, TOKENS, 40, 41, [[0, 5, 2, 3]])
    assert np.isnan(out).all()
    assert np.isfinite(feed(weights, cache, TOKENS, 58, 59, [[0, 5, 2, 3]])[0]).all()


@pytest.mark.parametrize(("longest", "is_lost"), [(49, False), (60, True)])
def test_the_compressor_alone_makes_nan_entries_after_such_a_rollback(longest, is_lost):
    config, weights = small(4)
    cache, batch = after_drafts(weights, config, 40, longest), ([[0]], [44], [0, 4])
    cache = mla.compressor(TOKENS[:4], weights, cache, *batch, window_table=APART)
    for part in (cache, cache.indexer):
        assert np.isnan(mla.read_cache(part, [9, 10])[0]).any(axis=1).tolist() == [False, is_lost]
    q = normal(4, 4, 128, dtype=F32)
    assert np.isnan(mla.paged_attention(q, None, cache, *batch, sm_scale=1).out[3]).all() == is_lost


def test_pages_that_the_prolog_refills_are_not_judged_by_their_past():
    config, weights = small(0)
    _, cache = feed(weights, new_state(config), DRAFTS, 0, 70, RING)
    tables = mla.rope_tables(config, range(20))
    window = mla.mla_prolog(TOKENS[:20], weights, *tables, cache.window_rows, range(20)).cache
    got, _ = feed(weights, dataclasses.replace(cache, window_rows=window), TOKENS, 20, 21, RING)
    want = reference.v4_layer(
        TOKENS[:21], weights, on_host(new_state(config)), None, [21], [0, 21], APART
    )
    assert token_errors(got, want.out[20:]).max() < 1e-5


def test_each_layer_and_each_share_has_its_own_ends():
    config, weights = small(4)
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    parallel = mla.Parallel(mesh, data="data")
    options = dict(window_pages=2, window_page_size=PAGE, num_layers=2)
    cache, table = parallel.init_cache(config, 2, 32, F32, **options), [[0], [0]]

    def step(cache, kv_lens, new, layer):
        batch = table, kv_lens, [[0, count] for count in new]
        options = dict(window_table=table, layer=jnp.int32(layer))
        return parallel.attention_layer(TOKENS[:64], weights, cache, *batch, **options)

    cache = step(step(cache, [30, 10], [30, 10], 1).cache, [9, 8], [9, 8], 0).cache
    assert np.asarray(cache.tails.ends).tolist() == [[9, 8], [30, 10]]
    out = np.asarray(step(cache, [9, 9], [1, 1], 1).out)
    assert np.isnan(out[0]).all() and np.isfinite(out[1:]).all()
