import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests import reference
from tests.batches import assert_layer_matches, describe, filled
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
    SMALL_V4,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    small_weights,
    token_errors,
    used_cache,
)

MIXED = [(1, 130), (0, 0), (6, 6), (1, 0), (4, 129)]
TOKENS = 14


@pytest.mark.filterwarnings("ignore:invalid value")  # the reference quantises the padding's NaN
@pytest.mark.parametrize(
    ("quant", "dtype", "cache_dtype", "heads", "limit"),
    [
        pytest.param(None, F32, F32, 3, 1e-5, marks=NO_FLOAT32_ON_GPU),
        # Three roundings follow those of the softmax's weights.
        pytest.param("int8", BF16, BF16, 12, 8e-3, marks=SLOW_IN_KERNELS),
        pytest.param("fp8_block", BF16, FP8, 16, 8e-3, marks=SLOW),
        ("fp8", BF16, INT8, 3, 8e-3),
    ],
)
def test_matches_the_reference(backend, quant, dtype, cache_dtype, heads, limit):
    config = changed(SMALL_V3, num_attention_heads=heads)
    layout = "split" if cache_dtype == INT8 else "packed"
    cache, batch = filled(config, MIXED, cache_dtype, with_new=False, layout=layout)
    x, weights = normal(TOKENS, 256, dtype=dtype), small_weights(config, quant, dtype=dtype)
    x[[7, 12, 13]] = np.nan
    assert_layer_matches(x, weights, cache, batch, backend, limit)
    assert cache.arrays[0].is_deleted()


@SLOW_IN_KERNELS
@pytest.mark.parametrize(
    ("dtype", "limit"),
    # In 16 bits, a value that rounds the other way may also change its int8 code.
    [pytest.param(F32, 1e-5, marks=NO_FLOAT32_ON_GPU), (BF16, 2e-2)],
    ids=str,
)
def test_a_static_output_projection_with_a_bias(backend, dtype, limit):
    arrays = random_arrays(jax.random.key(0), SMALL_V3, dtype, False)
    options = dict(input_scale=0.03, input_offset=9, bias=normal(256))
    arrays["o_proj"] = mla.quantize(arrays["o_proj"], "int8", **options)
    weights, x = mla.make_weights(SMALL_V3, **arrays), normal(TOKENS, 256, dtype=dtype)
    cache, batch = filled(SMALL_V3, MIXED, dtype, with_new=False, layout="packed")
    got = assert_layer_matches(x, weights, cache, batch, backend, limit)
    assert not np.asarray(got.out)[[7, 12, 13]].any()


@SLOW_ON_TPU
@NO_FLOAT32_ON_GPU
def test_prefill_chunks_and_decode_agree(backend):
    weights, x = small_weights(quant=None, dtype=F32), normal(20, 256, dtype=F32)
    pages, (table, _, _) = describe([(20, 20)], 8)

    def run(*chunks):
        cache, outs = mla.init_cache(SMALL_V3, pages, 8, F32, layout="packed"), []
        for stop, count in zip(np.cumsum(chunks), chunks, strict=True):
            rows = np.pad(x[stop - count : stop], [(0, 20 - count), (0, 0)])
            result = mla.attention_layer(rows, weights, cache, table, [stop], [0, count], **backend)
            cache = result.cache
            outs.append(np.asarray(result.out)[:count])
        return np.concatenate(outs)

    whole = run(20)
    assert token_errors(run(9, 3, 8), whole).max() < 1e-5
    assert token_errors(run(*[1] * 20), whole).max() < 1e-5


@SLOW_ON_GPU
def test_a_scan_over_stacked_layers(backend):
    layers, scales = [small_weights(seed=seed) for seed in range(2)], [0.05, 0.02]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    pages, batch = describe([(5, 5), (3, 3)], 128)
    options = dict(dtype=FP8, layout="packed")
    x, cache = (
        normal(8, 256),
        mla.init_cache(SMALL_V3, pages, scale=scales, num_layers=2, **options),
    )

    def step(cache, layer):
        result = mla.attention_layer(x, stacked, cache, *batch, layer=layer, **backend)
        return result.cache, result.out

    _, outs = jax.lax.scan(step, cache, jnp.arange(2))
    for out, weights, scale in zip(outs, layers, scales, strict=True):
        empty = mla.init_cache(SMALL_V3, pages, scale=scale, **options)
        want = reference.attention_layer(x, weights, empty, *batch)
        assert token_errors(out, want.out).max() < 8e-3


@SLOW_ON_GPU
def test_wrong_traced_metadata_writes_nothing_and_spares_the_rest(backend):
    """The first sequence is sound each time, and owns slots 0 and 1 of layer 0."""
    cache, before = used_cache(SMALL_V3, 2, layout="packed", num_layers=2)
    x, weights, big = normal(8, 256), small_weights(), 2**31 - 1
    faults = [
        ([2, 2], 3, 5),
        ([-1, -1], 3, 5),
        ([2**25, big], 3, 5),
        ([1, 1], 2, 5),
        ([1, 1], 257, 5),
        ([1, 1], big, 5),
        ([1, 1], -big, 5),
        ([1, 1], 200, 1),
        ([1, 1], 200, 9),
        ([1, 1], 200, -big),
    ]
    outs = []
    for pages, keys, end in faults:
        batch = map(jnp.array, ([[0, 0], pages], [2, keys], [0, 2, end]))
        result = mla.attention_layer(x, weights, cache, *batch, layer=0, **backend)
        cache = result.cache
        outs.append(np.asarray(result.out)[:2])
        assert jnp.isnan(result.out[2 : max(end, 2)]).all() and not result.out[max(end, 2) :].any()
    after = on_host(cache).arrays[0]
    after[0, 0, 0] = before.arrays[0][0, 0, 0]
    assert_same_bytes(after, before.arrays[0])
    assert np.isfinite(outs[0].astype(F32)).all()
    assert_same_bytes(outs, outs[:1] * len(faults))


def test_no_tokens(backend):
    cache, before = used_cache(SMALL_V3, layout="packed")
    got = mla.attention_layer(normal(0, 256), small_weights(), cache, [[0]], [9], [0, 0], **backend)
    assert got.out.shape == (0, 256)
    assert_same_bytes(got.cache, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"weights": small_weights(SMALL_V4)}, r"cache holds .* weights give \(128,\)"),
        (lambda: {"weights": dataclasses.replace(small_weights(), output=None)}, "pass o_proj"),
        (lambda: {"weights": small_weights(changed(SMALL_V3, kv_lora_rank=64))}, "cache holds"),
        (lambda: {"x": normal(2, 255)}, "x has shape"),
        (lambda: {"page_table": [[1]]}, r"page_table\[0, 0\] is 1"),
        (lambda: {"layer": 0}, "nothing is stacked"),
    ],
)
def test_a_refused_call_leaves_the_cache(change, message):
    cache = mla.init_cache(SMALL_V3, 1)
    arguments = dict(x=normal(2, 256), weights=small_weights(), cache=cache)
    arguments |= dict(page_table=[[0]], kv_lens=[2], cu_q_lens=[0, 2])
    with pytest.raises(ValueError, match=message):
        mla.attention_layer(**arguments | change())
    assert not cache.arrays[0].is_deleted()
