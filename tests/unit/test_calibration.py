import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from mla_jax.tools.compare import token_errors
from tests import reference
from tests.mesh.cases import CONFIG, parallel
from tests.support import F32, FP8, INT8, SMALL_V3, SMALL_V4, changed, normal, small_weights

X = normal(32, 256, dtype=F32)
STRETCHED = mla.RopeScaling(rope_type="yarn", factor=40, original_max_position_embeddings=4096)


def with_norm_weights(config, gain):
    arrays = random_arrays(jax.random.key(0), config, F32, False)
    name = "kv_norm" if "kv_norm" in arrays else "kv_a_layernorm"
    return mla.make_weights(config, **arrays | {name: arrays[name] * gain})


def test_the_rope_key_is_not_clipped_beside_a_small_latent():
    weights, tables = with_norm_weights(SMALL_V3, 0.1), mla.rope_tables(SMALL_V3, range(32))

    def attend(dtype, scale=None):
        cache = mla.init_cache(SMALL_V3, 1, dtype=dtype, scale=scale)
        front = mla.mla_preprocess(X, weights, *tables, cache, range(32))
        q, batch = (front.q_nope, front.q_rope), ([[0]], [32], [0, 32])
        return mla.paged_attention(*q, front.cache, *batch, sm_scale=SMALL_V3.softmax_scale).out

    def error(scale):
        return token_errors(attend(FP8, scale)[None], attend(F32)[None])

    latent = reference.mla_preprocess(X, weights, *tables).latent
    assert 0.3 < error(np.abs(latent).max() / 448) < np.inf
    assert error(mla.cache_scale(X, weights)) < 0.05


@pytest.mark.parametrize(
    ("config", "gain", "dtype"),
    [
        (SMALL_V3, 0.1, FP8),
        (SMALL_V3, 9, FP8),
        (SMALL_V3, 0.1, INT8),
        (changed(SMALL_V3, rope_order="pairs", rope_scaling=STRETCHED), 0.1, FP8),
        (changed(SMALL_V3, qk_rope_head_dim=0), 1, FP8),
        (changed(SMALL_V4, rope_scaling=STRETCHED), 1, FP8),
        (changed(SMALL_V4, rope_scaling=STRETCHED), 1, INT8),
    ],
)
def test_the_largest_value_at_any_position_just_fits(config, gain, dtype):
    weights, x = with_norm_weights(config, gain), np.tile(X[:2], (512, 1))
    tables = mla.rope_tables(config, np.random.default_rng(0).integers(0, 2**20, len(x)))
    if config.model_type == "deepseek_v4":
        scaled = reference.mla_prolog(x, weights, *tables).kv
    else:
        rows = reference.mla_preprocess(x, weights, *tables)
        scaled = np.hstack([rows.latent, rows.k_rope]) if dtype == FP8 else rows.latent
    scale = mla.cache_scale(X[:2], weights, dtype)
    assert (scale.shape, scale.dtype) == ((), F32)
    assert 0.999 < np.abs(scaled).max() / scale / (448 if dtype == FP8 else 127) < 1.00001


def test_stacked_sharded_and_traced():
    layers = [small_weights(CONFIG, seed=seed) for seed in range(2)]
    stacked = parallel(1, 2).shard(jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers))
    got = jax.lax.map(lambda layer: mla.cache_scale(X, stacked, layer=layer), jnp.arange(2))
    want = [mla.cache_scale(X, weights) for weights in layers]
    assert want[0] != want[1]
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[:0]}, "x has no tokens"),
        ({"x": X * 0}, "x gives rows that are all zero"),
        ({"x": np.vstack([X, np.full((1, 256), np.nan, F32)])}, "x gives rows that are not finite"),
        ({"x": X[:, :8]}, r"x has shape \(32, 8\)"),
        ({"dtype": "bfloat16"}, "dtype is bfloat16, which is stored unscaled"),
        ({"layer": 0}, "nothing is stacked"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        mla.cache_scale(**{"x": X, "weights": small_weights(quant=None)} | change)
