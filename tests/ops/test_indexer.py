"""The indexer: its scores, its keys, and its selection."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.cache import row_blocks
from mla_jax.ops.indexer.stages_alone import run_scores
from tests import reference
from tests.batches import filled, layout_for
from tests.support import (
    BF16,
    F32,
    FP8,
    NO_FLOAT32_ON_GPU,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    SMALL_V32,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    small_weights,
    token_errors,
)

MIXED = (1, 700), (0, 9), (3, 129), (19, 200), (5, 5)


@pytest.mark.parametrize(
    ("heads", "width", "dtype", "page_size", "sequences"),
    [
        (64, 128, BF16, 128, MIXED),
        (32, 128, FP8, 64, MIXED),
        pytest.param(64, 128, FP8, 128, [(1, 2300), (1, 1), (1, 130)], marks=SLOW_IN_KERNELS),
        pytest.param(16, 64, BF16, 16, [(1, 300), (2, 65)], marks=SLOW_ON_GPU),
        (8, 128, FP8, 16, [(37, 170)]),
        pytest.param(16, 128, F32, 128, MIXED, marks=[NO_FLOAT32_ON_GPU, SLOW_ON_TPU]),
    ],
    ids=str,
)
def test_scores(heads, width, dtype, page_size, sequences, backend):
    assert_scores(heads, width, dtype, page_size, sequences, backend)


def assert_scores(heads, width, dtype, page_size, sequences, backend):
    config = changed(SMALL_V32, index_head_dim=width)
    options = dict(layout=layout_for(backend), indexer_dtype=dtype)
    cache, batch = filled(config, sequences, page_size=page_size, **options)
    tokens = batch[2][-1] + 1
    q = normal(tokens, heads, width, dtype=F32 if dtype == F32 else BF16)
    head_weights = normal(tokens, heads, dtype=F32)
    want = reference.index_scores(q, head_weights, cache.indexer, *batch)
    got = run_scores(q, head_weights, cache.indexer, *batch, **backend)[:, : want.shape[1]]
    is_seen = np.isfinite(want)
    # Head weights have either sign, so a score's error follows the size of its terms, not its own.
    sizes = reference.index_scores(abs(q), abs(head_weights), cache.indexer, *batch).max(axis=1)
    errors = np.abs(np.where(is_seen, got, 0) - np.where(is_seen, want, 0)).max(axis=1)
    assert (errors[:-1] <= 1e-6 * sizes[:-1]).all()


def assert_is_a_best_selection(got, want, tolerance):
    """Rounding may swap keys that score almost alike, so scores are held against the k-th."""
    for own, best, scores in zip(np.asarray(got), want.indices, want.scores, strict=True):
        np.testing.assert_array_equal(own >= 0, best >= 0)
        own, best = own[own >= 0], best[best >= 0]
        assert (np.diff(own) > 0).all()
        if len(best):
            swapped, seen = scores[np.setxor1d(own, best)], scores[np.isfinite(scores)]
            assert (np.abs(swapped - scores[best].min()) <= tolerance * seen.std()).all()


def assert_indexes(weights, cache, batch, backend, dtype=BF16, spare_rows=1):
    tokens = batch[2][-1] + spare_rows
    x, q_latent = normal(tokens, 256, dtype=dtype), normal(tokens, 128, dtype=dtype)
    want = reference.indexer(x, q_latent, weights, on_host(cache), *batch)
    got = mla.indexer(x, q_latent, weights, cache, *batch, **backend)
    assert_is_a_best_selection(got.indices, want, 1e-5 if dtype == F32 else 2e-2)
    assert_same_bytes(got.cache.arrays, want.cache.arrays)
    slots = np.arange(cache.num_pages * cache.page_size)
    ours, theirs = (
        reference.read_cache(c.cache.indexer, slots)[0].astype(F32) for c in (got, want)
    )
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
    limit = {4: 1e-5, 2: 5e-3, 1: 2e-2}[cache.indexer.dtype.itemsize]
    assert token_errors(np.nan_to_num(ours), np.nan_to_num(theirs)).max() < limit


@pytest.mark.parametrize(
    ("quant", "dtype", "changes"),
    [
        pytest.param("int8", BF16, {}, marks=SLOW),
        ("fp8_block", "fp8_ds_mla", {"indexer_rope_interleave": True}),
        pytest.param(None, F32, {"rope_order": "pairs"}, marks=[NO_FLOAT32_ON_GPU, SLOW_ON_TPU]),
    ],
    ids=str,
)
def test_it_writes_its_keys_and_selects(quant, dtype, changes, backend):
    config, x_dtype = changed(SMALL_V32, **changes), F32 if dtype == F32 else BF16
    weights = small_weights(config, quant, dtype=x_dtype, input_norm=True)
    cache, batch = filled(config, MIXED, dtype, with_new=False, layout=layout_for(backend))
    assert_indexes(weights, cache, batch, backend, x_dtype)


@SLOW_ON_GPU
def test_in_blocks_of_rows(backend, monkeypatch, retrace):
    monkeypatch.setattr(row_blocks, "_BLOCK_PAIRS", 1)
    cache, batch = filled(SMALL_V32, [(11, 40), (1, 200), (5, 30)], layout=layout_for(backend))
    assert_indexes(small_weights(SMALL_V32), cache, batch, backend, spare_rows=9)


@pytest.mark.parametrize("changes", [{"index_topk": 256}, {"qk_rope_head_dim": 0}], ids=str)
def test_a_table_within_index_topk_and_a_model_without_rope(changes):
    config = changed(SMALL_V32, **changes)
    cache, batch = filled(config, [(3, 100), (2, 2)], with_new=False)
    assert_indexes(small_weights(config), cache, batch, {})


@SLOW_IN_KERNELS
def test_keys_that_all_score_zero_go_by_position(backend):
    weights = small_weights(SMALL_V32)
    cache, batch = filled(SMALL_V32, [(2, 300)], with_new=False, layout=layout_for(backend))
    got = mla.indexer(normal(2, 256), np.zeros((2, 128), BF16), weights, cache, *batch, **backend)
    np.testing.assert_array_equal(got.indices, [np.arange(24)] * 2)


@SLOW_IN_KERNELS
@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=SLOW), FP8], ids=str)
def test_stacked_weights_and_keys(dtype, backend):
    options = dict(with_new=False, layout=layout_for(backend), indexer_dtype=dtype)
    cache, batch = filled(SMALL_V32, [(2, 150)], **options)
    layers = [small_weights(SMALL_V32, seed=seed) for seed in range(2)]
    weights = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)
    stack = jax.tree.map(lambda array: jnp.stack([jnp.zeros_like(array), array]), cache)
    inputs = normal(2, 256), normal(2, 128)
    want = mla.indexer(*inputs, layers[1], cache, *batch, **backend)
    got = mla.indexer(*inputs, weights, stack, *batch, layer=1, **backend)
    np.testing.assert_array_equal(got.indices, want.indices)
    assert_same_bytes(jax.tree.map(lambda array: array[1], on_host(got.cache)), want.cache)
    assert not any(array[0].any() for array in on_host(got.cache.indexer.arrays))


@pytest.mark.parametrize(
    ("of_weights", "of_cache", "rank", "message"),
    [
        (SMALL_V3, SMALL_V32, 128, "weights have no indexer, expected those of a full layer"),
        (SMALL_V32, SMALL_V3, 128, "cache has no indexer keys, so make it from weights.config"),
        (SMALL_V32, changed(SMALL_V32, index_head_dim=64), 128, "width 64, but weights give 128"),
        (
            SMALL_V32,
            SMALL_V32,
            64,
            r"q_latent has shape \(1, 64\), expected \[tokens=1, q_rank=128",
        ),
    ],
    ids=["weights", "cache", "width", "q_latent"],
)
def test_a_refused_call_leaves_the_cache_alive(of_weights, of_cache, rank, message):
    cache, weights = mla.init_cache(of_cache, 1), small_weights(of_weights)
    with pytest.raises(ValueError, match=message):
        mla.indexer(normal(1, 256), normal(1, rank), weights, cache, [[0]], [1], [0, 1])
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(cache))
