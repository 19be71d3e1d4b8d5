"""`paged_attention` over a selection. The lengths decide whether it is masked or gathered."""

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.cache import row_blocks
from tests import reference
from tests.batches import assert_attends, filled, layout_for, queries
from tests.support import (
    BF16,
    F32,
    FP8,
    INT8,
    NO_FLOAT32_ON_GPU,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    XLA,
    assert_same_bytes,
    changed,
    stages_of,
    targeting,
)

# Most keys of these are selected, and many tokens share them.
SHARED = (21, 150), (0, 9), (13, 13), (1, 70)
# Of these, few are.
LONG = (1, 2100), (2, 1300), (1, 5)


def chosen(batch, k, seed=0, spare_rows=1):
    """Up to k keys of each token, in any order."""
    rng, rows = np.random.default_rng(seed), []
    for keys, new in zip(batch[1], np.diff(batch[2]), strict=True):
        for seen in range(keys - new + 1, keys + 1):
            rows.append(rng.permutation(np.append(rng.permutation(seen), [-1] * k)[:k]))
    return np.array([*rows, *[np.arange(k)] * spare_rows], np.int32)


def only_selected(cache, batch, indices):
    """Every other row becomes NaN, which a mask would not hide."""
    keep = np.zeros(cache.num_pages * cache.page_size, bool)
    for rows, slots in reference.live_sequences(cache, *batch):
        keep[slots[indices[rows][indices[rows] >= 0]]] = True
    others = np.flatnonzero(~keep)
    rows = (np.full((len(others), width), np.nan, F32) for width in cache.widths)
    return mla.write_cache(cache, *rows, others, **XLA)


@pytest.mark.parametrize(
    ("heads", "dtype", "page_size"),
    [
        pytest.param(3, BF16, 128, marks=SLOW_IN_KERNELS),
        (64, "fp8_ds_mla", 16),
        pytest.param(16, FP8, 32, marks=SLOW_IN_KERNELS),
    ],
    ids=str,
)
def test_under_a_mask(heads, dtype, page_size, backend):
    config = changed(SMALL_V3, num_attention_heads=heads)
    cache, batch = filled(config, SHARED, dtype, page_size, layout=layout_for(backend))
    indices = chosen(batch, 100)
    indices[3], indices[20, 1:], indices[20, 0] = -1, -1, 149  # none, and only in the last block
    assert_attends(queries(config, len(indices)), cache, batch, backend, indices=indices)


@pytest.mark.parametrize(
    ("heads", "dtype", "page_size"),
    [
        (3, BF16, 128),
        pytest.param(64, BF16, 16, marks=SLOW_IN_KERNELS),
        (64, "fp8_ds_mla", 64),
        pytest.param(16, "fp8_ds_mla", 8, marks=SLOW),
        pytest.param(8, FP8, 32, marks=SLOW),
    ],
    ids=str,
)
def test_long_decodes_read_only_their_selected_rows(heads, dtype, page_size, backend):
    config = changed(SMALL_V3, num_attention_heads=heads, kv_lora_rank=256)
    cache, batch = filled(config, LONG, dtype, page_size, layout=layout_for(backend))
    indices = chosen(batch, 140 if backend["implementation"] == "gpu" else 70)
    indices[2] = -1
    cache = only_selected(cache, batch, indices)
    assert_attends(queries(config, len(indices)), cache, batch, backend, indices=indices)


def test_a_decode_gathers_before_a_mask_would_read_two_and_a_half_times_its_rows(backend):
    cache, batch = filled(SMALL_V3, [(1, 100)], layout=layout_for(backend))
    indices = chosen(batch, 44)
    cache = only_selected(cache, batch, indices)
    assert_attends(queries(SMALL_V3, 2), cache, batch, backend, indices=indices)


@pytest.mark.parametrize(
    ("layout", "dtype", "rope"),
    [
        ("split", INT8, 32),
        pytest.param("split", BF16, 32, marks=SLOW),
        pytest.param("packed", BF16, 0, marks=SLOW_IN_KERNELS),
        pytest.param("packed", F32, 32, marks=NO_FLOAT32_ON_GPU),
        pytest.param(
            "nz", BF16, 32, marks=[pytest.mark.refused_on("gpu", "reads the layouts"), SLOW_ON_TPU]
        ),
    ],
    ids=str,
)
def test_other_caches(layout, dtype, rope, backend):
    config = changed(SMALL_V3, qk_rope_head_dim=rope)
    cache, batch = filled(config, [(1, 900), (1, 3)], dtype, layout=layout)
    q = queries(config, 3, F32 if dtype == F32 else BF16)
    assert_attends(q, cache, batch, backend, indices=chosen(batch, 20))


