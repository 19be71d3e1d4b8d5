"""The TPU kernels of sparse attention, with other tilings and odd shapes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.cache.batch import make_batch
from mla_jax.cache.cache import cache_arrays
from mla_jax.cache.host_batch import GivenBatch
from mla_jax.ops.indexer.scoring import Queries, score_operands
from mla_jax.ops.indexer.stages_alone import run_scores
from mla_jax.runtime.stages import use_tilings
from pallas_kernels.common.device import interpreter
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.index_scores.entry import index_scores
from pallas_kernels.index_scores.tpu_tiling import TpuTiling as ScoreTiling
from pallas_kernels.paged_attention.tpu_gather import SlotRows
from pallas_kernels.paged_attention.tpu_tiling import TpuTiling as AttentionTiling
from pallas_kernels.top_k.tpu_tiling import TpuTiling as TopKTiling
from tests import reference
from tests.batches import assert_attends, filled, queries
from tests.ops.test_selection import chosen, only_selected
from tests.shapes import batch_shapes, spec
from tests.support import (
    BF16,
    F32,
    FP8,
    INTERPRETED,
    SMALL_V3,
    SMALL_V32,
    changed,
    normal,
    stages_of,
    targeting,
)

V32, ROWS = mla.preset("deepseek-v3.2"), "fp8_ds_mla"
CONTEXT = 131_072


def cache_shapes(dtype, page_size=128, layout="packed", **options):
    scale = 0.1 if dtype == FP8 else None
    pages = 4 * CONTEXT // page_size
    return jax.eval_shape(
        lambda: mla.init_cache(V32, pages, page_size, dtype, layout=layout, scale=scale, **options)
    )


def assert_selects(scores, k, lengths):
    got = mla.top_k(scores, k, lengths, **INTERPRETED)
    np.testing.assert_array_equal(got, reference.top_k(scores, k, lengths))


def test_top_k_in_small_steps_after_a_longer_tile():
    """The second tile must not see the first one's flags, and the third has no scores."""
    lengths = np.array([5000] * 8 + [0, 1, 299, 300, 301, 1023, 1024, 1025] + [0] * 3)
    with use_tilings({"top_k": TopKTiling(block_columns=1024, block_ranks=128)}):
        assert_selects(np.round(normal(19, 5000, dtype=F32), 1), 300, lengths)


def test_top_k_of_over_128_groups_with_full_and_empty_ones():
    keys = 135_000
    scores = normal(4, keys, dtype=F32)
    scores[1], scores[2, -1500:] = np.arange(keys), 9
    scores[3], scores[3, ::1025] = 0, 1
    assert_selects(scores, 2048, None)


@pytest.mark.parametrize("lengths", [[9000], [70, 8193], [9000, 0, 301]], ids=str)
def test_top_k_of_too_few_rows_to_fill_the_sublanes(lengths):
    scores = normal(len(lengths), 9000, dtype=F32)
    for own in (scores, np.round(scores, 1)):
        assert_selects(own, 300, np.array(lengths))


def test_top_k_refuses_rows_past_vmem():
    with targeting("TPU7x"):
        fits = stages_of(mla.top_k, spec((8, 2**18), F32), 2048, implementation="tpu")
        too_long = stages_of(mla.top_k, spec((8, 2**20), F32), 2048)
    assert fits["top_k"].implementation == "tpu"
    assert "rows of 1,048,576 scores, with k = 2,048, do not fit" in too_long["top_k"].reason


def assert_scores(run, keys, batch, heads):
    tokens = batch[2][-1]
    q, head_weights = normal(tokens, heads, *keys.widths), normal(tokens, heads, dtype=F32)
    want = reference.index_scores(q, head_weights, keys, *batch)
    got, is_seen = run(q, head_weights)[:, : want.shape[1]], np.isfinite(want)
    sizes = reference.index_scores(abs(q), abs(head_weights), keys, *batch).max(axis=1)
    errors = np.abs(np.where(is_seen, got, 0) - np.where(is_seen, want, 0)).max(axis=1)
    np.testing.assert_array_less(errors, 1e-6 * sizes)


