"""Preprocess and `project_out` with `absorbed=False`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from mla_jax.runtime.stages import use_tilings
from tests import reference
from tests.support import (
    BF16,
    F16,
    F32,
    NO_FLOAT32_ON_GPU,
    SLOW,
    SLOW_IN_KERNELS,
    SLOW_ON_GPU,
    SLOW_ON_TPU,
    SMALL_V3,
    XLA,
    assert_close,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    small_weights,
    stages_of,
    token_errors,
    used_cache,
)


def assert_matches(got, x, weights, cos, sin, head_major=False):
    want = reference.mla_preprocess(x, weights, cos, sin, absorbed=False)
    config, has_codes = weights.config, weights.up.q_nope_up.quantizer is not None
    assert want.q_nope.shape == (len(x), config.num_attention_heads, config.qk_nope_head_dim)
    got = changed(got, q_nope=got.q_nope.swapaxes(0, 1)) if head_major else got
    for field in ("q_nope", "q_rope", "latent", "k_rope"):
        values, wanted = getattr(got, field), getattr(want, field).astype(x.dtype)
        assert (values.shape, values.dtype) == (wanted.shape, wanted.dtype)
        if wanted.size:
            assert_close(values, wanted, has_codes=has_codes)


@pytest.mark.parametrize(
    ("quant", "dtype", "tokens", "head_major", "fields"),
    [
        ("int8", BF16, 9, False, {"num_attention_heads": 10}),
        pytest.param(
            None, BF16, 5, True, {"q_lora_rank": None, "qk_nope_head_dim": 128}, marks=SLOW_ON_TPU
        ),
        pytest.param("fp8_block", BF16, 1, False, {"qk_rope_head_dim": 0}, marks=SLOW_IN_KERNELS),
        # A GPU could not absorb into this latent.
        pytest.param("int8_static", BF16, 8, True, {"kv_lora_rank": 96}, marks=SLOW_IN_KERNELS),
        pytest.param(None, F32, 3, False, {}, marks=NO_FLOAT32_ON_GPU),
        pytest.param(None, F16, 3, False, {}, marks=pytest.mark.refused_on("tpu", "float16")),
        pytest.param(
            "fp8_block_w8a8", BF16, 7, False, {}, marks=pytest.mark.refused_on("tpu", "by block")
        ),
        # On a GPU, these heads are too wide for one tile.
        pytest.param(
            "fp8",
            BF16,
            2,
            False,
            {"qk_nope_head_dim": 320, "num_attention_heads": 2},
            marks=SLOW_ON_TPU,
        ),
        pytest.param("int8", BF16, 150, False, {}, marks=SLOW_IN_KERNELS),
    ],
)
def test_preprocess_matches_the_reference(backend, quant, dtype, tokens, head_major, fields):
    config = changed(SMALL_V3, **fields)
    weights, (x, cos, sin) = (
        small_weights(config, quant, dtype=dtype),
        inputs(config, tokens, dtype),
    )
    got = mla.mla_preprocess(x, weights, cos, sin, absorbed=False, head_major=head_major, **backend)
    assert_matches(got, x, weights, cos, sin, head_major)


def test_q_nope_is_the_nope_rows_of_the_up_projection():
    config = changed(SMALL_V3, q_lora_rank=None)
    arrays = jax.device_get(random_arrays(jax.random.key(0), config, F32, False))
    x, weights = normal(5, 256, dtype=F32), mla.make_weights(config, **arrays)
    got = mla.mla_preprocess(x, weights, None, None, absorbed=False).q_nope
    assert token_errors(got, (x @ arrays["q_proj"].T).reshape(5, 3, 80)[..., :48]).max() < 1e-5


@SLOW_ON_GPU
def test_a_layer_of_a_stack_writes_the_cache_as_with_absorption(backend):
    layers, (x, cos, sin) = [small_weights(seed=seed) for seed in range(2)], inputs(SMALL_V3, 4)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)

    def run(absorbed):
        cache, _ = used_cache(SMALL_V3, layout="packed", num_layers=2)
        options = dict(layer=1, absorbed=absorbed, return_q_latent=True, **backend)
        return mla.mla_preprocess(x, stacked, cos, sin, cache, [5, -1, 130, 4], **options)

    got, want = run(False), reference.mla_preprocess(x, layers[1], cos, sin, absorbed=False)
    assert_close(got.q_nope, want.q_nope, has_codes=True)
    assert_same_bytes(changed(got, q_nope=None), changed(run(True), q_nope=None))


def test_no_backend_takes_the_absorption_weights(backend):
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, 8)

    def takes_them(absorbed):
        def run(absorb):
            own = changed(weights, up=changed(weights.up, absorb=absorb))
            return mla.mla_preprocess(x, own, cos, sin, absorbed=absorbed, **backend)

        (call,) = jax.make_jaxpr(run)(weights.up.absorb).eqns
        body, shape = call.params["jaxpr"].jaxpr, weights.up.absorb.shape
        # The guards against `grad` and `vmap` pass every array through, and compute nothing.
        uses = [eqn for eqn in body.eqns if not eqn.primitive.name.startswith("custom_")]
        return any(var.aval.shape == shape for eqn in uses for var in eqn.invars)

    assert takes_them(True) and not takes_them(False)


@SLOW
def test_every_candidate_tiling_agrees(backend):
    config = changed(SMALL_V3, num_attention_heads=2, qk_nope_head_dim=64)
    weights, (x, cos, sin) = small_weights(config), inputs(config, 70)
    options = dict(absorbed=False, **backend)
    choice = stages_of(mla.mla_preprocess, x, weights, cos, sin, **options)["mla_preprocess"]
    # Of a GPU's tilings, only the heads' part differs from the absorbed form's.
    for tiling in {getattr(t, "heads", t): t for t in choice.candidates}.values():
        with use_tilings({"mla_preprocess": tiling}):
            got = mla.mla_preprocess(x, weights, cos, sin, **options)
        assert_matches(got, x, weights, cos, sin)


def test_no_tokens(backend):
    weights, (x, cos, sin), options = (
        small_weights(),
        inputs(SMALL_V3, 0),
        backend | {"absorbed": False},
    )
    assert mla.mla_preprocess(x, weights, cos, sin, **options).q_nope.shape == (0, 3, 48)
    assert mla.project_out(normal(0, 3, 32), weights, **options).shape == (0, 256)


def test_int8_queries_are_refused_and_the_cache_is_kept():
    weights, (x, cos, sin) = small_weights(), inputs(SMALL_V3, 1)
    weights = changed(weights, up=changed(weights.up, q_code_scale=jnp.ones((1, 3 * 128))))
    cache = mla.init_cache(SMALL_V3, 1)
    with pytest.raises(ValueError, match="absorbed is False, but weights have scales for an int8"):
        mla.mla_preprocess(x, weights, cos, sin, cache, [0], absorbed=False)
    assert not cache.arrays[0].is_deleted()


def test_project_out_is_o_proj_alone():
    arrays = jax.device_get(random_arrays(jax.random.key(0), SMALL_V3, F32, False))
    values, weights = normal(5, 3, 32, dtype=F32), mla.make_weights(SMALL_V3, **arrays)
    got = mla.project_out(values, weights, absorbed=False)
    assert token_errors(got, values.reshape(5, -1) @ arrays["o_proj"].T).max() < 1e-5
    assert list(stages_of(mla.project_out, values, weights, absorbed=False)) == ["quant_matmul"]


def test_project_out_of_a_layer_of_a_stack(backend):
    layers, values = [small_weights(seed=seed) for seed in range(2)], normal(5, 3, 32)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    got = mla.project_out(values, stacked, 1, absorbed=False, **backend)
    assert_close(got, reference.project_out(values, layers[1], absorbed=False))


def test_project_out_refuses_the_other_form_s_width():
    with pytest.raises(ValueError, match=r"latents has shape \(5, 3, 128\), .*heads=3, v=32\]"):
        mla.project_out(normal(5, 3, 128), small_weights(), absorbed=False)


@pytest.mark.parametrize("fields", [{}, {"qk_rope_head_dim": 0}, {"q_lora_rank": None}], ids=str)
def test_plain_attention_between_the_ops_makes_the_layer(fields):
    config = changed(SMALL_V3, **fields)
    weights, x = small_weights(config, None, dtype=F32), normal(6, 256, dtype=F32)
    front = mla.mla_preprocess(
        x, weights, *mla.rope_tables(config, range(6)), absorbed=False, **XLA
    )
    k_nope, values = mla.expand_kv(front.latent, weights, **XLA)
    scores = np.einsum("thn,shn->ths", front.q_nope, k_nope)
    scores += np.einsum("thr,sr->ths", front.q_rope, front.k_rope)
    odds = np.exp(scores * config.softmax_scale) * np.tri(6)[:, None]
    out = np.einsum("ths,shv->thv", odds / odds.sum(2, keepdims=True), values).astype(F32)
    cache = mla.init_cache(config, 1, dtype=F32)
    want = mla.attention_layer(x, weights, cache, [[0]], [6], [0, 6], **XLA).out
    assert_close(mla.project_out(out, weights, absorbed=False, **XLA), want)
