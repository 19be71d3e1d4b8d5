import math

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.presets import PRESETS
from tests.support import SMALL_V3, changed, normal, small_weights


def frequencies(config, position=1):
    cos, sin = (np.asarray(table[0], np.float64) for table in mla.rope_tables(config, [position]))
    return np.arctan2(sin, cos) / position, np.hypot(cos, sin)


@pytest.mark.parametrize("name", PRESETS)
def test_tables_follow_the_rope_order(name):
    config = mla.preset(name)
    cos, sin = mla.rope_tables(config, np.arange(3))
    assert cos.shape == sin.shape == (3, config.qk_rope_head_dim)
    assert cos.dtype == sin.dtype == np.float32
    first, second = (
        np.split(sin, 2, 1) if config.rope_order == "halves" else (sin[:, ::2], sin[:, 1::2])
    )
    np.testing.assert_array_equal(first, second)


def test_plain_frequencies():
    found, magnitude = frequencies(mla.preset("deepseek-v4"))
    np.testing.assert_allclose(found[::2], 1e4 ** -(np.arange(32) / 32), rtol=1e-6)
    np.testing.assert_allclose(magnitude, 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "theta", "factor", "first", "last"),
    [("deepseek-v3", 1e4, 40, 10, 23), ("kimi-k2", 5e4, 32, 19, 20)],
)
def test_yarn_stretches_the_slow_pairs(name, theta, factor, first, last):
    found, magnitude = frequencies(mla.preset(name))
    stretch = np.interp(np.arange(32), [first, last], [1, 1 / factor])
    np.testing.assert_allclose(found[:32], theta ** -(np.arange(32) / 32) * stretch, rtol=2e-6)
    np.testing.assert_allclose(magnitude, 1, rtol=1e-6)


def test_yarn_magnitudes():
    assert mla.preset("deepseek-v3").softmax_scale == pytest.approx(1.87385 / math.sqrt(192), 1e-5)
    assert mla.preset("deepseek-v2-lite").softmax_scale == pytest.approx(0.114721, 1e-5)
    assert mla.preset("glm-5").softmax_scale == 1 / 16
    compressed = mla.preset("deepseek-v4-compressed")
    assert compressed.softmax_scale == 512**-0.5
    np.testing.assert_allclose(frequencies(compressed)[1], 1, rtol=1e-6)
    plain = mla.RopeScaling(rope_type="yarn", factor=40, original_max_position_embeddings=4096)
    np.testing.assert_allclose(
        frequencies(mla.preset("glm-5", rope_scaling=plain))[1], 1.368888, 1e-6
    )


@pytest.mark.parametrize("name", [name for name in PRESETS if "v4" in name])
@pytest.mark.parametrize(
    ("ratio", "theta", "factor"), [(0, 1e4, 1), (4, 1.6e5, 16), (128, 1.6e5, 16)]
)
def test_a_v4_preset_has_the_rope_of_its_kind_of_layer(name, ratio, theta, factor):
    found, _ = frequencies(mla.preset(name, compress_ratio=ratio))
    np.testing.assert_allclose(
        found[[2, -1]], theta ** -(np.array([1, 31]) / 32) / [1, factor], 2e-6
    )


def test_a_v4_preset_keeps_the_rope_that_it_is_given():
    config = mla.preset("deepseek-v4", compress_ratio=4, rope_theta=500.0, rope_scaling=None)
    assert (config.rope_theta, config.rope_scaling) == (500.0, None)


LONGROPE = mla.RopeScaling(
    rope_type="longrope",
    factor=4,
    original_max_position_embeddings=2,
    short_factor=[1] * 16,
    long_factor=[5] * 16,
)


def test_longrope_gives_all_tokens_one_list():
    short, plain = mla.preset("minicpm3", rope_scaling=LONGROPE), 1e4 ** -(np.arange(16) / 16)
    long = changed(short, use_long_factor=True)
    np.testing.assert_allclose(frequencies(short, 1)[0][:16], plain, rtol=1e-6)
    for position in (1, 2):
        np.testing.assert_allclose(frequencies(long, position)[0][:16], plain / 5, rtol=1e-6)
    np.testing.assert_allclose(frequencies(short)[1], math.sqrt(3), rtol=1e-6)
    with pytest.raises(ValueError, match=r"positions holds 2, .* use_long_factor=True"):
        mla.rope_tables(short, [1, 2])
    cos, _ = mla.rope_tables(short, jnp.array([1, 2]))
    assert np.isfinite(cos[0]).all() and np.isnan(cos[1]).all()


def test_longrope_with_equal_lists_has_no_limit():
    assert np.isfinite(mla.rope_tables(mla.preset("minicpm3"), [40_000])).all()


def test_a_sequence_never_goes_from_the_short_list_to_the_long():
    short = changed(SMALL_V3, rope_scaling=LONGROPE)
    long, cache = changed(short, use_long_factor=True), mla.init_cache(short, 2, 4)
    x, table, rows = normal(2, 256), [[0], [1]], [0, 1, 2]
    with pytest.raises(ValueError, match=r"kv_lens\[1\] is 3, .* use_long_factor=True"):
        mla.attention_layer(x, small_weights(short), cache, table, [2, 3], rows)
    with pytest.raises(ValueError, match="cache is for another list of LongRoPE's factors"):
        mla.attention_layer(x, small_weights(long), cache, table, [2, 2], rows)
    got = mla.attention_layer(x, small_weights(short), cache, table, jnp.array([2, 3]), rows)
    assert jnp.isfinite(got.out[0]).all() and jnp.isnan(got.out[1]).all()
    assert not got.cache.arrays[0][1].any()


@pytest.mark.parametrize(
    ("positions", "message"),
    [([0.5], "dtype float64"), ([[1]], "positions has shape"), ([2**31], "holds 2147483648")],
)
def test_bad_positions(positions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.rope_tables(mla.preset("deepseek-v3"), positions)
