"""Caches that an engine has filled, with its own RoPE."""

import jax
import jax.numpy as jnp
import numpy as np

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests.integration.engines.clients import tpu_inference
from tests.support import F32, normal, token_errors

SIZES = {"hidden_size": 256, "q_lora_rank": 128, "num_attention_heads": 4}
PAST, TOKENS = 150, 154  # We take over for as many tokens as there are heads.


def their_rope(config):
    yarn = config.rope_scaling
    rope = tpu_inference("layers.jax.rope").DeepseekScalingRotaryEmbedding(
        rotary_dim=config.qk_rope_head_dim,
        rope_theta=config.rope_theta,
        original_max_position_embeddings=yarn.original_max_position_embeddings,
        scaling_factor=yarn.factor,
        mscale_value=yarn.mscale,
        mscale_all_dim=yarn.mscale_all_dim,
        dtype=jnp.float32,
    )
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))):
        rope.initialize_cache()
        return lambda vectors: np.asarray(rope.apply_rope(np.arange(len(vectors)), vectors))


def their_rows(config, tensors, x):
    """q and the kv rows, from the checkpoint's tensors as they are stored."""

    def normed(values, name):
        return values / np.sqrt((values**2).mean(1, keepdims=True) + 1e-6) * tensors[name]

    rotate, keys = their_rope(config), tensors["kv_b_proj"].reshape(4, 256, 512)[:, :128]
    q = normed(x @ tensors["q_a_proj"].T, "q_a_layernorm") @ tensors["q_b_proj"].T
    q_nope, q_rope = np.split(q.reshape(len(x), 4, 192), [128], 2)
    latent, k_rope = np.split(x @ tensors["kv_a_proj_with_mqa"].T, [512], 1)
    absorbed = np.einsum("thn,hnl->thl", q_nope, keys)
    return absorbed, rotate(q_rope), normed(latent, "kv_a_layernorm"), rotate(k_rope[:, None])[:, 0]


def test_we_decode_from_their_cache_and_they_from_our_rows():
    config = mla.preset("deepseek-v3", rope_order="pairs", **SIZES)
    tensors = jax.device_get(random_arrays(jax.random.key(0), config, F32, False))
    weights, x = mla.make_weights(config, **tensors), normal(TOKENS, 256, dtype=F32)
    rows = their_rows(config, tensors, x)
    run = tpu_inference("kernels.mla.v1.kernel").ref_mla_ragged_paged_attention

    def attend(rows, array, keys):
        batch = map(jnp.array, ([keys], [1, 0], [0, len(rows[0])], [0, 0, 1]))
        return run(*map(jnp.asarray, rows), jnp.copy(array), *batch, sm_scale=config.softmax_scale)

    (empty,) = mla.init_cache(config, 2, dtype=F32, layout="packed").arrays
    _, filled = attend([part[:PAST] for part in rows], empty, PAST)
    out, _ = attend([part[PAST:] for part in rows], filled, TOKENS)
    want = mla.project_out(out, weights)

    front = mla.mla_preprocess(x[PAST:], weights, *mla.rope_tables(config, range(PAST, TOKENS)))
    out, _ = attend((front.q_nope, front.q_rope, front.latent, front.k_rope), filled, TOKENS)
    assert token_errors(mla.project_out(out, weights), want).max() < 1e-4

    cache = mla.wrap_cache(config, filled, layout="packed")
    got = mla.attention_layer(x[PAST:], weights, cache, [[1, 0]], [TOKENS], [0, TOKENS - PAST])
    assert token_errors(got.out, want).max() < 1e-4
