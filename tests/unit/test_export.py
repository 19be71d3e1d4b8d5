"""Programs that go through `jax.export`, and are serialised."""

import functools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax import export
from tests.support import (
    BF16,
    FP8,
    SLOW,
    SMALL_V3,
    SMALL_V4,
    SMALL_V32,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    small_weights,
)
from tests.v4 import one_layer, v4_config

LONGROPE = mla.RopeScaling(
    rope_type="longrope",
    factor=2,
    original_max_position_embeddings=8,
    short_factor=[1] * 16,
    long_factor=[2] * 16,
)


def assert_survives(op, *arguments):
    function = jax.jit(lambda *arguments: op(*arguments))
    stored = jax.export.export(function)(*arguments).serialize()
    got, want = jax.export.deserialize(stored).call(*arguments), function(*arguments)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bytes(got, want)


def cache_of(config, dtype):
    return mla.init_cache(config, 2, dtype=dtype, scale=0.125 if dtype == FP8 else None)


@pytest.mark.parametrize(
    ("config", "dtype"), [(SMALL_V3, BF16), (changed(SMALL_V3, rope_scaling=LONGROPE), FP8)]
)
def test_the_layer(config, dtype):
    """Outside an export, a CPU writes fp8 with a callback, which could not be serialised."""
    batch = map(jnp.array, ([[1]], [2], [0, 2]))
    weights = small_weights(config, "int8_static", input_norm=True)
    assert_survives(mla.attention_layer, normal(2, 256), weights, cache_of(config, dtype), *batch)


@pytest.mark.parametrize(
    ("op", "config"), [(mla.mla_preprocess, SMALL_V3), (mla.mla_prolog, SMALL_V4)]
)
def test_preprocess_and_prolog(op, config):
    x, cos, sin = inputs(config, 2)
    assert_survives(
        op,
        x,
        small_weights(config, "fp8_block_w8a8"),
        cos,
        sin,
        cache_of(config, BF16),
        jnp.arange(2),
    )


def test_a_sparse_layer():
    cache, batch = mla.init_cache(SMALL_V32, 2, dtype="fp8_ds_mla"), ([[1]], [30], [0, 30])
    arguments = normal(30, 256), small_weights(SMALL_V32), cache, *map(jnp.array, batch)
    assert_survives(mla.attention_layer, *arguments)


@pytest.mark.parametrize("ratio", [pytest.param(0, marks=SLOW), 4])
def test_a_v4_layer(ratio):
    config, table = v4_config(ratio), jnp.array([[1]])
    cache = mla.init_cache(config, 2, dtype="fp8_ds_mla", window_pages=2)
    batch = table, jnp.array([30]), jnp.array([0, 30])
    assert_survives(one_layer, normal(30, 256), small_weights(config), cache, table, *batch)


def test_attention_and_a_copy_of_pages():
    cache = mla.write_cache(cache_of(SMALL_V3, FP8), normal(2, 128), normal(2, 32), [0, 1])
    q, batch = (normal(1, 3, 128), normal(1, 3, 32)), map(jnp.array, ([[0]], [2], [0, 1]))
    assert_survives(functools.partial(mla.paged_attention, sm_scale=0.1), *q, cache, *batch)
    assert_survives(mla.copy_pages, cache, jnp.array([0]), jnp.array([1]))


def test_the_stored_form_has_a_version():
    stored = b'{"version": 1, "fields": ["rows", [128, 32], {"dtype": "bfloat16"}, null]}'
    assert export.serialize(export.deserialize(stored)) == stored
    assert export.deserialize(stored) == ("rows", (128, 32), BF16, None)
    with pytest.raises(ValueError, match="records of version 2, expected 1: upgrade"):
        export.deserialize(stored.replace(b": 1,", b": 2,"))
