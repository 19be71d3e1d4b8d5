"""Models whose `qk_rope_head_dim` is 0."""

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests import reference
from tests.batches import assert_attends, filled, queries
from tests.mesh.cases import PAGE_SIZE, PAGES, batch, parallel
from tests.ops.test_layer import MIXED, TOKENS, assert_layer_matches
from tests.support import (
    BF16,
    F32,
    FP8,
    INT8,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    small_weights,
    token_errors,
    used_cache,
)

CONFIG = changed(SMALL_V3, qk_rope_head_dim=0)


def test_the_layer_is_attention_without_positions():
    """The keys and values are made in full here, with no absorption and no cache."""
    arrays = random_arrays(jax.random.key(0), CONFIG, F32, False)
    w, x = jax.tree.map(lambda a: np.asarray(a, np.float64), arrays), normal(9, 256, dtype=F32)

    def normed(values, gamma):
        return values / np.sqrt((values**2).mean(1, keepdims=True) + 1e-6) * gamma

    q = (normed(x @ w["q_a_proj"].T, w["q_a_layernorm"]) @ w["q_b_proj"].T).reshape(9, 3, 48)
    kv = normed(x @ w["kv_a_proj_with_mqa"].T, w["kv_a_layernorm"]) @ w["kv_b_proj"].T
    keys, values = np.split(kv.reshape(9, 3, 80), [48], axis=2)
    shares = np.tril(np.exp(np.einsum("thc,shc->hts", q, keys) * CONFIG.softmax_scale))
    attended = np.einsum("hts,shc->thc", shares / shares.sum(2, keepdims=True), values)

    weights, cache = mla.make_weights(CONFIG, **arrays), mla.init_cache(CONFIG, 1, dtype=F32)
    got = mla.attention_layer(x, weights, cache, [[0]], [9], [0, 9]).out
    assert token_errors(got, attended.reshape(9, 96) @ w["o_proj"].T).max() < 1e-5


@pytest.mark.parametrize(
    ("quant", "cache_dtype", "layout"),
    [
        pytest.param("int8", BF16, "packed", marks=SLOW_ON_GPU),
        pytest.param("fp8_block", INT8, "split", marks=SLOW_IN_KERNELS),
    ],
)
def test_the_layer(backend, quant, cache_dtype, layout):
    cache, described = filled(CONFIG, MIXED, cache_dtype, with_new=False, layout=layout)
    x, weights = normal(TOKENS, 256), small_weights(CONFIG, quant)
    assert_layer_matches(x, weights, cache, described, backend, 8e-3)


def test_preprocess_gives_rope_fields_of_no_channels(backend):
    (x, cos, sin), weights = inputs(CONFIG, 5), small_weights(CONFIG)
    got = mla.mla_preprocess(x, weights, cos, sin, head_major=True, **backend)
    want = reference.mla_preprocess(x, weights, None, None)
    assert (cos.shape, got.q_rope.shape, got.k_rope.shape) == ((5, 0), (5, 3, 0), (5, 0))
    assert got.q_rope.dtype == got.k_rope.dtype == BF16
    assert_close(got.q_nope.swapaxes(0, 1), want.q_nope, has_codes=True)
    assert_close(got.latent, want.latent.astype(BF16), has_codes=True)


def test_the_prolog(backend):
    config = changed(SMALL_V4, qk_rope_head_dim=0)
    (x, cos, sin), weights = inputs(config, 5), small_weights(config)
    got = mla.mla_prolog(x, weights, cos, sin, **backend)
    want = reference.mla_prolog(x, weights, None, None)
    assert_close(got.q, want.q, has_codes=True)
    assert_close(got.kv, want.kv.astype(BF16), has_codes=True)


def test_attention_to_an_fp8_cache(backend):
    cache, described = filled(CONFIG, MIXED, FP8, layout="rows")
    assert_attends(queries(CONFIG, TOKENS), cache, described, backend)


@pytest.mark.parametrize("layout", ["packed", "rows", "transposed", "split", "nz"])
def test_every_layout_is_one_array_of_latents(layout):
    cache, before = used_cache(CONFIG, 2, layout=layout)
    assert [array.size for array in cache.arrays] == [2 * 128 * 128]
    latent, slots = normal(3, 128), [5, 0, 7]
    cache = mla.write_cache(cache, latent[:2], normal(2, 0), slots[:2])
    cache = mla.write_cache(cache, latent[2:], None, slots[2:])
    assert_same_bytes(cache, reference.write_cache(before, latent, None, slots))
    got = mla.read_cache(mla.copy_pages(cache, [0], [1]), np.add(slots, 128))
    assert_same_bytes(got, (latent, normal(3, 0)))


@SLOW
def test_on_a_mesh():
    config = changed(CONFIG, num_attention_heads=8)
    weights, x, ops = small_weights(config), normal(48, 256), parallel(2, 4)
    got, want = (
        on.attention_layer(x, weights, on.init_cache(config, PAGES, PAGE_SIZE), *batch(0, shares))
        for on, shares in ((ops, 2), (mla, 1))
    )
    assert token_errors(got.out, want.out).max() < 6e-3
    front = ops.mla_preprocess(x, weights, None, None)
    assert (front.q_rope.shape, front.k_rope.shape) == ((48, 8, 0), (48, 0))
    attended = ops.paged_attention(
        front.q_nope, front.q_rope, got.cache, *batch(0, 2), sm_scale=config.softmax_scale
    )
    assert_same_bytes(ops.project_out(attended.out, weights), got.out)


def test_rope_channels_are_refused():
    cache = mla.init_cache(CONFIG, 1)
    with pytest.raises(ValueError, match=r"k_rope has shape \(1, 32\), expected .*rope=0"):
        mla.write_cache(cache, normal(1, 128), normal(1, 32), [0])
    with pytest.raises(ValueError, match=r"cos has shape \(1, 32\), expected .*rope=0"):
        mla.mla_preprocess(inputs(CONFIG, 1)[0], small_weights(CONFIG), *inputs(SMALL_V3, 1)[1:])
    with pytest.raises(ValueError, match="qk_rope_head_dim is -2, expected an integer from 0"):
        changed(CONFIG, qk_rope_head_dim=-2)
