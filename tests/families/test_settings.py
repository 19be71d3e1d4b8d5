"""JAX's settings for finding mistakes in the caller's code change none of our results."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.quant.schemes import SCHEMES
from tests.mesh.cases import CONFIG, parallel
from tests.support import (
    BF16,
    F32,
    FP8,
    INT8,
    SLOW_ON_GPU,
    SMALL_V3,
    SMALL_V32,
    assert_same_bytes,
    changed,
    normal,
    on_host,
    sampled,
)
from tests.v4 import v4_config


@contextlib.contextmanager
def strictly():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@contextlib.contextmanager
def all_at_once():
    with strictly(), jax.disable_jit(), jax.enable_x64(True):
        yield


def assert_unchanged(run, settings=all_at_once):
    want = on_host(run())
    with settings():
        assert_same_bytes(run(), want)


def layer(config, weights, dtype, x_dtype=BF16, ops=mla, wrap=lambda step: step, **options):
    scale = 0.05 if dtype in (FP8, INT8) else None
    is_v4 = config.model_type == "deepseek_v4"
    cache = ops.init_cache(config, 1, 128, dtype, scale=scale, window_pages=1 if is_v4 else None)
    options |= {"window_table": [[0]]} if is_v4 else {}

    def step(x, weights, cache):
        return ops.attention_layer(x, weights, cache, [[0]], [5], [0, 5], **options)

    return wrap(step)(normal(5, 256, dtype=x_dtype), weights, cache)


LAYERS = {
    "V4, ratio 4": (v4_config(4), "fp8_block", "fp8_ds_mla", BF16, {}),
    "expanded": (SMALL_V3, "int8_static", INT8, BF16, {"form": "expanded"}),
    "float32 with bfloat16 weights": (SMALL_V3, None, BF16, F32, {}),
    "sparse": (SMALL_V32, "fp8_block_w8a8", "fp8_ds_mla", BF16, {}),
    "V4, window": (v4_config(0), "int8", FP8, BF16, {}),
    "V4, ratio 128": (v4_config(128), "fp8", BF16, F32, {}),
}


@sampled(2, name=LAYERS)
def test_a_layer_of_each_family(name):
    config, quant, dtype, x_dtype, options = LAYERS[name]

    def run():
        weights = mla.random_weights(jax.random.key(0), config, quant, input_norm=True)
        return weights, layer(config, weights, dtype, x_dtype, **options)

    assert_unchanged(run)


@SLOW_ON_GPU
def test_the_kernels(backend):
    weights = mla.random_weights(jax.random.key(0), SMALL_V3, "int8")
    assert_unchanged(lambda: layer(SMALL_V3, weights, FP8, **backend))
    assert_unchanged(lambda: layer(SMALL_V3, weights, FP8, wrap=jax.jit, **backend), strictly)


def test_on_a_mesh_and_in_a_callers_jit():
    ops, weights = parallel(1, 2), mla.random_weights(jax.random.key(0), CONFIG)
    assert_unchanged(lambda: layer(CONFIG, ops.shard(weights), FP8, F32, ops))
    assert_unchanged(lambda: layer(CONFIG, weights, FP8, F32, wrap=jax.jit), strictly)


@pytest.mark.parametrize("quant", [None, *SCHEMES, "static"])
def test_each_kind_of_quantisation(quant):
    static = {"quant": "int8", "input_scale": 0.05, "input_offset": 3}

    def run():
        options = static if quant == "static" else {"quant": quant}
        projection = mla.quantize(normal(16, 256), bias=normal(16), **options)
        return projection, mla.quant_matmul(normal(2, 256, dtype=F32), projection)

    assert_unchanged(run)


def test_the_other_ops():
    config = changed(SMALL_V32, index_topk=2)
    weights, x = mla.random_weights(jax.random.key(0), config), normal(3, 256)
    batch = [[0]], [3], [0, 3]

    def run():
        cache = mla.init_cache(config, 2, 4, FP8, scale=mla.cache_scale(x, weights))
        tables = mla.rope_tables(config, jnp.arange(3))
        front = mla.mla_preprocess(x, weights, *tables, cache, range(3), return_q_latent=True)
        chosen = mla.indexer(x, front.q_latent, weights, front.cache, *batch)
        cache = mla.copy_pages(chosen.cache, [0], [1])
        part = mla.export_pages(cache, jnp.array([1, -1]))
        other = mla.init_cache(config, 3, 3, FP8, layout="split", scale=cache.scale)
        options = dict(sm_scale=jnp.bfloat16(0.1), indices=chosen.indices, sinks=normal(3))
        attended = mla.paged_attention(front.q_nope, front.q_rope, cache, *batch, **options)
        rows = mla.read_cache(cache, [4, 5])
        return (
            mla.merge_attention(attended.out[None], attended.lse[None]),
            mla.project_out(
                attended.out,
                mla.quantize_o_proj_input(mla.random_weights(jax.random.key(0), config, "int8")),
            ),
            mla.expand_kv(rows[0], weights),
            mla.import_pages(other, part, range(3)),
            mla.write_cache(cache, *rows, [6, 7]),
            mla.top_k(normal(2, 9, dtype=F32), 3, [9, 2]),
            mla.reshape_and_cache(
                x.reshape(3, 8, 32), None, jnp.zeros((1, 4, 8, 32), BF16), None, range(3)
            ),
        )

    assert_unchanged(run)


def test_a_cache_is_donated_without_jit_too():
    cache = mla.init_cache(SMALL_V3, 1)
    with jax.disable_jit():
        written = mla.write_cache(cache, normal(1, 128), normal(1, 32), [0])
    assert cache.arrays[0].is_deleted() and np.asarray(written.arrays[0], F32).any()


@sampled(1, q_scale=[None, 0.05])
def test_codes_in_and_out(q_scale):
    weights, x = mla.random_weights(jax.random.key(0), SMALL_V3, "fp8"), normal(3, 256, dtype=FP8)

    def run():
        given = *mla.rope_tables(SMALL_V3, range(3)), mla.init_cache(SMALL_V3, 1), range(3)
        front = mla.mla_preprocess(x, weights, *given, x_scale=0.5, q_dtype=INT8, q_scale=q_scale)
        scales = dict(sm_scale=0.1, q_scale=q_scale or front.q_scale)
        batch = [[0]], [3], [0, 3]
        return mla.paged_attention(front.q_nope, front.q_rope, front.cache, *batch, **scales)

    assert_unchanged(run)