@pytest.mark.parametrize("sequences", [[(12, 20)], [(2, 900)]], ids=["masked", "gathered"])
def test_negative_repeated_and_future_indices_are_ignored(sequences, backend):
    cache, batch = filled(SMALL_V3, sequences, layout=layout_for(backend))
    clean, ((new, keys),) = chosen(batch, 16, spare_rows=0), sequences
    future = keys - new + 1 + np.arange(new)[:, None]
    odd = np.broadcast_to([-2, -(2**31), 2**31 - 1, keys, 10**6], (new, 5))
    dirty = jnp.array(np.concatenate([clean[:, :5], odd, clean, future, clean[:, ::-1]], axis=1))
    got = assert_attends(queries(SMALL_V3, new), cache, batch, backend, indices=dirty)
    want = reference.paged_attention(*queries(SMALL_V3, new), cache, *batch, 0.2, indices=clean)
    np.testing.assert_allclose(got.lse, want.lse, rtol=1e-5, atol=1e-5)


def test_indices_past_32_bits_do_not_wrap():
    cache, batch = filled(SMALL_V3, [(1, 9)])
    got, want = (
        mla.paged_attention(*queries(SMALL_V3, 1), cache, *batch, sm_scale=1, indices=indices)
        for indices in ([[2, 2**32 + 1, 3 - 2**32, 2**70]], [[2, -1, -1, -1]])
    )
    assert_same_bytes(got, want)


@SLOW_ON_GPU
@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=SLOW)])
def test_in_blocks_of_rows(causal, backend, monkeypatch, retrace):
    monkeypatch.setattr(row_blocks, "_BLOCK_PAIRS", 1)
    cache, batch = filled(SMALL_V3, [(11, 40), (1, 200), (5, 5)], layout=layout_for(backend))
    indices = chosen(batch, 30, spare_rows=9)
    q = queries(SMALL_V3, len(indices))
    assert_attends(q, cache, batch, backend, indices=indices, causal=causal)


@SLOW_IN_KERNELS
def test_a_stacked_cache(backend):
    options = dict(layout=layout_for(backend))
    (first, batch), (second, _) = (filled(SMALL_V3, [(1, 700)], **options) for _ in range(2))
    arrays = jnp.stack([jnp.full_like(first.arrays[0], np.nan), second.arrays[0]])
    stack, q = mla.wrap_cache(SMALL_V3, arrays, **options), queries(SMALL_V3, 2)
    options = dict(sm_scale=0.2, indices=chosen(batch, 20), **backend)
    want = mla.paged_attention(*q, second, *batch, **options)
    assert_same_bytes(mla.paged_attention(*q, stack, *batch, layer=1, **options), want)
    missing = mla.paged_attention(*q, stack, *batch, layer=jnp.int32(7), **options).out
    assert jnp.isnan(missing[0]).all() and not missing[1].any()


def test_a_tpu_masks_where_it_cannot_fetch_a_row():
    def stages(layout):
        cache, batch = filled(SMALL_V3, LONG, layout=layout)
        arguments = *queries(SMALL_V3, 5), cache, *batch
        with targeting("TPU v6e"):
            options = dict(sm_scale=1, indices=chosen(batch, 9), implementation="tpu")
            found = stages_of(mla.paged_attention, *arguments, **options)
        return {name: stage.implementation for name, stage in found.items()}

    assert stages("packed") == {"masked_attention": "tpu", "gathered_attention": "tpu"}
    assert stages("transposed") == {"masked_attention": "tpu"}


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        (np.zeros((3, 4), np.int32), r"indices has shape \(3, 4\), expected \[tokens=2, k\]"),
        (np.zeros((2, 0), np.int32), "column count of indices is 0"),
        (np.zeros((2, 4), F32), "indices has dtype float32, expected int"),
        (jnp.zeros((2, 4), bool), "indices has dtype bool, expected int"),
    ],
)
def test_bad_indices(indices, message):
    cache, batch = filled(SMALL_V3, [(2, 9)])
    with pytest.raises((ValueError, TypeError), match=message):
        mla.paged_attention(*queries(SMALL_V3, 2), cache, *batch, sm_scale=1, indices=indices)
