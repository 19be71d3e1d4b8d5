"""A model that selects its keys, on a mesh."""

import jax
import numpy as np
from jax.sharding import AxisType

import mla_jax as mla
from tests.mesh import cases
from tests.mesh.cases import PAGE_SIZE, PAGES, TOKENS, batch, parallel
from tests.support import BF16, F32, SLOW, changed, normal, sampled, small_weights, token_errors

FULL = changed(cases.CONFIG, model_type="glm_moe_dsa", index_topk=5, index_n_heads=16)
SHARED = changed(FULL, indexer_type="shared")
AXIS_TYPES = AxisType.Auto, AxisType.Explicit


def two_steps(ops, dtype, shares=1, place=lambda value: value, **options):
    """The results of a full layer and a shared one, in the second step."""
    weights = [place(small_weights(config, None)) for config in (FULL, SHARED)]
    caches = [
        place(ops.init_cache(w.config, PAGES, PAGE_SIZE, dtype, layout="packed")) for w in weights
    ]
    for step in range(2):
        x, own = normal(TOKENS, 256, seed=step), batch(step, shares)
        full = ops.attention_layer(x, weights[0], caches[0], *own, **options)
        shared = ops.attention_layer(x, weights[1], caches[1], *own, full.indices, **options)
        caches = full.cache, shared.cache
    return full, shared


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours.indices, theirs.indices)
        assert token_errors(ours.out, theirs.out).max() < 1e-2


@sampled(1, axis_type=AXIS_TYPES, dtype=[BF16, "fp8_ds_mla"])
def test_the_layer(axis_type, dtype):
    got = two_steps(parallel(2, 4, axis_type), dtype, shares=2)
    assert_same(got, two_steps(mla, dtype))
    assert got[0].indices.addressable_shards[0].data.shape == (TOKENS // 2, 5)
    assert all(len(a.addressable_shards[0].data) == PAGES // 2 for a in got[0].cache.indexer.arrays)


@SLOW
def test_the_layer_in_blocks_of_rows(monkeypatch, retrace):
    want = two_steps(mla, BF16)
    jax.clear_caches()
    monkeypatch.setattr("mla_jax.cache.row_blocks._BLOCK_PAIRS", 1)
    assert_same(two_steps(parallel(2, 2), BF16, shares=2), want)


@sampled(1, axis_type=AXIS_TYPES[::-1])
def test_sharded_outside_a_shard_map(axis_type):
    assert_same(two_steps(mla, BF16, place=parallel(1, 4, axis_type).shard), two_steps(mla, BF16))


@sampled(1, axis_type=AXIS_TYPES[::-1], pairs=[1, 2**24])
def test_each_op_alone(axis_type, pairs, monkeypatch, retrace):
    monkeypatch.setattr("mla_jax.cache.row_blocks._BLOCK_PAIRS", pairs)

    def run(ops, shares):
        cache, own = ops.init_cache(FULL, PAGES, PAGE_SIZE), batch(0, shares)
        rows = normal(PAGES * PAGE_SIZE, 128), normal(PAGES * PAGE_SIZE, 32)
        slots = np.arange(PAGES * PAGE_SIZE) % (PAGES * PAGE_SIZE // shares)
        cache = ops.write_cache(cache, *rows, slots)
        inputs = normal(TOKENS, 256), normal(TOKENS, 128), small_weights(FULL)
        selected = ops.indexer(*inputs, cache, *own)
        q = normal(TOKENS, 8, 128), normal(TOKENS, 8, 32)
        options = dict(sm_scale=0.1, indices=selected.indices)
        lse = ops.paged_attention(*q, selected.cache, *own, **options).lse
        return selected.indices, lse, ops.top_k(normal(4, 30, dtype=F32), 7, [30, 3, 9, 0])

    for got, want in zip(run(parallel(2, 4, axis_type), 2), run(mla, 1), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
