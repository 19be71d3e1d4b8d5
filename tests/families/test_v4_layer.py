"""`attention_layer` in DeepSeek-V4."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.cache.page_ends import UNKNOWN_END
from mla_jax.models.synthetic import random_arrays
from pallas_kernels.common.records import nbytes
from tests import reference
from tests.batches import layout_for
from tests.ops.test_indexer import assert_is_a_best_selection
from tests.support import (
    BF16,
    F32,
    FP8,
    INT8,
    SLOW,
    SLOW_IN_KERNELS,
    SMALL_V3,
    assert_same_bytes,
    normal,
    on_host,
    sampled,
    small_weights,
    stages_of,
    token_errors,
)
from tests.v4 import MIXED, RATIOS, assert_same_state, state_before, two_layers, v4_config

ROWS = "fp8_ds_mla"


def assert_layer_matches(weights, state, backend, indices=None, limit=1e-2, dtype=BF16):
    """Two rows are padding. A code of an 8-bit cache may round either way, which moves a row."""
    (cache, batch, window_table), config = state, weights.config
    x, before = normal(batch[2][-1] + 2, config.hidden_size, dtype=dtype), on_host(cache)
    options = dict(window_table=window_table, **backend)
    got = mla.attention_layer(x, weights, cache, *batch, indices, **options)
    want = reference.v4_layer(x, weights, before, *batch, window_table, got.indices)
    assert got.out.dtype == dtype and token_errors(got.out, want.out).max() < limit
    assert_same_state(got.cache, want.cache, 3 * limit)
    if indices is None and config.index_topk:
        q_latent = reference.mla_prolog(x, weights, None, None).q_latent.astype(dtype)
        best = reference.indexer(x, q_latent, weights, on_host(got.cache), *batch)
        assert_is_a_best_selection(got.indices, best, 5e-2)
    return got


@pytest.mark.parametrize(
    ("ratio", "quant", "dtype"),
    [
        pytest.param(0, "fp8_block", BF16, marks=SLOW_IN_KERNELS),
        (4, "fp8_block", ROWS),
        pytest.param(128, "int8", BF16, marks=SLOW_IN_KERNELS),
        pytest.param(0, None, ROWS, marks=SLOW),
        pytest.param(4, "fp8", BF16, marks=SLOW),
        pytest.param(128, "int8_static", FP8, marks=SLOW),
        pytest.param(128, None, ROWS, marks=SLOW),
    ],
    ids=str,
)
def test_a_mixed_batch(ratio, quant, dtype, backend):
    config = v4_config(ratio)
    state = state_before(config, MIXED, dtype, page_size=32, layout=layout_for(backend))
    weights = small_weights(config, quant, input_norm=True)
    assert_layer_matches(weights, state, backend, limit=1e-2 if quant == "fp8_block" else 2e-2)


@pytest.mark.parametrize(
    ("ratio", "fields", "options"),
    [
        pytest.param(4, {}, {"dtype": F32, "page_size": 1, "window_page_size": 4}, marks=SLOW),
        (4, {"rope_order": "halves", "sliding_window": 5}, {"dtype": F32, "window_page_size": 24}),
        pytest.param(
            128,
            {"sliding_window": 40},
            {"dtype": F32, "page_size": 2, "window_page_size": 64},
            marks=SLOW,
        ),
        pytest.param(
            12,
            {"qk_rope_head_dim": 0, "o_groups": 8},
            {"dtype": F32, "layout": "transposed"},
            marks=SLOW,
        ),
        (0, {"rope_interleave": False}, {"dtype": F32, "layout": "nz"}),
    ],
    ids=str,
)
def test_other_shapes_in_float32(ratio, fields, options):
    config = v4_config(ratio, **fields)
    weights = small_weights(config, None, dtype=F32)
    assert_layer_matches(weights, state_before(config, MIXED, **options), {}, limit=2e-5, dtype=F32)


@SLOW
def test_an_int8_cache():
    config = v4_config(4)
    assert_layer_matches(small_weights(config, None), state_before(config, MIXED, INT8), {})


@pytest.mark.parametrize("ratio", [4, pytest.param(128, marks=SLOW)])
def test_long_chunks_in_blocks_of_rows(ratio, monkeypatch, retrace):
    monkeypatch.setattr("mla_jax.cache.row_blocks._BLOCK_PAIRS", 2**14)
    config = v4_config(ratio)
    state = state_before(config, [(300, 700), (0, 0), (1, 128), (140, 140)])
    assert_layer_matches(small_weights(config, None), state, {})


def test_a_table_within_index_topk_needs_no_scores():
    config = v4_config(4, index_topk=512)
    weights, (cache, batch, table) = small_weights(config, None), state_before(config, MIXED)
    stages = stages_of(
        mla.attention_layer, normal(29, 256), weights, cache, *batch, window_table=table
    )
    assert "paged_attention" in stages and "top_k" not in stages
    got = assert_layer_matches(weights, (cache, batch, table), {})
    assert (got.indices >= 0).sum(axis=1)[:5].tolist() == [160, 63, 64, 64, 29]


@pytest.mark.parametrize("ratio", [pytest.param(4, marks=SLOW), 128])
def test_given_indices_count_entries(ratio):
    config, indices = v4_config(ratio), np.array([[1, 1, 99, 0]] * 4)
    state = state_before(config, [(2, 2 * ratio)])
    got = assert_layer_matches(small_weights(config, None), state, {}, indices)
    np.testing.assert_array_equal(got.indices, [[0, -1, -1, -1], [0, 1, -1, -1]] + [[-1] * 4] * 2)


@SLOW_IN_KERNELS
def test_biases_are_added_but_not_to_padding(backend):
    config = v4_config(128)
    arrays = random_arrays(jax.random.key(0), config, BF16, False)
    for name in ("compressor_gate_proj", "compressor_kv_proj", "o_a_proj", "o_b_proj"):
        arrays[name] = mla.quantize(arrays[name], None, bias=normal(len(arrays[name])))
    state = state_before(config, [(2, 128)], layout=layout_for(backend))
    assert (
        not assert_layer_matches(mla.make_weights(config, **arrays), state, backend).out[2:].any()
    )


@pytest.mark.parametrize(
    ("ratio", "quant"),
    [
        (0, None),
        (4, None),
        pytest.param(128, None, marks=SLOW),
        pytest.param(4, "int8_static", marks=SLOW),
    ],
)
def test_the_ops_alone_make_the_same_layer(ratio, quant):
    config = v4_config(ratio)
    weights = small_weights(config, quant, dtype=F32, input_norm=True)
    (cache, batch, table), x = state_before(config, MIXED, F32), normal(27, 256, dtype=F32)
    want = mla.attention_layer(
        x, weights, jax.tree.map(jnp.copy, cache), *batch, window_table=table
    )

    positions, slots = reference.locate(len(x), cache.window_rows, table, *batch[1:])
    cos, sin = mla.rope_tables(config, positions)
    front = mla.mla_prolog(x, weights, cos, sin, cache.window_rows, slots, float_qr=True)
    cache, scale = dataclasses.replace(cache, window_rows=front.cache), config.softmax_scale
    options = dict(sm_scale=scale, sinks=weights.sinks, window=config.sliding_window)
    parts = [mla.paged_attention(front.q, None, cache.window_rows, table, *batch[1:], **options)]
    if ratio:
        cache, indices = mla.compressor(x, weights, cache, *batch, window_table=table), None
        if ratio == 4:
            selected = mla.indexer(x, front.qr, weights, cache, *batch)
            cache, indices = selected.cache, selected.indices
            np.testing.assert_array_equal(indices, want.indices)
        parts += [
            mla.paged_attention(front.q, None, cache, *batch, sm_scale=scale, indices=indices)
        ]
    merged = mla.merge_attention(*(jnp.stack([vars(p)[n] for p in parts]) for n in ("out", "lse")))
    out = mla.project_out(merged.out, weights, cos=cos, sin=sin)
    assert token_errors(out, want.out).max() < 1e-5
    if ratio == 0:  # Slots tell nothing of positions.
        assert (cache.window_rows.ends[slots // 128] == UNKNOWN_END).all()
        window = dataclasses.replace(cache.window_rows, ends=want.cache.window_rows.ends)
        cache = dataclasses.replace(cache, window_rows=window)
    assert_same_state(cache, on_host(want.cache), 1e-5)


@SLOW_IN_KERNELS
@pytest.mark.parametrize("ratio", [pytest.param(0, marks=SLOW), 4, pytest.param(128, marks=SLOW)])
def test_a_layer_of_a_stack(ratio, backend):
    """The other layer holds NaN, and one that does not exist writes nothing."""
    config = v4_config(ratio)
    layers = [small_weights(config, "fp8_block", seed) for seed in range(2)]
    cache, batch, table = state_before(config, [(5, 256)], ROWS, 32, layout=layout_for(backend))
    weights = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)
    stack = jax.tree.map(lambda a: jnp.stack([jnp.full_like(a, a.ravel()[-1:].sum()), a]), cache)
    x, before, options = normal(5, 256), on_host(stack), dict(window_table=table, **backend)

    stack = mla.attention_layer(x, weights, stack, *batch, layer=jnp.int32(2), **options).cache
    assert_same_bytes(on_host(stack), before)
    got = mla.attention_layer(x, weights, stack, *batch, layer=1, **options)
    want = mla.attention_layer(x, layers[1], cache, *batch, **options)
    assert token_errors(got.out, want.out).max() < 1e-2
    assert_same_state(jax.tree.map(lambda a: a[1], got.cache), on_host(want.cache), 1e-2)
    assert_same_bytes(*(jax.tree.map(lambda a: a[0], own) for own in (got.cache, before)))


@SLOW
def test_x64_and_strict_promotion_change_nothing(backend):
    def run():
        own = jax.tree.map(jnp.copy, cache)
        return mla.attention_layer(x, weights, own, *batch, window_table=table, **backend)

    for config in map(v4_config, (4, 128)):
        weights, x = small_weights(config), normal(9, 256)
        cache, batch, table = state_before(config, [(9, 130)], ROWS, 32, layout=layout_for(backend))
        want = run()
        with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
            assert_same_bytes(run(), want)


@sampled(3, ratio=RATIOS, dtype=[BF16, ROWS, F32])
def test_a_scan_copies_no_array_of_the_state(ratio, dtype):
    config, options = v4_config(ratio), dict(window_pages=4096, num_layers=2)
    weights = jax.tree.map(lambda a: jnp.stack([a, a]), small_weights(config))
    cache = jax.eval_shape(lambda: mla.init_cache(config, 2**15, 128, dtype, **options))
    batch = jnp.zeros((2, 9), jnp.int32), jnp.zeros(2, jnp.int32), jnp.zeros(3, jnp.int32)
    lowered = jax.jit(two_layers, donate_argnums=2).lower(
        normal(2, 256), weights, cache, batch[0], *batch
    )
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == nbytes(cache)
    rows = [array for array in jax.tree.leaves(cache) if array.ndim > 2 and array.size]
    assert memory.temp_size_in_bytes < 8e6 < min(map(nbytes, rows)) / 2


@sampled(2, tokens=[0, 2], sequences=[0, 1])
def test_nothing_but_padding(tokens, sequences):
    config, table = v4_config(4), np.zeros((sequences, 1), np.int32)
    cache, lengths = (
        mla.init_cache(config, 1, window_pages=1),
        ([0] * sequences, [0] * (sequences + 1)),
    )
    x, weights = normal(tokens, 256), small_weights(config)
    got = mla.attention_layer(x, weights, cache, table, *lengths, window_table=table)
    np.testing.assert_array_equal(got.indices, np.full((tokens, 24), -1))
    assert not got.out.any() and not any(array.any() for array in jax.tree.leaves(got.cache))


@pytest.mark.parametrize(("ratio", "page_table"), [(0, None), (128, np.zeros((1, 0), int))])
def test_a_sequence_without_entries_needs_no_pages_for_them(ratio, page_table):
    config = v4_config(ratio)
    cache, batch, table = state_before(config, [(3, 127)])
    x, weights = normal(3, 256), small_weights(config, None)
    want = reference.v4_layer(x, weights, on_host(cache), *batch, table)
    got = mla.attention_layer(x, weights, cache, page_table, *batch[1:], window_table=table)
    assert token_errors(got.out, want.out).max() < 1e-2


@pytest.mark.parametrize("fault", ["ring", "long ring", "window", "entries"])
def test_a_short_ring_or_a_missing_page_on_the_device_gives_its_sequence_nan(fault):
    config = v4_config(4)
    size = 4 if fault == "long ring" else 128
    cache, batch, table = state_before(config, [(2, 257), (1, 300)], window_page_size=size)
    x, weights = normal(3, 256), small_weights(config, None)
    before, alone = on_host(cache), (batch[0], [0, 300], batch[2])
    if fault == "entries":
        batch[0][0, 1] = -1
    else:
        table[0, 256 // size] = -1 if fault == "window" else table[0, 256 // size - 1]
    on_device = map(jnp.asarray, batch)
    got = mla.attention_layer(x, weights, cache, *on_device, window_table=jnp.asarray(table))
    want = reference.v4_layer(x, weights, before, *alone, table, got.indices)
    assert jnp.isnan(got.out[:2]).all() and token_errors(got.out[2:], want.out[2:]).max() < 1e-2
    assert_same_state(got.cache, want.cache, 1e-2)


def test_idle_sequences_may_share_a_partly_filled_page():
    weights, cache, table = small_weights(v4_config(0)), state(0), [[0], [0], [1]]
    batch = None, [100, 100, 2], [0, 0, 0, 2]
    assert mla.attention_layer(normal(2, 256), weights, cache, *batch, window_table=table).out.any()


def prolog_weights(config):
    arrays = random_arrays(jax.random.key(0), config, BF16, False)
    names = "q_a_proj", "q_a_norm", "q_b_proj", "kv_proj", "kv_norm"
    return mla.make_weights(config, **{name: arrays[name] for name in names})


def state(ratio, **fields):
    return mla.init_cache(v4_config(ratio, **fields), 9, 16, window_pages=4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            lambda: {"window_table": None},
            "window_table is missing: .* last 128 tokens in the 4 pages .* pass window_table=",
        ),
        (
            lambda: {"window_table": [[0, 1, 0], [2, 3, -1]]},
            r"window_table\[0\] repeats page 0 among the 3 pages of 128 that this step of 130 "
            "tokens touches: cycle through at least 3 pages, or take a shorter chunk",
        ),
        (
            lambda: {"window_table": [[0, 1, 2], [2, -1, -1]]},
            r"window_table\[0, 2\] is 2, expected a page of its own.*copy_pages\(in_window=True\)",
        ),
        (
            lambda: {"window_table": [[0, 1, 2], [2, -1, -1]], "cu_q_lens": [0, 130, 130]},
            r"window_table\[0, 2\] is 2, expected a page of its own",
        ),
        (
            lambda: {"window_table": [[0, 1], [3, -1]]},
            r"kv_lens\[0\] is 300, expected 0 to 256: window_table has 2 pages of 128",
        ),
        (
            lambda: {"window_table": [[-1, 1, 2], [3, -1, -1]]},
            r"window_table\[0, 0\] is -1, expected one of the cache's 4 pages",
        ),
        (
            lambda: {"window_table": [[0, 1, 2]]},
            r"kv_lens has shape \(2,\), expected \[sequences=1",
        ),
        (lambda: {"page_table": None}, "page_table is None, but a layer of compress_ratio=4"),
        (
            lambda: {"page_table": [[0, 1, 2, 3]] * 2},
            "is 300, expected 0 to 259: page_table has 4 pages of 16 entries, each of 4 tokens",
        ),
        (
            lambda: {"cache": state(128)},
            r"cache is for a layer of compress_ratio=128, but weights have 4: .*init_cache\(",
        ),
        (lambda: {"cache": state(0)}, "compress_ratio=0, but weights have 4"),
        (lambda: {"cache": mla.init_cache(v4_config(4), 9)}, "no window.*window_pages="),
        (lambda: {"cache": mla.init_cache(SMALL_V3, 9)}, r"widths \(128, 32\), but weights give"),
        (lambda: {"cache": state(4, index_head_dim=64)}, "keys of width 64, but weights give 128"),
        (lambda: {"cache": state(4, rope_order="halves")}, "cache has rope_order='halves'"),
        (
            lambda: {"weights": prolog_weights(v4_config(4))},
            r"only the prolog's tensors, expected all: load .* or make them with \['o_a_proj'",
        ),
        (lambda: {"weights": small_weights(v4_config(4, o_groups=7))}, "o_groups=7 must divide"),
        (lambda: {"weights": small_weights()}, "window_table was given, but only V4 has a window"),
        (lambda: {"form": "expanded"}, "V4 has no K and V to expand"),
        (
            lambda: {
                "weights": small_weights(v4_config(0)),
                "cache": state(0),
                "indices": [[0]] * 131,
            },
            "indices was given, but this layer has only a window",
        ),
    ],
)
def test_a_refused_call_gives_the_numbers_and_the_cure_and_donates_nothing(changes, message):
    arguments = dict(x=normal(131, 256), weights=small_weights(v4_config(4)), cache=state(4))
    arguments |= dict(
        page_table=[[0, 1, 2, 3, 4], [5] * 5], kv_lens=[300, 1], cu_q_lens=[0, 130, 131]
    )
    arguments |= dict(window_table=[[0, 1, 2], [3, -1, -1]]) | changes()
    with pytest.raises(ValueError, match=message):
        mla.attention_layer(**arguments)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(arguments["cache"]))
