import math

import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.presets import PRESETS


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


def test_longrope_switches_at_the_trained_context():
    scaling = mla.RopeScaling(
        rope_type="longrope",
        factor=4,
        original_max_position_embeddings=2,
        short_factor=[1] * 16,
        long_factor=[5] * 16,
    )
    config, plain = mla.preset("minicpm3", rope_scaling=scaling), 1e4 ** -(np.arange(16) / 16)
    np.testing.assert_allclose(frequencies(config, 1)[0][:16], plain, rtol=1e-6)
    np.testing.assert_allclose(frequencies(config, 2)[0][:16], plain / 5, rtol=1e-6)
    np.testing.assert_allclose(frequencies(config)[1], math.sqrt(3), rtol=1e-6)


@pytest.mark.parametrize(
    ("positions", "message"),
    [([0.5], "dtype float64"), ([[1]], "positions has shape"), ([2**31], "holds 2147483648")],
)
def test_bad_positions(positions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.rope_tables(mla.preset("deepseek-v3"), positions)
