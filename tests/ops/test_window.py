"""`paged_attention` with a sliding window, with sinks, and over V4's entries."""

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.batches import assert_attends, filled, layout_for, queries
from tests.support import (
    BF16,
    F32,
    FP8,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    changed,
    normal,
    on_host,
    token_errors,
)
from tests.v4 import state_before, v4_config

ROWS = "fp8_ds_mla"
MIXED = (1, 700), (0, 9), (3, 129), (19, 200), (5, 5), (1, 256)


def free_early_pages(cache, batch, window):
    """Pages before the windows get NaN, and their entries name other such pages or none."""
    (table, kv_lens, cu_q_lens), (array,) = batch, on_host(cache.arrays)
    for row, first in zip(table, kv_lens - np.diff(cu_q_lens) + 1 - window, strict=True):
        early = slice(0, max(first, 0) // cache.page_size)
        array[row[early]] = np.nan
        row[early][::2] = -1
    return mla.wrap_cache(SMALL_V3, array, layout=cache.layout, scale=cache.scale)


@pytest.mark.parametrize(
    ("window", "heads", "page_size", "dtype"),
    [
        (128, 64, 128, BF16),
        (37, 3, 16, FP8),
        pytest.param(1, 8, 128, BF16, marks=SLOW),
        pytest.param(500, 16, 24, BF16, marks=SLOW),
        pytest.param(128, 16, 2, BF16, marks=SLOW),
        pytest.param(2**40, 3, 64, BF16, marks=SLOW),
    ],
    ids=str,
)
def test_a_window(window, heads, page_size, dtype, backend):
    config = changed(SMALL_V3, num_attention_heads=heads)
    cache, batch = filled(config, MIXED, dtype, page_size, layout=layout_for(backend))
    cache = free_early_pages(cache, batch, min(window, 1000))
    assert_attends(queries(config, 31), cache, batch, backend, window=window)


@SLOW_ON_GPU
def test_a_chunk_longer_than_its_window(backend):
    cache, batch = filled(SMALL_V3, [(400, 530)], page_size=32, layout=layout_for(backend))
    assert_attends(
        queries(SMALL_V3, 400), free_early_pages(cache, batch, 64), batch, backend, window=64
    )


def test_sinks_count_once_in_a_merge():
    (cache, batch), q = filled(SMALL_V3, [(3, 90)], F32), queries(SMALL_V3, 4, F32)
    sinks = np.array([2.0, -np.inf, 40.0], F32)
    whole = assert_attends(q, cache, batch, {}, sinks=sinks)
    np.testing.assert_array_equal(whole.lse[3], sinks)
    halves = [
        mla.paged_attention(
            *q, cache, *batch, sm_scale=0.2, indices=[range(n, 90, 2)] * 4, sinks=own
        )
        for n, own in enumerate([sinks, None])
    ]
    merged = mla.merge_attention(*(jnp.stack([vars(h)[n] for h in halves]) for n in ("out", "lse")))
    assert token_errors(merged.out, whole.out).max() < 1e-5


def with_entries(ratio, sequences, backend, dtype=BF16, page_size=8, **fields):
    """A state that has the entries of the new tokens too."""
    config = v4_config(ratio, **fields)
    cache, (table, kv_lens, _), _ = state_before(
        config, [(0, keys) for _, keys in sequences], dtype, page_size, layout=layout_for(backend)
    )
    cu_q_lens = np.append(0, np.cumsum([new for new, _ in sequences]))
    q = normal(cu_q_lens[-1] + 1, config.num_attention_heads, config.head_dim)
    return (q, None), cache, (table, kv_lens, cu_q_lens)


@pytest.mark.parametrize(
    ("ratio", "sequences", "dtype", "page_size"),
    [
        (128, [(1, 9000), (1, 127), (1, 128)], BF16, 2),
        pytest.param(8, [(30, 700), (0, 40), (9, 9), (2, 7)], ROWS, 80, marks=SLOW_ON_TPU),
    ],
    ids=["decode", "chunks"],
)
def test_a_token_sees_the_entries_of_complete_groups(ratio, sequences, dtype, page_size, backend):
    assert_attends(*with_entries(ratio, sequences, backend, dtype, page_size), backend)


def test_entries_that_are_not_causal():
    assert_attends(
        *with_entries(8, [(30, 20), (2, 100)], {"implementation": "xla"}), {}, causal=False
    )


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=SLOW), ROWS], ids=str)
@pytest.mark.parametrize(
    "sequences",
    [[(1, 3000), (1, 3)], pytest.param([(24, 130)], marks=SLOW_IN_KERNELS)],
    ids=["decode", "chunk"],
)
def test_a_selection_of_entries(sequences, dtype, backend):
    q, cache, batch = with_entries(4, sequences, backend, dtype, 64, head_dim=256)
    indices = np.random.default_rng(0).integers(-1, sequences[0][1] // 4 + 2, (len(q[0]), 40))
    assert_attends(q, cache, batch, backend, indices=indices)


def test_the_reference_by_hand():
    """With q of zeros, every key that is seen has the weight of a sink of zero."""
    cache = mla.init_cache(v4_config(0), 1, dtype=F32)
    cache = reference.write_cache(cache, np.eye(128, dtype=F32)[:6], None, range(6))
    batch, q = ([[0]], [6], [0, 1]), np.zeros((1, 1, 128), F32)
    got = reference.paged_attention(q, None, cache, *batch, 1.0, sinks=np.zeros(1), window=3)
    np.testing.assert_allclose(got.out[0, 0, :7], [0, 0, 0, 0.25, 0.25, 0.25, 0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0}, ValueError, "window is 0, expected a positive integer"),
        ({"window": 4, "causal": False}, ValueError, "window was given with causal=False"),
        ({"window": 4, "indices": [[0]]}, ValueError, "with indices.*merge_attention"),
        ({"sinks": np.zeros(3, F32)}, ValueError, r"sinks has shape \(3,\), expected \[heads=4\]"),
        ({"sinks": np.zeros(4, np.int32)}, TypeError, "sinks has dtype int32"),
        ({"q_rope": normal(1, 4, 64)}, ValueError, r"q_rope has shape .* rope=0\]"),
        (
            {"cache": mla.init_cache(v4_config(4), 1, window_pages=1), "window": 128},
            ValueError,
            "whole state.* pass cache.window_rows",
        ),
        (
            {"cache": mla.init_cache(v4_config(0), 1, window_pages=1)},
            ValueError,
            "pass cache.window_rows",
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_input(options, error, message):
    arguments = dict(q_nope=normal(1, 4, 128), q_rope=None, cache=mla.init_cache(v4_config(0), 1))
    arguments |= dict(page_table=[[0]], kv_lens=[1], cu_q_lens=[0, 1], sm_scale=1)
    with pytest.raises(error, match=message):
        mla.paged_attention(**arguments | options)
