"""A sparse model attends to all keys past its `index_topk` only if that is asked for by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.batches import queries
from tests.support import F32, SMALL_V32, changed, normal, on_host, small_weights, token_errors
from tests.unit.checkpoint.writing import config_fields, layer_tensors, plain, save
from tests.v4 import state_before, v4_config

TOP_K, TABLE = SMALL_V32.index_topk, [[0, 1]]
WEIGHTS = small_weights(SMALL_V32, None, dtype=F32)


def new_cache():
    return mla.init_cache(SMALL_V32, 2, 16, F32)


def without_an_indexer(ops, *batch, **options):
    weights = changed(WEIGHTS, indexer=None)
    return ops.attention_layer(normal(1, 256, dtype=F32), weights, new_cache(), *batch, **options)


def without_its_keys(ops, *batch, **options):
    cache = mla.wrap_cache(SMALL_V32, *new_cache().arrays, layout="rows")
    return ops.attention_layer(normal(1, 256, dtype=F32), WEIGHTS, cache, *batch, **options)


def attention(ops, *batch, **options):
    return ops.paged_attention(*queries(SMALL_V32, 1), new_cache(), *batch, sm_scale=1, **options)


@pytest.mark.parametrize("on_a_mesh", [False, True], ids=["alone", "on a mesh"])
@pytest.mark.parametrize("call", [without_an_indexer, without_its_keys, attention])
def test_a_call_that_cannot_select_is_refused_if_it_may_see_more(call, on_a_mesh):
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])
    ops = mla.Parallel(mesh, data="data") if on_a_mesh else mla
    for kv_lens in ([TOP_K + 1], jnp.array([1])):
        with pytest.raises(ValueError, match=rf"index_topk={TOP_K} .*indexer.*dense=True"):
            call(ops, TABLE, kv_lens, [0, 1])
    short = call(ops, TABLE, [TOP_K], [0, 1]).out
    named = call(ops, TABLE, [TOP_K], [0, 1], dense=True).out
    assert (short == named).all()
    assert jnp.isfinite(call(ops, TABLE, [TOP_K + 1], [0, 1], dense=True).out).all()


def test_a_narrow_table_needs_no_selection():
    assert jnp.isfinite(attention(mla, [[0]], jnp.array([16]), [0, 1]).out).all()


def test_a_part_of_a_context_says_nothing_of_its_length():
    with pytest.raises(ValueError, match="dense=True"):
        attention(mla, [[0]], [1], [0, 1], causal=False)


def test_dense_attends_to_all_keys_and_still_writes_the_indexer_s():
    x, batch = normal(32, 256, dtype=F32), (TABLE, [32], [0, 32])
    sparse = mla.attention_layer(x, WEIGHTS, new_cache(), *batch)
    dense = mla.attention_layer(x, WEIGHTS, new_cache(), *batch, dense=True)
    want = reference.attention_layer(x, WEIGHTS, on_host(new_cache()), *batch)
    assert dense.indices is None and token_errors(dense.out, want.out).max() < 1e-5
    assert 1e-2 < token_errors(sparse.out, want.out).max() < np.inf
    np.testing.assert_array_equal(dense.cache.indexer.arrays[0], sparse.cache.indexer.arrays[0])
    with pytest.raises(ValueError, match="dense is True, but indices was given"):
        mla.attention_layer(x, WEIGHTS, new_cache(), *batch, sparse.indices, dense=True)


def test_dense_sees_all_of_v4_s_entries():
    config = v4_config(4)
    cache, batch, table = state_before(config, [(2, 257)])
    x, weights = normal(2, 256), small_weights(config, None)
    want = reference.v4_layer(x, weights, on_host(cache), *batch, table)
    got = mla.attention_layer(x, weights, cache, *batch, window_table=table, dense=True)
    assert got.indices is None and token_errors(got.out, want.out).max() < 1e-2


def test_the_limit_comes_from_the_preset_or_the_checkpoint(tmp_path):
    limits = [mla.preset(name).index_topk for name in ("deepseek-v3.2", "glm-5", "glm-4.7-flash")]
    assert limits == [2048, 2048, None]
    fields = config_fields(SMALL_V32) | {"index_topk": 512}
    folder = save(tmp_path, fields, layer_tensors(SMALL_V32, plain)[0])
    assert mla.load_layer(folder, 0).config.index_topk == 512
