"""`top_k` is exact, so every backend must give the reference's very positions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.support import BF16, F32, normal


def assert_selects(scores, k, lengths, backend):
    got = mla.top_k(scores, k, lengths, **backend)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, reference.top_k(scores, k, lengths))


def test_the_reference_on_a_case_worked_by_hand():
    scores = np.array([[1, 5, -0.0, 5, 0, 7], [np.nan, -np.inf, 2, 9, 9, 9]], F32)
    np.testing.assert_array_equal(reference.top_k(scores, 2), [[1, 5], [3, 4]])
    np.testing.assert_array_equal(reference.top_k(scores, 2, [5, 3]), [[1, 3], [0, 2]])
    np.testing.assert_array_equal(reference.top_k(scores, 5, [6, 1])[0], [0, 1, 2, 3, 5])


@pytest.mark.parametrize(("keys", "k"), [(9000, 300), (130, 1), (5, 8)], ids=str)
def test_ragged_rows_whose_tails_hold_anything(keys, k, backend):
    lengths = np.minimum([keys, 0, 1, k - 1, k, k + 1, 4096, 4097, keys - 1], keys)
    scores = normal(len(lengths), keys, dtype=F32)
    tails = np.resize([np.inf, np.nan, 1e30], scores.shape)
    scores = np.where(np.arange(keys) < lengths[:, None], scores, tails).astype(F32)
    assert_selects(scores, k, lengths, backend)


def test_ties_and_odd_values(backend):
    rng, keys = np.random.default_rng(0), 5000
    one = np.float32(1).view(np.int32)
    rows = [
        np.zeros(keys),
        rng.choice([0.0, -0.0], keys),
        rng.choice([-1, -0.0, 0.0, 1], keys, p=[0.5, 0.24, 0.24, 0.02]),
        rng.choice([np.nan, -np.nan, -np.inf, -3e38], keys, p=[0.33, 0.33, 0.33, 0.01]),
        rng.choice([np.inf, 3e38, np.nan], keys, p=[0.01, 0.49, 0.5]),
        -np.abs(rng.standard_normal(keys)),
        np.arange(keys),
        -np.arange(keys),
        # Only the last bits tell these apart, and the second row is subnormal.
        (one + rng.integers(-3000, 3000, keys)).astype(np.int32).view(F32),
        rng.integers(0, 900, keys).astype(np.int32).view(F32),
        rng.integers(-(2**31), 2**31, keys).astype(np.int32).view(F32),
    ]
    assert_selects(np.stack([row.astype(F32) for row in rows]), 257, None, backend)


def test_few_long_rows(backend):
    """A GPU splits these. The best scores tie, and lie in every share."""
    scores = np.minimum(normal(5, 33_000, dtype=F32), [[9], [2], [9], [9], [9]]).astype(F32)
    assert_selects(scores, 500, [33_000, 32_999, 1300, 499, 0], backend)


def test_16_bit_scores_have_many_ties(backend):
    assert_selects(normal(2, 3000, dtype=BF16), 128, None, backend)


def test_lengths_on_a_device_are_clipped(backend):
    assert_selects(normal(3, 40, dtype=F32), 8, jnp.array([-3, 41, 2**31 - 1]), backend)


def test_no_rows():
    assert mla.top_k(np.zeros((0, 7), F32), 3).shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(4, F32), 2), r"scores has shape \(4,\), expected \[tokens, keys\]"),
        ((np.zeros((2, 0), F32), 2), "key count of scores is 0"),
        ((np.zeros((2, 4), np.int32), 2), "scores has dtype int32, expected bfloat16"),
        ((np.zeros((2, 4), F32), 0), "k is 0, expected a positive integer"),
        ((np.zeros((2, 4), F32), 10**12), "k is 1,000,000,000,000, expected at most 16,777,216"),
        ((np.zeros((2, 4), F32), 2, [1, 5]), "lengths holds 5, expected less than 5"),
        ((np.zeros((2, 4), F32), 2, [1]), r"lengths has shape \(1,\), expected \[tokens=2\]"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.top_k(*arguments)


def test_a_traced_k_is_refused():
    with pytest.raises(ValueError, match="k is an array int32"):
        jax.jit(mla.top_k)(np.zeros((2, 4), F32), 2)
