import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests import reference
from tests.support import (
    BF16,
    F16,
    F32,
    FP8,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    changed,
    normal,
    small_weights,
    stages_of,
    token_errors,
)


def test_it_is_kv_b_proj():
    arrays = jax.device_get(random_arrays(jax.random.key(0), SMALL_V3, F32, False))
    latent = normal(5, 128, dtype=F32)
    k_nope, values = mla.expand_kv(latent, mla.make_weights(SMALL_V3, **arrays))
    want = (latent @ arrays["kv_b_proj"].T).reshape(5, 3, 80)
    assert token_errors(k_nope, want[..., :48]).max() < 1e-5
    assert token_errors(values, want[..., 48:]).max() < 1e-5


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "tokens", "fields"),
    [
        (BF16, BF16, 1, {}),
        (BF16, BF16, 300, {"qk_rope_head_dim": 0}),
        (F16, F16, 7, {"q_lora_rank": None}),
        (F16, BF16, 7, {}),
        (F32, BF16, 7, {"kv_lora_rank": 37, "qk_nope_head_dim": 5}),
        (BF16, F32, 7, {"num_attention_heads": 1}),
    ],
)
def test_matches_the_reference(backend, dtype, weight_dtype, tokens, fields):
    config = changed(SMALL_V3, **fields)
    weights = small_weights(config, None, dtype=weight_dtype)
    latent = normal(tokens, config.kv_lora_rank, dtype=dtype)
    results = mla.expand_kv(latent, weights, **backend)
    for got, want in zip(results, reference.expand_kv(latent, weights), strict=True):
        assert got.dtype == dtype
        assert_close(got, want)


@pytest.mark.parametrize("tokens", [1, 2, 300])
def test_it_sums_in_float32(backend, tokens):
    """A bfloat16 sum of equal terms stalls at 256 of them."""
    weights = jax.tree.map(jnp.ones_like, small_weights(changed(SMALL_V3, kv_lora_rank=512)))
    for got in mla.expand_kv(jnp.ones((tokens, 512), BF16), weights, **backend):
        np.testing.assert_array_equal(got.astype(F32), 512)


def test_a_traced_layer_of_a_stack(backend):
    layers, latent = [small_weights(seed=seed) for seed in range(2)], normal(5, 128)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    for layer in (0, 1):
        got = mla.expand_kv(latent, stacked, jnp.int32(layer), **backend)
        jax.tree.map(assert_close, got, reference.expand_kv(latent, layers[layer]))


def test_no_tokens(backend):
    k_nope, values = mla.expand_kv(normal(0, 128), small_weights(), **backend)
    assert (k_nope.shape, values.shape) == ((0, 3, 48), (0, 3, 32))


def test_vmap_works_and_grad_raises():
    latents, weights = normal(2, 5, 128, dtype=F32), small_weights()
    got = jax.vmap(lambda latent: mla.expand_kv(latent, weights, implementation="xla"))(latents)
    assert_close(got[1][1], reference.expand_kv(latents[1], weights)[1])
    with pytest.raises(TypeError, match="inference"):
        jax.grad(lambda latent: mla.expand_kv(latent, weights)[0].sum())(latents[0])


def test_naming_a_kernel_is_no_fallback(backend):
    (stage,) = stages_of(mla.expand_kv, normal(5, 128), small_weights(), **backend).values()
    assert (stage.implementation, stage.is_fallback) == ("xla", False)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"latent": normal(5, 160)}, ValueError, r"latent has shape \(5, 160\), .*=128"),
        (lambda: {"latent": normal(5, 3, 128)}, ValueError, r"expected \[tokens, latent=128\]"),
        (lambda: {"latent": normal(5, 128, dtype=FP8)}, TypeError, "latent has dtype float8"),
        (lambda: {"latent": None}, TypeError, "latent must be an array, got None"),
        (lambda: {"weights": None}, TypeError, "weights must be a Weights"),
        (lambda: {"weights": small_weights(SMALL_V4)}, ValueError, "expected the V2/V3 family"),
        (lambda: {"weights": changed(small_weights(), value_up=None)}, ValueError, "no V proj"),
        (lambda: {"layer": 0}, ValueError, "nothing is stacked"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        mla.expand_kv(**dict(latent=normal(5, 128), weights=small_weights()) | change())
