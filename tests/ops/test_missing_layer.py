"""A traced layer that does not exist writes nothing, and gives NaN."""

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from tests.batches import queries
from tests.support import (
    FP8,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    assert_same_bytes,
    inputs,
    normal,
    small_weights,
    used_cache,
)


def all_nan(*results):
    return all(jnp.isnan(array).all() for array in jax.tree.leaves(results))


def two_layers(config):
    return jax.tree.map(
        lambda *leaves: jnp.stack(leaves), *(small_weights(config, seed=seed) for seed in (0, 1))
    )


@pytest.mark.parametrize(
    ("op", "config", "layout"),
    [
        (mla.mla_preprocess, SMALL_V3, "packed"),
        pytest.param(mla.mla_prolog, SMALL_V4, "transposed", marks=SLOW_ON_GPU),
    ],
    ids=["fused on a TPU", "not fused"],
)
def test_stacked_weights_spare_an_unstacked_cache(backend, op, config, layout):
    weights, (x, cos, sin) = two_layers(config), inputs(config, 2)
    cache, before = used_cache(config, layout=layout)
    for layer in (2, -1):
        got = op(x, weights, cos, sin, cache, [0, 5], layer=jnp.int32(layer), **backend)
        cache = got.cache
        assert all_nan(got.q_rope if op is mla.mla_preprocess else got.q[..., -32:])
    assert_same_bytes(cache, before)


def test_attention_and_read_cache_give_nan(backend):
    cache = mla.init_cache(SMALL_V3, 1, dtype=FP8, layout="packed", scale=[0.1, 0.03], num_layers=2)
    for layer in (0, 1):
        cache = mla.write_cache(
            cache, normal(3, 128, seed=layer), normal(3, 32), range(3), layer=layer
        )

    def attend(layer):
        arguments = *queries(SMALL_V3, 1), cache, [[0]], [3], [0, 1]
        return mla.paged_attention(*arguments, sm_scale=0.1, layer=jnp.int32(layer), **backend)

    first, last = attend(0), attend(1)
    assert jnp.isfinite(first.out).all() and (first.out != last.out).any()
    assert all_nan(attend(-1), attend(2), mla.read_cache(cache, [0], layer=jnp.int32(-1)))


def test_project_out_gives_nan(backend):
    weights, latents = two_layers(SMALL_V3), normal(2, 3, 128)
    got = [
        mla.project_out(latents, weights, jnp.int32(layer), **backend) for layer in (-1, 0, 1, 2)
    ]
    assert jnp.isfinite(got[1]).all() and (got[1] != got[2]).any()
    assert all_nan(got[0], got[3])


def test_the_other_ops_give_nan():
    weights, x, layer = two_layers(SMALL_V3), normal(2, 256), jnp.int32(2)
    assert all_nan(mla.expand_kv(normal(2, 128), weights, layer))
    assert all_nan(mla.mla_preprocess(x, weights, None, None, layer=layer).q_nope)
    assert all_nan(mla.mla_prolog(x, two_layers(SMALL_V4), None, None, layer=layer).q)
    for own in (weights, two_layers(SMALL_V4)):
        assert all_nan(jax.jit(mla.cache_scale, static_argnums=2)(x, own, FP8, layer=layer))
    cache = mla.init_cache(SMALL_V3, 1)
    got = mla.attention_layer(x, weights, cache, [[0]], [1], [0, 1], layer=layer)
    assert all_nan(got.out[0]) and not got.out[1].any() and not got.cache.arrays[0].any()
