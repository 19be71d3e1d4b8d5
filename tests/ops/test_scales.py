"""A scale that is zero, negative or not finite raises if it can be read, and else is NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from mla_jax.runtime import checks
from tests.mesh.cases import CONFIG, parallel
from tests.support import (
    BF16,
    F32,
    FP8,
    INT8,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SMALL_V3,
    normal,
    small_weights,
)

WRONG = [0.0, -0.5, np.nan, np.inf, 1e-42]
ROWS = normal(2, 128), normal(2, 32)
MAKERS = {
    "init_cache": lambda scale: mla.init_cache(SMALL_V3, 2, 4, FP8, scale=scale),
    "stacked": lambda scale: mla.init_cache(SMALL_V3, 2, 4, INT8, scale=scale, num_layers=2),
    "wrap_cache": lambda scale: mla.wrap_cache(
        SMALL_V3, jnp.zeros((2, 4, 160), FP8), layout="rows", scale=scale
    ),
    "Parallel": lambda scale: parallel(2, 1).init_cache(SMALL_V3, 2, 4, FP8, scale=scale),
    "quantize": lambda scale: mla.quantize(normal(8, 32), "int8", input_scale=scale),
    "make_weights": lambda scale: mla.make_weights(
        SMALL_V3, kv_scale=scale, **random_arrays(jax.random.key(0), SMALL_V3, BF16, False)
    ),
}


def is_nan(array):
    return np.isnan(np.asarray(array, F32)).all()


@pytest.mark.parametrize("maker", MAKERS)
def test_a_wrong_scale_is_refused_wherever_it_lies(maker):
    make = MAKERS[maker]
    for value in WRONG:
        on_device = jnp.float32(value)
        for call in (
            lambda value=value: make(value),
            lambda scale=on_device: make(scale),
            jax.jit(lambda scale=on_device: make(scale)),
        ):
            with pytest.raises(ValueError, match="scale is .*, expected finite and"):
                call()


@pytest.mark.parametrize("check", [checks.scale, checks.step_scale])
def test_a_signed_scale_may_be_negative_and_nothing_else(check):
    assert check("s", -2, signed=True) == check("s", jnp.int8(-2), signed=True) == -2
    traced = jax.jit(lambda values: check("s", values, (5,), signed=True))(np.float32(WRONG))
    np.testing.assert_array_equal(traced, [np.nan, -0.5, np.nan, np.nan, np.nan])
    with pytest.raises(ValueError, match="s is 0.0, expected finite and not zero"):
        check("s", 0, signed=True)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(FP8, "rows"), pytest.param(INT8, "split", marks=SLOW_IN_KERNELS)],
    ids=str,
)
def test_a_cache_with_a_wrong_traced_scale_gives_nan(backend, dtype, layout):
    @jax.jit
    def step(scale):
        cache = mla.init_cache(SMALL_V3, 1, dtype=dtype, layout=layout, scale=scale)
        cache = mla.write_cache(cache, *ROWS, [0, 1], **backend)
        q, batch = (normal(2, 3, 128), normal(2, 3, 32)), ([[0]], [2], [0, 2])
        attended = mla.paged_attention(*q, cache, *batch, sm_scale=0.1, **backend)
        return mla.read_cache(cache, [0, 1])[0], attended.out, attended.lse

    assert all(np.isfinite(np.asarray(result, F32)).all() for result in step(0.05))
    for value in WRONG:
        assert all(map(is_nan, step(value))), value


def test_wrong_traced_scales_on_a_mesh_and_in_weights_give_nan():
    ops = parallel(2, 1)

    @jax.jit
    def step(scale):
        cache = ops.write_cache(MAKERS["Parallel"](scale), *ROWS, [0, 0])
        product = mla.quant_matmul(ROWS[1], MAKERS["quantize"](scale))
        return ops.read_cache(cache, [0, 0])[0], product

    assert not any(map(is_nan, step(0.05)))
    for value in WRONG:
        assert all(map(is_nan, step(value))), value


def with_step_scales(ops, scale, **backend):
    q, cache = (normal(2, 8, 128), normal(2, 8, 32)), ops.init_cache(CONFIG, 1)
    attended = ops.paged_attention(*q, cache, [[0]], [2], [0, 2], sm_scale=scale, **backend)
    x, options = normal(2, 256), dict(kv_dtype=FP8, kv_scale=scale) | backend
    front = ops.mla_preprocess(x, small_weights(CONFIG), None, None, **options)
    return attended.out, attended.lse, front.latent, front.k_rope


@SLOW_ON_GPU
def test_a_wrong_scale_of_a_step_gives_nan(backend):
    for value in WRONG:
        assert all(map(is_nan, with_step_scales(mla, jnp.float32(value), **backend))), value
        with pytest.raises(ValueError, match="sm_scale is .*, expected finite and positive"):
            with_step_scales(mla, value, **backend)


def test_a_wrong_scale_of_a_step_gives_nan_on_a_mesh():
    assert all(map(is_nan, with_step_scales(parallel(1, 2), jnp.float32(0))))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_scale_that_was_computed_on_the_mesh(axis_type):
    ops = parallel(2, 2, axis_type)
    latent = ops.mla_preprocess(normal(2, 256), small_weights(CONFIG), None, None).latent
    peaks = jnp.abs(latent.astype(F32)).max(1)  # split along data

    def make(scale):
        return ops.init_cache(CONFIG, 2, 4, FP8, scale=scale, num_layers=2)

    for scale in peaks, peaks.max():
        for cache in make(scale), jax.jit(make)(scale):
            np.testing.assert_array_equal(cache.scale, np.broadcast_to(scale, 2))
            assert cache.scale.sharding.is_fully_replicated
    mla.write_cache(mla.init_cache(CONFIG, 1, dtype=FP8, scale=peaks.max()), *ROWS, [0, 1])


def test_a_sample_that_gives_no_scale_gives_nan_in_a_trace():
    scale_of = jax.jit(mla.cache_scale)
    weights, x = small_weights(quant=None), normal(2, 256)
    assert scale_of(x, weights) == mla.cache_scale(x, weights)
    assert is_nan(scale_of(x * 0, weights)) and is_nan(scale_of(x * np.inf, weights))
