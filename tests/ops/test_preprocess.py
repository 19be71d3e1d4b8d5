import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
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
    XLA,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    changed,
    inputs,
    small_weights,
    used_cache,
)

AWKWARD_SLOTS = [0, 5, 1, -1, 2, 130, 5, 383, 129]


@pytest.mark.parametrize(
    ("quant", "dtype", "input_norm", "tokens", "fields"),
    [
        pytest.param(None, F32, True, 5, {}, marks=NO_FLOAT32_ON_GPU),
        pytest.param(None, BF16, False, 9, {"num_attention_heads": 1}, marks=SLOW_IN_KERNELS),
        ("int8", BF16, True, 33, {"num_attention_heads": 20}),
        pytest.param(
            "int8",
            F32,
            False,
            7,
            {"num_attention_heads": 5, "rope_order": "pairs"},
            marks=[NO_FLOAT32_ON_GPU, SLOW_ON_TPU],
        ),
        pytest.param(
            "int8_static", BF16, True, 8, {"num_attention_heads": 8}, marks=SLOW_IN_KERNELS
        ),
        ("int8", BF16, True, 6, {"num_attention_heads": 40, "q_lora_rank": None}),
        pytest.param(
            None, F32, False, 1, {"q_lora_rank": None}, marks=[NO_FLOAT32_ON_GPU, SLOW_ON_TPU]
        ),
        ("fp8", BF16, True, 9, {"rope_order": "pairs"}),
        ("fp8_block", BF16, False, 9, {"num_attention_heads": 10, "q_lora_rank": 160}),
    ],
)
def test_matches_the_reference(backend, quant, dtype, input_norm, tokens, fields):
    config = changed(SMALL_V3, **fields)
    weights = small_weights(config, quant, dtype=dtype, input_norm=input_norm)
    x, cos, sin = inputs(config, tokens, dtype)
    assert_matches_reference(x, weights, cos, sin, backend)


@SLOW_IN_KERNELS
@pytest.mark.parametrize("model", [pytest.param("glm-5", marks=SLOW), "minicpm3"])
def test_sizes_come_from_the_config(backend, model):
    config = mla.preset(model, num_attention_heads=9)
    x, cos, sin = inputs(config, 5)
    weights = mla.random_weights(jax.random.key(0), config, "int8_static")
    assert_matches_reference(x, weights, cos, sin, backend)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "fields"),
    [(F16, F16, {}), (F32, BF16, {}), (BF16, BF16, {"hidden_size": 37, "qk_nope_head_dim": 5})],
)
def test_xla_takes_any_float_and_width(dtype, weight_dtype, fields):
    config = changed(SMALL_V3, **fields)
    x, cos, sin = inputs(config, 9, dtype)
    assert_matches_reference(x, small_weights(config, None, dtype=weight_dtype), cos, sin, XLA)


def assert_rows_written(cache, before, want, slots):
    """The written rows are right, and every other byte is as it was."""
    expected = reference.write_cache(before, want.latent, want.k_rope, slots)
    kept = [slot for slot in slots if slot >= 0]
    pairs = zip(
        reference.read_cache(cache, kept), reference.read_cache(expected, kept), strict=True
    )
    for got, wanted in pairs:
        assert_close(got, wanted, has_codes=True)
    blank = np.zeros_like(want.latent), np.zeros_like(want.k_rope), slots
    assert_same_bytes(reference.write_cache(cache, *blank), reference.write_cache(before, *blank))


@pytest.mark.parametrize(
    ("layout", "dtype", "options"),
    [
        ("packed", BF16, {}),
        pytest.param("packed", FP8, {"packing": 32}, marks=SLOW_ON_GPU),
        pytest.param("rows", BF16, {"page_size": 16, "num_pages": 24}, marks=SLOW_IN_KERNELS),
        pytest.param("transposed", FP8, {}, marks=SLOW_ON_TPU),
        ("split", INT8, {}),
        pytest.param("nz", BF16, {}, marks=SLOW_IN_KERNELS),
    ],
)
def test_writes_the_cache(backend, layout, dtype, options):
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, len(AWKWARD_SLOTS))
    cache, before = used_cache(SMALL_V3, dtype=dtype, layout=layout, **options)
    got = mla.mla_preprocess(x, weights, cos, sin, cache, AWKWARD_SLOTS, **backend)
    want = reference.mla_preprocess(x, weights, cos, sin)
    assert got.latent is None
    assert got.k_rope is None
    assert cache.arrays[0].is_deleted()
    assert_close(got.q_nope, want.q_nope, has_codes=True)
    assert_rows_written(got.cache, before, want, AWKWARD_SLOTS)


