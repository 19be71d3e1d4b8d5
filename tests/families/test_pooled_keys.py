"""A cache whose indexer keys are pooled, as GLM-5.3-Flash's are."""

import functools

import jax
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.batches import filled, layout_for
from tests.families.test_other_models import MIXED, assert_selects_as_the_reference
from tests.support import (
    BF16,
    F32,
    FP8,
    SLOW,
    SLOW_ON_TPU,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    sampled,
    small_weights,
    token_errors,
)
from tests.weights import OTHERS, float_arrays

CONFIG = OTHERS["GLM-5.3-Flash"]
X, TABLE = normal(48, 256, dtype=F32), [4, 1, 5, 0, 7, 2]


def step(cache, x, start, table=TABLE, config=CONFIG, indices=None):
    """Every step has the same shapes."""
    weights, rows = small_weights(config, None, dtype=F32), np.pad(x, [(0, 48 - len(x)), (0, 0)])
    batch = [table], [start + len(x)], [0, len(x)]
    return mla.attention_layer(rows, weights, cache, *batch, indices)


def after(tokens):
    return step(mla.init_cache(CONFIG, 12, 8, F32), X[:tokens], 0).cache


@functools.cache
def unbroken():
    return mla.plain_attention(X, small_weights(CONFIG, None, dtype=F32))


def assert_goes_on(cache, start, table=TABLE):
    got, count = step(cache, X[start:], start, table), len(X) - start
    np.testing.assert_array_equal(got.indices[:count], unbroken().indices[start:])
    assert token_errors(got.out[:count], unbroken().out[start:]).max() < 2e-5


@pytest.mark.parametrize("start", [1, 3, 4, 30, 47])
def test_a_sequence_goes_on_from_any_position_after_a_rollback(start):
    rejected = step(after(start), normal(48 - start, 256, dtype=F32, seed=1), start)
    assert_goes_on(rejected.cache, start)


def test_a_fork_takes_its_unfinished_pool_along():
    assert_goes_on(mla.copy_pages(after(30), [0], [9]), 30, [4, 1, 5, 9, 10, 11])


@sampled(1, page_size=[12, 8, 4], layout=["packed", "rows"])
def test_so_do_pages_that_move(page_size, layout):
    part = jax.device_get(mla.export_pages(after(30), TABLE[:4]))
    table = list(range(48 // page_size))[::-1]
    cache = mla.init_cache(CONFIG, 12, page_size, F32, layout=layout)
    assert_goes_on(mla.import_pages(cache, part, table), 30, table)


def test_and_arrays_that_are_wrapped():
    old = on_host(after(30))
    wrap = functools.partial(mla.wrap_cache, CONFIG, *old.arrays, layout="rows")
    assert_goes_on(wrap(indexer=old.indexer.arrays, tails=old.tails.arrays), 30)
    with pytest.raises(ValueError, match="tails has 0 arrays, expected 1"):
        wrap(indexer=old.indexer.arrays)


@pytest.mark.parametrize("slot", [33, 5], ids=["in a whole pool", "in the unfinished one"])
def test_a_row_that_was_written_without_its_key_gives_nan(slot):
    cache = mla.write_cache(after(30), normal(1, 128), normal(1, 0), [slot])
    assert np.isnan(step(cache, X[30:], 30).out[1:18]).all()


@SLOW
def test_a_shared_layer_takes_the_selection():
    shared, indices = changed(CONFIG, indexer_type="shared"), unbroken().indices
    cache = mla.init_cache(shared, 12, 8, F32)
    assert cache.indexer is None and cache.tails is None
    want = mla.plain_attention(X, small_weights(shared, None, dtype=F32), indices)
    assert (
        token_errors(step(cache, X, 0, config=shared, indices=indices).out, want.out).max() < 2e-5
    )


@SLOW
def test_a_table_within_index_topk_selects_every_key():
    got = step(mla.init_cache(CONFIG, 12, 8, F32), X[:22], 0, TABLE[:3])
    np.testing.assert_array_equal(got.indices[:22], unbroken().indices[:22])
    assert token_errors(got.out[:22], unbroken().out[:22]).max() < 2e-5


@SLOW_ON_TPU
@sampled(1, indexer_dtype=[BF16, FP8])
def test_the_indexer_matches_the_reference(indexer_dtype, backend):
    options = dict(with_new=False, layout=layout_for(backend), indexer_dtype=indexer_dtype)
    (cache, batch), weights = filled(CONFIG, MIXED, **options), small_weights(CONFIG, None)
    x, before = normal(16, 256), on_host(cache)
    q_latent = reference.mla_preprocess(x, weights, None, None).q_latent
    got = mla.indexer(x, q_latent, weights, cache, *batch, **backend)
    assert_selects_as_the_reference(np.asarray(got.indices), x, weights, before, batch)
    want = reference.indexer(x, q_latent, weights, before, *batch).cache
    for ours, theirs in ((got.cache.indexer, want.indexer), (got.cache.tails, want.tails)):
        slots = np.arange(ours.num_pages * ours.page_size)
        ours, theirs = (
            reference.read_cache(on_host(own), slots)[0].astype(F32) for own in (ours, theirs)
        )
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
        limit = 5e-3 if indexer_dtype == BF16 else 2e-2
        assert token_errors(np.nan_to_num(ours), np.nan_to_num(theirs)).max() < limit


def test_a_cache_for_other_pools_is_refused_and_stays_alive():
    with pytest.raises(ValueError, match="page_size is 6, expected a multiple of index_kpool=4"):
        mla.init_cache(CONFIG, 2, 6)
    cache = mla.init_cache(changed(CONFIG, index_kpool=2), 12, 8, F32)
    before = on_host(cache)
    with pytest.raises(ValueError, match="keys for index_kpool=2, but weights have 4"):
        step(cache, X, 0)
    with pytest.raises(ValueError, match="part has indexer keys for pools of 4, expected .* 2"):
        mla.import_pages(cache, mla.export_pages(after(30), [0]), [0])
    assert_same_bytes(cache, before)


def test_a_bias_on_the_pools_gate_is_refused():
    bias = {"indexer_index_kpool_compress_gate_bias": np.ones(128, F32)}
    with pytest.raises(ValueError, match="compress_gate has a bias, expected none"):
        mla.make_weights(CONFIG, **float_arrays(CONFIG), **bias)