@pytest.mark.parametrize(
    ("dtype", "page_size", "layout", "heads"),
    [(FP8, 32, "packed", 5), (FP8, 256, "rows", 8), (BF16, 128, "transposed", 1)],
    ids=str,
)
def test_scores_in_small_blocks_through_a_window(dtype, page_size, layout, heads):
    """Pieces fill a tile, share one, and are lone tokens. Their last blocks are full or not."""
    sequences = [(1, 512), (0, 7), (22, 530), (3, 40), (1, 300)]
    options = dict(page_size=page_size, layout=layout, indexer_dtype=dtype)
    cache, (table, *lengths) = filled(SMALL_V32, sequences, **options)
    batch = np.pad(table, [(0, 0), (0, 24_000 // page_size if page_size == 32 else 0)]), *lengths
    tiling = ScoreTiling(8, 256 // page_size, max(128 // page_size, 1), table_window=2048)

    def run(q, head_weights):
        return run_scores(q, head_weights, cache.indexer, *batch, **INTERPRETED)

    with use_tilings({"index_scores": tiling}):
        assert_scores(run, cache.indexer, batch, heads)


@pytest.mark.parametrize(
    ("layers", "page_size", "keys"),
    [(3, 128, 600), (8, 128, 600), (3, 64, 600), (3, 256, 3500), (16, 256, 600), (3, 256, 600)],
    ids=["pages", "layers", "copied", "wide pages", "wide layers", "wide and copied"],
)
def test_scales_of_a_stack_in_each_order(layers, page_size, keys):
    options = dict(page_size=page_size, layout="packed", indexer_dtype=FP8)
    cache, batch = filled(SMALL_V32, [(2, keys)], **options)
    stack = jax.tree.map(
        lambda array: jnp.full((layers, *array.shape), np.nan, array.dtype).at[2].set(array),
        cache.indexer,
    )

    @jax.jit
    def run(q, head_weights):
        own = make_batch(len(q), stack, GivenBatch(*map(jnp.array, batch)))
        layer = LayerIndex(jnp.array([2]), layers)
        operands = score_operands(Queries(q, head_weights), stack, own, layer)
        device = interpreter("tpu")
        return index_scores(operands, ScoreTiling.default(operands, device), device)

    with targeting("TPU v6e"):
        assert_scores(run, cache.indexer, batch, heads=8)


def test_scores_refuse_scales_that_do_not_fill_lanes():
    keys = cache_shapes(ROWS, page_size=48).indexer
    arguments = spec((1, 64, 128), BF16), spec((1, 64), F32), keys, *batch_shapes(1, 100)
    with pytest.raises(ValueError, match="Use a page size that divides 128"):
        jax.eval_shape(functools.partial(run_scores, **INTERPRETED), *arguments)


def test_a_mask_over_several_words_blocks_and_tiles():
    cache, batch = filled(SMALL_V3, [(10, 4300), (1, 512)], layout="packed")
    indices = chosen(batch, 200)
    tiling = AttentionTiling(8, 4, block_pages=4, strip_pages=2, lone_pages=1, table_window=2048)
    with use_tilings({"masked_attention": tiling}):
        assert_attends(queries(SMALL_V3, 12), cache, batch, INTERPRETED, indices=indices)


@pytest.mark.parametrize(
    ("layout", "dtype", "page_size", "k"),
    [
        ("packed", ROWS, 16, 270),
        ("rows", BF16, 64, 130),
        ("rows", FP8, 24, 20),
        ("packed", BF16, 1, 20),
    ],
    ids=str,
)
def test_a_gather_in_small_blocks_through_a_window(layout, dtype, page_size, k):
    """The first has whole groups, the next two rows of words, and the last pages on sublanes."""
    config = changed(SMALL_V3, qk_rope_head_dim=128)
    sequences = [(1, 15 * k + 1), (0, 6), (1, 3)]
    cache, batch = filled(config, sequences, dtype, page_size, layout=layout)
    indices = np.pad(chosen(batch, k), [(0, 0), (0, 1200)], constant_values=-1)
    cache = only_selected(cache, batch, indices)
    tiling = AttentionTiling(8, 1, 256, strip_pages=128, lone_pages=128, table_window=2048)
    with use_tilings({"gathered_attention": tiling}):
        assert_attends(queries(config, 3), cache, batch, INTERPRETED, indices=indices)


@pytest.mark.parametrize(
    ("dtype", "row_bytes", "fetched"), [(BF16, 1152, 2560), (ROWS, 656, 1536)], ids=str
)
def test_a_gather_fetches_at_most_two_and_a_half_rows_for_each(dtype, row_bytes, fetched):
    (cache,) = cache_arrays(cache_shapes(dtype))
    rows, shifts, *_ = SlotRows.of(cache).scratch(keys=128)
    assert np.prod(rows.shape[2:]) * jnp.dtype(rows.dtype).itemsize == fetched
    assert fetched + jnp.dtype(shifts.dtype).itemsize <= 2.5 * row_bytes


def test_rows_in_bytes_are_refused_with_the_cure():
    cache, batch = filled(SMALL_V3, [(1, 9)], ROWS, layout="rows")
    with pytest.raises(
        ValueError, match='cannot read fp8_ds_mla rows as bytes. Use layout="packed"'
    ):
        mla.paged_attention(*queries(SMALL_V3, 1), cache, *batch, sm_scale=1, **INTERPRETED)


def test_pages_on_sublanes_must_fill_whole_tiles():
    cache, batch = filled(SMALL_V3, [(1, 306)], page_size=1, layout="packed")
    with pytest.raises(ValueError, match="needs a multiple of 8 pages, not 308"):
        mla.paged_attention(*queries(SMALL_V3, 1), cache, *batch, sm_scale=1, **INTERPRETED)
