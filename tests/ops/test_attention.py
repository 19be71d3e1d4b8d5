import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.batches import assert_attends, describe, filled, queries
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    INT8,
    NO_FLOAT32_ON_GPU,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    SMALL_V4,
    XLA,
    assert_same_bytes,
    changed,
    targeting,
)

# (new tokens, keys): decode, nothing at all, prefill, a draft, an idle sequence, a padded decode
# slot, a later chunk of a prefill, and decode that ends on a page's edge.
MIXED = [(1, 130), (0, 0), (7, 7), (3, 257), (0, 50), (1, 0), (21, 140), (1, 128)]
TOKENS = 37  # the last three are padding
NOT_READ_ON_GPU = pytest.mark.refused_on("gpu", "attention reads the layouts")


@pytest.mark.parametrize(
    ("layout", "dtype", "options"),
    [
        pytest.param("packed", BF16, {}, marks=SLOW_ON_GPU),
        ("packed", FP8, {"page_size": 16}),
        pytest.param("packed", BF16, {"packing": 32}, marks=SLOW_IN_KERNELS),
        pytest.param("rows", BF16, {}, marks=SLOW_ON_TPU),
        pytest.param("transposed", FP8, {}, marks=NOT_READ_ON_GPU),
        pytest.param("split", INT8, {}, marks=SLOW_ON_GPU),
        pytest.param("nz", INT8, {}, marks=NOT_READ_ON_GPU),
    ],
    ids=str,
)
def test_a_mixed_batch(backend, layout, dtype, options):
    cache, batch = filled(SMALL_V3, MIXED, dtype, layout=layout, **options)
    q = queries(SMALL_V3, TOKENS)
    q[0][-3:] = np.nan
    got = assert_attends(q, cache, batch, backend)
    assert not np.asarray(got.out)[[11, 34, 35, 36]].any()
    assert not cache.arrays[0].is_deleted()


@pytest.mark.parametrize(
    ("heads", "dtype", "sequences"),
    [
        pytest.param(
            128, F32, [(2, 1030), (1, 2048), (19, 19), (1, 2700)], marks=NO_FLOAT32_ON_GPU
        ),
        pytest.param(20, BF16, [(1, 1), (70, 1060)], marks=SLOW),
        (128, BF16, [(1, 1030), (2, 140)]),
        pytest.param(1, BF16, [(1, 300)], marks=SLOW_ON_GPU),
        pytest.param(72, BF16, [(2, 600)], marks=SLOW_IN_KERNELS),
        pytest.param(1, F32, [(1, 1500)], marks=[NO_FLOAT32_ON_GPU, SLOW]),
    ],
)
def test_several_blocks_and_tiles(backend, heads, dtype, sequences):
    config = changed(SMALL_V3, num_attention_heads=heads)
    cache, batch = filled(config, sequences, dtype, layout="packed")
    assert_attends(queries(config, batch[2][-1], dtype), cache, batch, backend)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "options"),
    [
        (F16, F16, {"layout": "rows", "page_size": 5}),
        (F32, FP8, {"layout": "nz", "page_size": 1}),
        (BF16, F32, {"layout": "split", "page_size": 600}),
    ],
)
def test_xla_takes_any_float_and_page(dtype, cache_dtype, options):
    cache, batch = filled(SMALL_V3, MIXED, cache_dtype, **options)
    assert_attends(queries(SMALL_V3, TOKENS, dtype), cache, batch, XLA)