@SLOW_IN_KERNELS
def test_1025_tokens(backend):
    """The slots start off a group's edge, and the last tiles overwrite rows of the first."""
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, 1025)
    slots = (np.arange(1025) + 3) % 1000
    cache, before = used_cache(SMALL_V3, 8, layout="packed")
    got = mla.mla_preprocess(x, weights, cos, sin, cache, slots, **backend)
    want = reference.mla_preprocess(x, weights, cos, sin)
    assert_close(got.q_nope, want.q_nope, has_codes=True)
    assert_close(got.q_rope, want.q_rope, has_codes=True)
    assert_rows_written(got.cache, before, want, slots)


def test_no_tokens(backend):
    x, cos, sin = inputs(SMALL_V3, 0)
    cache, before = used_cache(SMALL_V3, layout="packed")
    got = mla.mla_preprocess(x, small_weights(), cos, sin, cache, [], **backend)
    assert (got.q_nope.shape, got.q_rope.shape) == ((0, 3, 128), (0, 3, 32))
    assert_same_bytes(got.cache, before)


def test_options(backend):
    config = changed(SMALL_V3, num_attention_heads=12)
    weights, (x, _, _) = small_weights(config), inputs(config, 16)
    options = dict(head_major=True, return_q_latent=True, kv_dtype=FP8, kv_scale=0.004)
    got = mla.mla_preprocess(x, weights, None, None, **options, **backend)
    want = reference.mla_preprocess(x, weights, None, None)
    assert_close(got.q_nope.swapaxes(0, 1), want.q_nope, has_codes=True)
    assert_close(got.q_rope, want.q_rope, has_codes=True)
    assert_close(got.q_latent, want.q_latent, has_codes=True)
    assert np.abs(want.latent).max() / 0.004 > 470  # so an unclipped cast would give NaN
    for rows, values in ((got.latent, want.latent), (got.k_rope, want.k_rope)):
        assert rows.dtype == FP8
        assert_close(
            rows, np.clip(values / np.float32(0.004), -448, 448).astype(FP8), has_codes=True
        )


def test_zero_and_bad_rows_stay_in_their_token(backend):
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, 8)
    clean = mla.mla_preprocess(x, weights, cos, sin, **backend)
    x = x.copy()
    x[1], x[3, 7], x[6, 0] = 0, np.nan, np.inf
    got = mla.mla_preprocess(x, weights, cos, sin, **backend)
    others = np.array([0, 2, 4, 5, 7])
    for field in ("q_nope", "q_rope", "latent", "k_rope"):
        values = np.asarray(getattr(got, field))
        assert_same_bytes(values[others], getattr(clean, field)[others])
        assert not values[1].any()
        assert not np.isfinite(values[3].astype(F32)).all()


def test_absorption_sums_in_float32(backend):
    """A bfloat16 sum of equal terms stalls at 256 of them."""
    config = changed(SMALL_V3, qk_nope_head_dim=512, q_lora_rank=None, num_attention_heads=1)
    up = (weights := small_weights(config, None)).up
    ones = dataclasses.replace(up.q_nope_up, weight=jnp.full_like(up.q_nope_up.weight, 1 / 256))
    up = dataclasses.replace(up, q_nope_up=ones, absorb=jnp.ones_like(up.absorb))
    weights = dataclasses.replace(weights, up=up)
    got = mla.mla_preprocess(jnp.ones((2, 256), BF16), weights, None, None, **backend)
    np.testing.assert_array_equal(got.q_nope.astype(F32), 512)


def test_results_cannot_be_unpacked():
    x, cos, sin = inputs(SMALL_V3, 8)
    with pytest.raises(TypeError, match="unpack"):
        _, _ = mla.mla_preprocess(x, small_weights(), cos, sin)
