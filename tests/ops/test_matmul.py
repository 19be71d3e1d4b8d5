import jax
import numpy as np
import pytest

import mla_jax as mla
from tests import reference
from tests.support import (
    BF16,
    F32,
    NO_FLOAT32_ON_GPU,
    SLOW_ON_GPU,
    assert_close,
    normal,
    token_errors,
)

STATIC = {"input_scale": 0.04, "input_offset": -7}


@pytest.mark.parametrize(
    ("batch", "fan_out", "dtype", "quant", "options"),
    [
        pytest.param((1,), 37, F32, None, {}, marks=NO_FLOAT32_ON_GPU),
        ((2, 5), 1096, BF16, "int8", {}),
        pytest.param((300,), 200, F32, "int8", STATIC, marks=SLOW_ON_GPU),
        pytest.param(
            (), 1, BF16, "int8", {}, marks=pytest.mark.refused_on("gpu", "output width, 1,")
        ),
        ((9,), 200, BF16, "fp8", {}),
        pytest.param(
            (3,),
            130,
            F32,
            "fp8",
            {"input_scale": 0.004},
            marks=pytest.mark.refused_on("gpu", "output width, 130,"),
        ),
        ((3,), 136, BF16, "fp8", {"input_scale": 0.004}),
        ((9,), 296, BF16, "fp8_block", {}),
    ],
)
def test_matches_the_reference(backend, batch, fan_out, dtype, quant, options):
    x, w = normal(*batch, 288, dtype=dtype), normal(fan_out, 288, dtype=dtype, seed=1)
    projection = mla.quantize(w, quant, bias=normal(fan_out), **options)
    got, want = mla.quant_matmul(x, projection, **backend), reference.quant_matmul(x, projection)
    assert (got.shape, got.dtype) == ((*batch, fan_out), dtype)
    assert_close(got.reshape(-1, fan_out), want.reshape(-1, fan_out))


@pytest.mark.parametrize(("options", "limit"), [({}, 0.013), (STATIC, 0.017)])
def test_int8_stands_for_the_float_product(options, limit):
    """The limits are a little above the quantisers' own noise: a step over the root of 12."""
    x, w, bias = normal(16, 512, dtype=F32), normal(256, 512, dtype=F32), normal(256, dtype=F32)
    w *= np.geomspace(0.5, 2, 256, dtype=F32)[:, None]
    got = mla.quant_matmul(x, mla.quantize(w, "int8", bias=20 * bias, **options))
    assert token_errors(got - 20 * bias, x @ w.T).max() < limit


def test_given_codes_are_used_exactly():
    codes = np.array([[127, -128], [3, 4]], np.int8)
    projection = mla.quantize(
        codes, "int8", scale=np.array([[0.5], [-2]]), input_scale=0.25, input_offset=100
    )
    x = np.array([[1, -2], [1000, 0]], F32)  # the second saturates at (127 - 100) / 4
    np.testing.assert_array_equal(mla.quant_matmul(x, projection), [[191.5, 10], [428.625, -40.5]])


@pytest.mark.parametrize("tokens", [1, 32, 33])
def test_int8_is_exact_with_the_weights_on_either_side(tokens):
    """The CPU puts them on the left for few tokens. Integers make every sum exact."""
    rng = np.random.default_rng(0)
    codes = rng.integers(-128, 128, (32, 64), dtype=np.int8)
    x = rng.integers(-128, 128, (2, tokens, 64)).astype(F32)
    projection = mla.quantize(codes, "int8", scale=np.ones(32), input_scale=1.0)

    def multiply(x):
        return mla.quant_matmul(x, projection, implementation="xla")

    np.testing.assert_array_equal(multiply(x[0]), x[0] @ codes.T)
    np.testing.assert_array_equal(jax.vmap(multiply)(x), x @ codes.T)


@pytest.mark.parametrize(
    ("offset", "code", "most"), [(0, -128, 131_071), (-128, 127, 65_793), (60, -128, 89_240)]
)
def test_static_int8_s_largest_sum_fits_and_one_more_input_is_refused(offset, code, most):
    def static(fan_in):
        codes = np.full((2, fan_in), -128, np.int8)
        return mla.quantize(codes, "int8", scale=1.0, input_scale=1.0, input_offset=offset)

    got = mla.quant_matmul(np.full((2, most), code - offset, F32), static(most))
    np.testing.assert_array_equal(got, np.full((2, 2), -128 * (code - offset) * most, F32))
    with pytest.raises(ValueError, match=f"w has {most + 1} columns, expected at most {most} "):
        static(most + 1)


def test_a_traced_offset_is_a_code_or_gives_nan():
    @jax.jit
    def project(x, w, offset):
        return mla.quant_matmul(x, mla.quantize(w, "int8", input_scale=0.5, input_offset=offset))

    x, w = np.ones((2, 32), F32), np.full((8, 32), 127, F32)
    np.testing.assert_allclose(project(x, w, 3.0), 127 * 32, 1e-6)
    assert np.isnan([project(x, w, 3.5), project(x, w, 128.0)]).all()
    with pytest.raises(ValueError, match="at most 65793 for int8 with a traced input offset"):
        project(x, np.ones((1, 65_794), F32), 0)
    with pytest.raises(ValueError, match=r"input_offset has shape \(2,\), expected one value"):
        project(x, w, np.zeros(2))


def test_no_tokens(backend):
    assert mla.quant_matmul(
        normal(0, 32), mla.quantize(normal(8, 32), "int8"), **backend
    ).shape == (0, 8)
