"""tests/integration/parity compares its values and gradients with transformers'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.mesh.cases import CONFIG, parallel
from tests.shapes import V3, spec, weight_shapes
from tests.support import BF16, F32, assert_same_bytes, changed, normal, sampled, token_errors
from tests.weights import FAMILIES, KINDS, stack, weights_of

TOKENS = 60
X = normal(TOKENS, 256, dtype=F32)


def served(x, weights, *indices, **options):
    cache = mla.init_cache(weights.config, 1, 64, x.dtype)
    return mla.attention_layer(x, weights, cache, [[0]], [len(x)], [0, len(x)], *indices, **options)


@pytest.mark.parametrize("family", ["v3", "no q rank, in pairs", "no rope", "longrope", "sparse"])
def test_it_equals_the_layer(family):
    weights = weights_of(family, "float16")  # This kind has biases, and the input norm.
    got, want = mla.plain_attention(X, weights), served(X, weights)
    assert token_errors(got.out, want.out).max() < 2e-5
    assert_same_bytes(got.indices, want.indices)
    latent, k_rope = mla.read_cache(want.cache, range(TOKENS))
    np.testing.assert_allclose(got.latent, latent, atol=1e-5)
    np.testing.assert_allclose(got.k[:, 2, 48:], k_rope, atol=1e-5)


@sampled(4, kind=KINDS[3:-1][::-1], dtype=[F32, BF16])
def test_and_so_it_does_in_8_bits(kind, dtype):
    """In bfloat16 the forms round at different points, after which an 8-bit code may differ."""
    weights, x = weights_of("v3", kind), X.astype(dtype)
    want = served(x, weights).out
    errors = token_errors(mla.plain_attention(x, weights).out, want)
    if dtype == F32:
        assert np.median(errors) < 2e-5 and errors.max() < 2e-2
    elif weights.output.quantizer is None:
        assert errors.max() < 8e-3
    else:
        in_floats = mla.make_weights(weights.config, **weights.to_arrays(F32))
        cost_of_codes = token_errors(mla.plain_attention(x, in_floats).out, want)
        assert np.median(errors) < np.median(cost_of_codes) / 2


def test_its_values_explain_its_result():
    weights = weights_of("sparse", "float32")
    r, arrays = mla.plain_attention(X, weights), weights.to_arrays()
    is_selected = (np.asarray(r.indices)[:, :, None] == np.arange(TOKENS)).any(axis=1)
    assert is_selected.sum(axis=1).tolist() == np.minimum(np.arange(TOKENS) + 1, 24).tolist()
    least = np.where(is_selected, r.index_scores, np.inf).min(axis=1, keepdims=True)
    assert (np.where(is_selected, -np.inf, r.index_scores) <= least).all()
    scores = np.einsum("thd,shd->hts", r.q, r.k) * weights.config.softmax_scale
    powers = np.where(is_selected, np.exp(scores), 0)
    np.testing.assert_allclose(r.probabilities, powers / powers.sum(2, keepdims=True), atol=1e-5)
    attended = np.einsum("hts,shv->thv", r.probabilities, r.v).reshape(TOKENS, -1)
    np.testing.assert_allclose(r.out, attended @ arrays["o_proj"].T, atol=1e-4)


def test_a_shared_layer_takes_indices_and_ignores_those_it_cannot_see():
    weights = weights_of("shared", "float32")
    indices = np.random.default_rng(0).integers(-5, TOKENS + 5, (TOKENS, 9))
    got, want = mla.plain_attention(X, weights, indices), served(X, weights, indices)
    np.testing.assert_allclose(got.out, want.out, atol=1e-4)
    assert_same_bytes(got.indices, want.indices)
    with pytest.raises(ValueError, match="more than index_topk=24 .* pass the indices"):
        mla.plain_attention(X, weights)
    dense = mla.plain_attention(X, weights, dense=True)
    assert token_errors(dense.out, served(X, weights, dense=True).out).max() < 2e-5
    assert dense.indices is None


def test_a_short_sequence_selects_all_its_keys():
    weights = weights_of("sparse", "float32")
    assert_same_bytes(mla.plain_attention(X[:5], weights).indices, served(X[:5], weights).indices)
    assert mla.plain_attention(X[:0], weights).out.shape == (0, 256)


def test_vmap_and_a_stack():
    layers = [weights_of("v3", "int8", seed) for seed in range(2)]
    run = jax.jit(lambda x, layer: mla.plain_attention(x, stack(layers), layer=layer).out)
    got = jax.vmap(run, (0, None))(X.reshape(2, 30, 256), 1)
    assert token_errors(got[1], mla.plain_attention(X[30:], layers[1]).out).max() < 1e-5
    assert np.isnan(run(X[:30], 2)).all()


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_weights(axis_type):
    weights = mla.random_weights(jax.random.key(0), CONFIG, dtype=F32)
    got = mla.plain_attention(X, parallel(1, 2, axis_type).shard(weights))
    assert token_errors(got.out, mla.plain_attention(X, weights).out).max() < 1e-5


@sampled(2, kind=["int8", "mxfp8", "static int8 with an offset", "fp8_block_w8a8"])
def test_a_gradient_passes_through_8_bit_activations(kind):
    def gradient(weights):
        return jax.grad(lambda x: (mla.plain_attention(x, weights).out * X).sum())(X).ravel()

    weights = weights_of("v3", kind)
    got, want = (
        gradient(weights),
        gradient(mla.make_weights(weights.config, **weights.to_arrays(F32))),
    )
    assert jnp.linalg.norm(got - want) < 0.2 * jnp.linalg.norm(want)


def test_codes_have_no_gradient():
    with pytest.raises(TypeError, match="weights in 8 bits have no gradient"):
        jax.grad(lambda weights: mla.plain_attention(X, weights).out.sum())(weights_of("v3", "fp8"))


def test_the_ops_point_here():
    with pytest.raises(TypeError, match="differentiate mla_jax.plain_attention"):
        jax.grad(lambda x: served(x, weights_of("v3", "float32")).out.sum())(X)


def test_bad_input():
    weights = weights_of("v3", "float32")
    config = changed(FAMILIES["longrope"], use_long_factor=False)
    short = mla.make_weights(config, **weights.to_arrays())
    for x, own, error, message in [
        (X[None], weights, ValueError, r"x has shape \(1, 60, 256\)"),
        (X.astype(int), weights, TypeError, "x has dtype int"),
        (X, weights_of("v4 window", "float32"), ValueError, "DeepSeek-V4's, expected the V2/V3"),
        (X, weights_of("v3", "the least"), ValueError, "no output projection"),
        (X, stack([weights] * 2), ValueError, "layer is missing"),
        (normal(65, 256), short, ValueError, "x has 65 tokens, expected at most 64"),
        (spec((3000, 7168), BF16), weight_shapes(V3, None), ValueError, "expected at most 2896"),
    ]:
        with pytest.raises(error, match=message):
            mla.plain_attention(x, own)
