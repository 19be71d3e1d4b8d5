"""`attention_layer` in a model that selects its keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.layers.attention_layer import sparse
from tests import reference
from tests.batches import filled, layout_for
from tests.ops.test_indexer import assert_is_a_best_selection
from tests.support import (
    BF16,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V32,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    sampled,
    small_weights,
    stages_of,
    token_errors,
)

FULL = changed(SMALL_V32, kv_lora_rank=256)
SHARED = changed(FULL, indexer_type="shared")
MIXED = (1, 700), (0, 9), (3, 129), (19, 60)


def assert_layer_matches(weights, cache, batch, backend, indices=None):
    x, before = normal(batch[2][-1] + 2, 256), on_host(cache)
    got = mla.attention_layer(x, weights, cache, *batch, indices, **backend)
    if indices is None:
        q_latent = reference.mla_preprocess(x, weights, None, None).q_latent
        want = reference.indexer(x, q_latent, weights, before, *batch)
        assert_is_a_best_selection(got.indices, want, 5e-2)
        indices = got.indices
    want = reference.attention_layer(x, weights, before, *batch, indices=indices)
    assert token_errors(got.out, want.out).max() < 1e-2
    return got


@SLOW_ON_GPU
@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=SLOW), "fp8_ds_mla"], ids=str)
def test_a_full_layer_and_a_shared_one(dtype, backend):
    options = dict(with_new=False, layout=layout_for(backend))
    weights = small_weights(FULL, "fp8_block", input_norm=True)
    full = assert_layer_matches(weights, *filled(FULL, MIXED, dtype, **options), backend)
    cache, batch = filled(SHARED, MIXED, dtype, **options)
    weights = small_weights(SHARED, None, seed=1)
    assert cache.indexer is None and weights.indexer is None
    shared = assert_layer_matches(weights, cache, batch, backend, full.indices)
    np.testing.assert_array_equal(shared.indices, full.indices)


@SLOW_IN_KERNELS
def test_a_long_call_is_absorbed_a_part_at_a_time(backend, monkeypatch, retrace):
    monkeypatch.setattr("mla_jax.cache.row_blocks._BLOCK_PAIRS", 1)
    cache, batch = filled(FULL, [(1, 300), (0, 4), (12, 40)], with_new=False, layout="packed")
    assert_layer_matches(small_weights(FULL, None), cache, batch, backend)


def test_a_long_prompt():
    tokens = sparse._MOST_ABSORBED_TOKENS + 9
    cache, batch = filled(FULL, [(tokens, tokens + 30), (1, 500)], with_new=False)
    assert_layer_matches(small_weights(FULL, None), cache, batch, {})


def test_given_indices_overrule_the_indexer_which_still_writes_its_keys():
    weights, indices = small_weights(FULL, None), np.array([[5, 5, 99, 1]] * 4)
    (cache, batch), (other, _) = (filled(FULL, [(2, 50)], with_new=False) for _ in range(2))
    got = assert_layer_matches(weights, cache, batch, {}, indices)
    np.testing.assert_array_equal(got.indices, [[1, 5, -1, -1]] * 2 + [[-1] * 4] * 2)
    assert_same_bytes(got.cache, assert_layer_matches(weights, other, batch, {}).cache)


@pytest.mark.parametrize("kind", ["full", "shared"])
def test_a_table_within_index_topk_is_dense_and_needs_no_indices(kind):
    config = changed(FULL, index_topk=256, indexer_type=kind)
    cache, batch = filled(config, [(3, 40)], with_new=False)
    x, weights = normal(4, 256), small_weights(config, None)
    stages = stages_of(mla.attention_layer, x, weights, cache, *batch)
    assert "paged_attention" in stages and "top_k" not in stages
    want = reference.attention_layer(x, weights, on_host(cache), *batch)
    got = mla.attention_layer(x, weights, cache, *batch)
    assert token_errors(got.out, want.out).max() < 1e-2
    np.testing.assert_array_equal(
        got.indices, reference.top_k(np.ones((4, 40)), 256, [38, 39, 40, 0])
    )
    if kind == "full":  # A larger table may follow.
        assert np.isfinite(mla.read_cache(got.cache.indexer, [batch[0][0, 0] * 128 + 39])[0]).all()


@SLOW
def test_x64_and_strict_promotion_change_nothing(backend):
    def run():
        x, own = normal(9, 256), jax.tree.map(jnp.copy, cache)
        full = mla.attention_layer(x, weights, own, *batch, **backend)
        q = normal(9, 3, 256), normal(9, 3, 32)
        options = dict(sm_scale=0.1, indices=full.indices, **backend)
        return full, mla.paged_attention(*q, full.cache, *batch, **options)

    weights, layout = small_weights(FULL), layout_for(backend)
    cache, batch = filled(FULL, [(9, 40)], "fp8_ds_mla", with_new=False, layout=layout)
    want = run()
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        assert_same_bytes(run(), want)


def test_a_dense_model_has_no_indices():
    cache = mla.init_cache(SMALL_V3, 1)
    result = mla.attention_layer(normal(1, 256), small_weights(), cache, [[0]], [1], [0, 1])
    assert result.indices is None and result.cache.indexer is None


def test_a_scan_over_stacked_layers():
    layers = [small_weights(FULL, seed=seed) for seed in range(2)]
    (cache, batch), x = filled(FULL, MIXED, "fp8_ds_mla", with_new=False), normal(24, 256)
    weights = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)

    def step(stack, layer):
        result = mla.attention_layer(x, weights, stack, *batch, layer=layer)
        return result.cache, (result.out, result.indices)

    stack = jax.tree.map(lambda array: jnp.stack([array, array]), cache)
    _, (out, indices) = jax.lax.scan(step, stack, jnp.arange(2))
    for layer, own in enumerate(layers):
        want = mla.attention_layer(x, own, jax.tree.map(jnp.copy, cache), *batch)
        assert_same_bytes((out[layer], indices[layer]), (want.out, want.indices))


@sampled(2, tokens=[0, 2], sequences=[0, 1])
def test_nothing_but_padding(tokens, sequences):
    table = np.zeros((sequences, 1), np.int32)
    cache, batch = mla.init_cache(FULL, 1), (table, [0] * sequences, [0] * (sequences + 1))
    got = mla.attention_layer(normal(tokens, 256), small_weights(FULL), cache, *batch)
    np.testing.assert_array_equal(got.indices, np.full((tokens, 24), -1))
    assert not got.out.any() and not any(array.any() for array in jax.tree.leaves(got.cache))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (SHARED, {}, "indices is None, but this is a shared layer.*pass the result.indices of"),
        (SHARED, {"indices": [[0]] * 2}, r"indices has shape \(2, 1\), expected \[tokens=1, k\]"),
        (FULL, {"form": "expanded"}, 'form is "expanded", but a selection .*pass form=None'),
    ],
    ids=["shared", "shape", "form"],
)
def test_a_refused_call_gives_the_cure_and_leaves_the_cache_alive(config, options, message):
    cache, weights = mla.init_cache(config, 1), small_weights(config)
    with pytest.raises(ValueError, match=message):
        mla.attention_layer(normal(1, 256), weights, cache, [[0]], [1], [0, 1], **options)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(cache))