def test_xla_as_it_runs_on_an_accelerator():
    """There it takes short pieces in groups."""
    sequences = [*MIXED, *((1 + n % 9 // 8, 13 * n + 2) for n in range(45))]
    cache, batch = filled(SMALL_V3, sequences, F32, 16)
    with targeting("NVIDIA A100", "gpu"):
        assert_attends(queries(SMALL_V3, batch[2][-1] + 1, F32), cache, batch, XLA)


@pytest.mark.parametrize("dtype", [BF16, F16, FP8], ids=str)
def test_a_cpu_rounds_the_weights_as_an_accelerator_does(dtype):
    cache, batch = filled(SMALL_V3, [(1, 40), (3, 90), (1, 7)], dtype=dtype)
    q = [part.astype(F16 if dtype == F16 else BF16) for part in queries(SMALL_V3, 5)]
    got = mla.paged_attention(*q, cache, *batch, sm_scale=0.2, **XLA)
    with targeting("NVIDIA H100", "gpu"):
        want = mla.paged_attention(*q, cache, *batch, sm_scale=0.2, **XLA)
    assert np.mean(np.asarray(got.out) == np.asarray(want.out)) > 0.98


def test_without_the_causal_mask(backend):
    """A sequence may then have fewer keys than rows."""
    sequences = [(9, 3), (1, 130), (2, 0), (0, 7), (21, 140)]
    cache, batch = filled(SMALL_V3, sequences, layout="packed")
    got = assert_attends(queries(SMALL_V3, 34), cache, batch, backend, causal=False)
    assert np.isfinite(got.lse[:10]).all() and np.isneginf(got.lse[10:12]).all()


def test_traced_lengths_may_have_fewer_keys_than_rows_only_without_the_mask():
    cache, batch = filled(SMALL_V3, [(4, 3)])
    arguments = *queries(SMALL_V3, 4), cache, *map(jnp.array, batch)
    assert np.isfinite(mla.paged_attention(*arguments, sm_scale=1, causal=False).lse).all()
    assert np.isnan(mla.paged_attention(*arguments, sm_scale=1).lse).all()


@SLOW_ON_GPU
def test_large_scores_do_not_overflow(backend):
    cache, batch = filled(SMALL_V3, MIXED, layout="packed")
    assert_attends(queries(SMALL_V3, TOKENS), cache, batch, backend, sm_scale=8.0)


@SLOW_ON_GPU
def test_a_nan_key_stays_in_its_sequence(backend):
    cache, batch = filled(SMALL_V3, MIXED, layout="packed")
    q = queries(SMALL_V3, TOKENS)
    clean = mla.paged_attention(*q, cache, *batch, sm_scale=0.2, **backend).out
    bad_row = jnp.full((1, 128), jnp.nan), jnp.zeros((1, 32))
    cache = mla.write_cache(cache, *bad_row, [batch[0][3, 1] * 128 + 100])
    got = np.asarray(mla.paged_attention(*q, cache, *batch, sm_scale=0.2, **backend).out)
    assert np.isnan(got[8:11].astype(F32)).all()
    assert_same_bytes(np.delete(got, range(8, 11), 0), np.delete(clean, range(8, 11), 0))


@pytest.mark.parametrize(("tokens", "sequences"), [(0, [(0, 9)]), (2, [])])
def test_nothing_to_attend(backend, tokens, sequences):
    cache, batch = filled(SMALL_V3, sequences, layout="packed")
    got = mla.paged_attention(*queries(SMALL_V3, tokens), cache, *batch, sm_scale=1, **backend)
    assert_same_bytes(got.out, np.zeros((tokens, 3, 128), BF16))
    assert_same_bytes(got.lse, np.full((tokens, 3), -np.inf, F32))


def test_temporaries_ignore_the_context():
    config = mla.preset("deepseek-v3", num_attention_heads=16)

    def temporaries(keys, dtype):
        pages, batch = describe([(1, keys), (63, keys)], 128)
        scale = 0.1 if dtype.itemsize == 1 else None
        cache = jax.eval_shape(lambda: mla.init_cache(config, pages, dtype=dtype, scale=scale))
        lowered = jax.jit(mla.paged_attention).lower(
            *queries(config, 64), cache, *batch, sm_scale=0.1
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    for dtype in (BF16, FP8, INT8):
        assert temporaries(40_960, dtype) <= temporaries(4096, dtype) + 4096


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_q_lens": [1, 2, 4]}, ValueError, r"cu_q_lens\[0\] is 1, expected 0"),
        ({"cu_q_lens": [0, 3, 2]}, ValueError, r"cu_q_lens\[2\] is 2, expected no less"),
        ({"cu_q_lens": [0, 1, 5]}, ValueError, r"cu_q_lens\[2\] is 5, expected at most the 4"),
        ({"cu_q_lens": [0, 4]}, ValueError, r"cu_q_lens has shape \(2,\), expected .*=3"),
        ({"kv_lens": [1, 2]}, ValueError, r"kv_lens\[1\] is 2, expected 0, or at least its new"),
        ({"kv_lens": [-1, 3]}, ValueError, r"kv_lens\[0\] is -1"),
        ({"kv_lens": [1, 257]}, ValueError, r"kv_lens\[1\] is 257, expected 0 to 256"),
        ({"kv_lens": [1.0, 3.0]}, TypeError, "kv_lens has dtype float64"),
        (
            {"kv_lens": [129, 3]},
            ValueError,
            r"page_table\[0, 1\] is -1, expected one of .* 3 pages",
        ),
        ({"page_table": [[2**32, 0], [1, 2]]}, ValueError, r"page_table\[0, 0\] is 4294967296"),
        ({"page_table": [[0], [1, 2]]}, ValueError, "page_table has rows of unequal length"),
        ({"page_table": [0, 1]}, ValueError, r"page_table has shape \(2,\)"),
        ({"page_table": jnp.zeros((2, 2))}, TypeError, "page_table has dtype float32"),
        ({"q_nope": np.zeros((4, 3, 48), BF16)}, ValueError, "q_nope has shape .* latent=128"),
        ({"q_rope": np.zeros((4, 2, 32), BF16)}, ValueError, "q_rope has shape .* heads=3"),
        ({"q_rope": np.zeros((4, 3, 32), F32)}, TypeError, "q_rope has dtype float32"),
        ({"sm_scale": None}, TypeError, "sm_scale must be a number"),
        ({"cache": mla.init_cache(SMALL_V4, 3)}, ValueError, "q_rope has shape .* rope=0"),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(zip(("q_nope", "q_rope"), queries(SMALL_V3, 4), strict=True))
    arguments |= dict(page_table=[[0, -1], [1, 2**40]], kv_lens=[1, 3], cu_q_lens=[0, 1, 4])
    arguments |= dict(cache=mla.init_cache(SMALL_V3, 3), sm_scale=1.0)
    assert mla.paged_attention(**arguments).out.shape == (4, 3, 128)
    with pytest.raises(error, match=message):
        mla.paged_attention(**arguments | change)
