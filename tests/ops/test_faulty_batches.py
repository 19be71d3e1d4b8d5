"""A batch that contradicts itself raises on the host, and gives NaN where it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from pallas_kernels.common.masks import count_at_most
from tests import reference
from tests.batches import filled, layout_for, queries
from tests.shapes import batch_shapes, spec
from tests.support import (
    BF16,
    F32,
    FP8,
    SLOW,
    SLOW_IN_KERNELS,
    SMALL_V3,
    SMALL_V32,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    small_weights,
    token_errors,
)
from tests.v4 import v4_config

NO_SELECTION = -(2**31)
WEIGHTS = small_weights(SMALL_V3, None, dtype=F32)


def is_nan(values):
    """For each row: whether all of it is. A row that is partly so fails."""
    found = np.isnan(np.asarray(values, F32)).reshape(len(values), -1)
    assert (found.all(axis=1) == found.any(axis=1)).all()
    return found.all(axis=1).tolist()


def test_attention_gives_nan_to_the_sequence_at_fault_alone(backend):
    cache, (table, _, _) = filled(SMALL_V3, [(1, 130), (2, 130)], layout="packed")
    q, (first, second, _) = queries(SMALL_V3, 4), table[1]

    def attend(pages, keys, end):
        batch = map(jnp.array, ([table[0, :2], pages], [130, keys], [0, 1, end]))
        return mla.paged_attention(*q, cache, *batch, sm_scale=0.2, **backend)

    sound = attend([first, second], 130, 3)
    assert is_nan(sound.out) == [False] * 4
    assert_same_bytes(attend([first, -1], 128, 3).out[:1], sound.out[:1])
    assert not attend([-1, -1], 0, 3).out[1:].any()
    faults = [([-1, second], 130), ([first, cache.num_pages], 129)]
    faults += [([first, second], keys) for keys in (1, 257, -1)]
    for pages, keys in faults:
        got = attend(pages, keys, 3)
        assert is_nan(got.out) == is_nan(got.lse) == [False, True, True, False]
        assert_same_bytes(np.asarray(got.out)[[0, 3]], np.asarray(sound.out)[[0, 3]])
    assert is_nan(attend([first, second], 130, 5).out) == [False, True, True, True]


def test_pages_before_a_window_may_be_missing_and_sinks_hide_no_fault():
    cache, (table, kv_lens, cu_q_lens) = filled(SMALL_V3, [(1, 40), (1, 39)], page_size=16)
    table[:, :2] = -1
    options = dict(sm_scale=0.2, window=8, sinks=jnp.zeros(3))
    got = mla.paged_attention(
        *queries(SMALL_V3, 2), cache, jnp.array(table), kv_lens, cu_q_lens, **options
    )
    assert is_nan(got.out) == is_nan(got.lse) == [False, True]


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_a_layer_writes_nothing_for_a_sequence_whose_earlier_page_is_missing(form):
    cache = mla.init_cache(SMALL_V3, 3, 4, F32)
    batch = jnp.array([[0, -1], [-1, 1]]), [2, 6], [0, 2, 4]
    x = normal(5, 256, dtype=F32)
    want = reference.attention_layer(x, WEIGHTS, on_host(cache), batch[0], [2, 0], batch[2])
    got = mla.attention_layer(x, WEIGHTS, cache, *batch, form=form)
    assert is_nan(got.out) == [False, False, True, True, False]
    assert token_errors(got.out[:2], want.out[:2]).max() < 1e-5
    assert got.cache.arrays[0][0].any() and not got.cache.arrays[0][1:].any()


def test_a_share_of_a_mesh_has_only_its_own_pages():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    parallel, x = mla.Parallel(mesh, data="data"), normal(4, 256, dtype=F32)
    cache, lengths = parallel.init_cache(SMALL_V3, 4, 4, F32), ([1] * 4, [[0, 1, 2]] * 2)
    with pytest.raises(ValueError, match=r"page_table\[3, 0\] is 1, expected a page of its own"):
        parallel.attention_layer(x, WEIGHTS, cache, [[0], [1], [1], [1]], *lengths)
    cache = parallel.attention_layer(x, WEIGHTS, cache, [[0], [1], [0], [1]], *lengths).cache
    got = parallel.attention_layer(x, WEIGHTS, cache, jnp.array([[0], [1], [2], [1]]), *lengths)
    assert is_nan(got.out) == [False, False, True, False]


def step(table, kv_lens, cu_q_lens):
    x, cache = normal(12, 256, dtype=F32), mla.init_cache(SMALL_V3, 4, 4, F32)
    table = np.array([row + [0] * (3 - len(row)) for row in table])
    return x, WEIGHTS, cache, table, kv_lens, cu_q_lens


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param(([[0, 0], [1]], [6, 0], [0, 6, 6]), id="a page twice in one prompt"),
        pytest.param(([[0, 0], [1]], [5, 0], [0, 1, 1]), id="a decode onto its own first page"),
        pytest.param(([[0], [1, 0]], [2, 5], [0, 1, 2]), id="a decode onto another's page"),
        pytest.param(([[0, 1], [0]], [6, 1], [0, 0, 1]), id="a prompt onto an idle one's page"),
        pytest.param(([[0, 1], [0, 1]], [6, 6], [0, 1, 2]), id="a fork without copy_pages"),
        pytest.param(([[0, 1], [0, 1]], [8, 6], [0, 1, 2]), id="a fork that has fallen behind"),
    ],
)
def test_a_host_table_that_writes_over_a_row_in_use_raises(batch):
    arguments = step(*batch)
    with pytest.raises(ValueError, match=r"page_table\[., .\] is ., expected a page of its own"):
        mla.attention_layer(*arguments)
    assert not arguments[2].arrays[0].is_deleted()


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param(([[0, 1], [0, 2]], [5, 6], [0, 1, 2]), id="a shared full page"),
        pytest.param(([[0, 1], [0, 2]], [6, 7], [0, 6, 9]), id="one that this step fills"),
        pytest.param(([[0], [0]], [3, 0], [0, 3, 5]), id="padding"),
        pytest.param(([[0], [1]], [3, 4], [0, 3, 7]), id="zeros past the lengths"),
        pytest.param(([[0], [0]], [2, 4], [0, 0, 2]), id="past an idle one's length"),
        pytest.param(([[0], [0]], [2, 3], [0, 1, 2]), id="drafts as sequences"),
    ],
)
def test_pages_may_be_shared_where_no_row_is_lost(batch):
    x, weights, cache, *batch = step(*batch)
    want = reference.attention_layer(x, weights, on_host(cache), *batch)
    assert token_errors(mla.attention_layer(x, weights, cache, *batch).out, want.out).max() < 1e-5


def test_the_indexer_and_the_compressor_refuse_such_tables_too():
    x, lengths = normal(2, 256), ([8, 8], [0, 1, 2])
    weights, cache = small_weights(SMALL_V32), mla.init_cache(SMALL_V32, 2, 16)
    with pytest.raises(ValueError, match="a page of its own"):
        mla.indexer(x, normal(2, 128), weights, cache, [[0], [0]], *lengths)
    weights, cache = small_weights(v4_config(4)), mla.init_cache(v4_config(4), 2, window_pages=2)
    with pytest.raises(ValueError, match=r"page_table\[1, 0\] is 0, expected a page of its own"):
        mla.compressor(x, weights, cache, [[0], [0]], *lengths, window_table=[[0], [1]])


def test_a_fault_passes_through_a_selection():
    weights, cache = small_weights(SMALL_V32), mla.init_cache(SMALL_V32, 2, 32)
    x, q_latent, lengths = normal(3, 256), normal(3, 128), ([1, 1], [0, 1, 2])
    got = mla.indexer(x, q_latent, weights, cache, jnp.array([[0], [-1]]), *lengths)
    assert got.indices[:, 0].tolist() == [0, NO_SELECTION, -1]
    batch = [[0], [1]], *lengths
    for indices in (got.indices, np.asarray(got.indices)):
        q = queries(SMALL_V32, 3)
        attended = mla.paged_attention(*q, got.cache, *batch, sm_scale=1, indices=indices)
        assert is_nan(attended.out) == [False, True, False]
    config = changed(SMALL_V32, indexer_type="shared")
    shared = small_weights(config), mla.init_cache(config, 2, 32)
    after = mla.attention_layer(x, *shared, *batch, got.indices)
    assert is_nan(after.out) == [False, True, False] and (after.indices == got.indices).all()


def by_write_cache(x, weights, cache, slots):
    return mla.write_cache(cache, normal(len(x), 128), normal(len(x), 32), slots)


def by_preprocess(x, weights, cache, slots):
    return mla.mla_preprocess(x, weights, None, None, cache, slots).cache


@SLOW_IN_KERNELS
@pytest.mark.parametrize(("write", "dtype"), [(by_write_cache, BF16), (by_preprocess, FP8)])
def test_a_row_without_its_indexer_key_is_not_scored_by_the_slot_s_old_one(backend, write, dtype):
    """The second sequence is too short to leave out a key, so its scores decide nothing."""
    options = dict(layout=layout_for(backend), indexer_dtype=dtype, with_new=False)
    cache, batch = filled(SMALL_V32, [(1, 40), (1, 20), (1, 40)], **options)
    weights, x, slots = small_weights(SMALL_V32), normal(3, 256), batch[0][:2, 0] * 128 + 7
    cache = write(x[:2], weights, cache, slots)
    got = mla.attention_layer(x, weights, cache, *batch, **backend)
    assert is_nan(got.out) == [True, False, False]
    keys = mla.write_cache(got.cache.indexer, normal(2, 128), None, slots)
    got = mla.attention_layer(x, weights, changed(got.cache, indexer=keys), *batch, **backend)
    assert is_nan(got.out) == [False] * 3


@pytest.mark.parametrize("count", [50, 1500])
def test_both_ways_to_count_agree(count):
    values = np.sort(np.random.default_rng(count).integers(0, count + 9, count)).astype(np.int32)
    want = np.searchsorted(values, np.arange(count), side="right")
    np.testing.assert_array_equal(count_at_most(jnp.array(values), count), want)


@pytest.mark.parametrize(
    "config", [SMALL_V3, pytest.param(v4_config(128), marks=SLOW)], ids=["V3", "V4"]
)
def test_temporaries_do_not_grow_as_tokens_times_sequences(config):
    def temporaries(count):
        pages, tables = {}, {}
        if config.sliding_window:
            pages, tables = {"window_pages": 8}, {"window_table": batch_shapes(count, 64)[0]}
        cache = jax.eval_shape(lambda: mla.init_cache(config, 8, **pages))
        arguments = spec((count, 256), BF16), small_weights(config), cache, *batch_shapes(count, 1)
        lowered = jax.jit(mla.attention_layer, donate_argnums=2).lower(*arguments, **tables)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16_000) < 9 * temporaries(2000)
