"""MXFP8: a power of two for each 32 inputs, of weights and of tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.ops.quant_matmul import xla
from mla_jax.quant.projections import float_weight, with_float_inputs
from mla_jax.runtime.target import Target
from pallas_kernels.quant_matmul.operands import MatmulOperands
from tests import reference
from tests.batches import assert_layer_matches, filled
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    XLA,
    assert_close,
    assert_matches_reference,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    small_weights,
    token_errors,
)

E8M0 = np.dtype(jnp.float8_e8m0fnu)
NOT_ON_TPU = pytest.mark.refused_on("tpu", "do not take MXFP8")
V3 = changed(SMALL_V3, qk_nope_head_dim=64)


def of_many_sizes(rows, width, seed=0):
    """Neighbouring blocks differ in size, so a scale in the wrong place shows."""
    sizes = 2.0 ** np.random.default_rng(seed).integers(-4, 4, (rows, -(-width // 32)))
    return (normal(rows, width, seed=seed) * np.repeat(sizes, 32, 1)[:, :width]).astype(BF16)


def test_a_block_by_hand():
    """1.75 is 448 steps of 2 ** -8, and 1.9 needs twice that. 17 steps lie between two codes."""
    w = np.zeros((1, 128), F32)
    w[0, :2], w[0, 32:34], w[0, 64] = (1.75, 17 * 2.0**-8), (-3 * 2.0**40, 2.0**20), 1.9
    projection = mla.quantize(w, "mxfp8")
    assert np.asarray(projection.block_scale)[:3, 0].tolist() == [127 - 8, 127 + 33, 127 - 7]
    want = np.zeros((1, 128), F32)
    want[0, :2], want[0, 32], want[0, 64] = (1.75, 16 * 2.0**-8), -3 * 2.0**40, 1.875
    np.testing.assert_array_equal(float_weight(projection), want)
    identity = mla.quantize(np.eye(128, dtype=F32), "mxfp8")
    np.testing.assert_array_equal(mla.quant_matmul(w, identity), want)
    np.testing.assert_array_equal(reference.quant_matmul(w, identity), want)


@NOT_ON_TPU
@pytest.mark.parametrize(
    ("fan_in", "dtype"),
    [
        (640, BF16),
        pytest.param(128, F16, marks=[SLOW_ON_GPU, pytest.mark.refused_on("tpu", "no float16")]),
        pytest.param(80, BF16, marks=pytest.mark.refused_on("gpu", "input width, 80,")),
    ],
    ids=str,
)
def test_the_matmul(backend, fan_in, dtype):
    x = of_many_sizes(9, fan_in).astype(dtype)
    x[3, 32:64] = x[5] = 0
    projection = mla.quantize(of_many_sizes(96, fan_in, 1) / 64, "mxfp8", bias=normal(96))
    assert_close(mla.quant_matmul(x, projection, **backend), reference.quant_matmul(x, projection))


@NOT_ON_TPU
@SLOW_ON_GPU
def test_the_weights_alone(backend):
    x, projection = normal(9, 160), with_float_inputs(mla.quantize(of_many_sizes(64, 160), "mxfp8"))
    assert_close(mla.quant_matmul(x, projection, **backend), reference.quant_matmul(x, projection))


@pytest.mark.parametrize("has_float_inputs", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_xla_on_an_accelerator_widens_them_exactly(dtype, has_float_inputs):
    x, projection = of_many_sizes(4, 80).astype(dtype), mla.quantize(of_many_sizes(8, 80), "mxfp8")
    projection = with_float_inputs(projection) if has_float_inputs else projection
    target = Target("gpu", "NVIDIA H100")
    got = jax.jit(xla.quant_matmul, static_argnums=1)(MatmulOperands(x, projection, None), target)
    assert_close(got, reference.quant_matmul(x, projection))


@NOT_ON_TPU
@pytest.mark.parametrize(
    "config",
    [pytest.param(V3, marks=SLOW_ON_GPU), changed(SMALL_V4, q_lora_rank=128)],
    ids=["preprocess", "prolog"],
)
def test_preprocess_and_prolog(backend, config):
    x, cos, sin = inputs(config, 5)
    got = assert_matches_reference(x, small_weights(config, "mxfp8"), cos, sin, backend)
    if config.model_type == SMALL_V4.model_type:
        assert (got.qr.dtype, got.qr_scale.dtype, got.qr_scale.shape) == (FP8, E8M0, (5, 4))


def test_a_layer():
    cache, batch = filled(V3, [(3, 20), (1, 9)], with_new=False)
    weights = small_weights(V3, "mxfp8", input_norm=True)
    assert weights.output.has_block_inputs
    assert_layer_matches(normal(4, 256), weights, cache, batch, XLA, 2e-2)


def test_a_value_that_is_not_finite_stays_in_its_token():
    x = normal(3, 64)
    x[0, 3], x[2, 40] = np.nan, np.inf
    got = mla.quant_matmul(x, mla.quantize(normal(8, 64), "mxfp8"))
    assert np.isfinite(np.asarray(got, F32)).any(axis=1).tolist() == [False, True, False]


def test_it_takes_a_byte_and_a_thirty_second_and_is_about_as_fine_as_fp8():
    w = normal(64, 1024)
    projection = mla.quantize(w, "mxfp8")
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(projection)) == w.size * 33 // 32
    assert 0.02 < np.median(token_errors(float_weight(projection), w)) < 0.028


@pytest.mark.parametrize("dtype", [E8M0, np.uint8, F32], ids=str)
def test_codes_come_with_their_scales_in_any_form(dtype):
    want = mla.quantize(of_many_sizes(8, 80), "mxfp8")
    scale = np.asarray(want.block_scale).T
    scale = scale if dtype == np.uint8 else scale.view(E8M0).astype(dtype)
    assert_same_bytes(mla.quantize(want.weight, "mxfp8", scale=scale), want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": np.full((8, 2), 0.75)}, "scale holds 0.75, expected powers of two"),
        ({"scale": np.full((8, 2), -1.0)}, "scale holds -1.0, expected powers of two"),
        ({"scale": np.ones((2, 8))}, r"scale has shape \(2, 8\), expected \[out=8, in_blocks=2\]"),
        (
            {"scale": np.ones((8, 2)), "input_scale": 0.1},
            "input_scale was given with quant='mxfp8'",
        ),
    ],
)
def test_bad_scales(options, message):
    with pytest.raises(ValueError, match=message):
        mla.quantize(normal(8, 64, dtype=FP8), "mxfp8", **options)
