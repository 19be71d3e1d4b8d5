import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests import reference
from tests.support import (
    BF16,
    F32,
    SMALL_V3,
    SMALL_V4,
    assert_close,
    assert_same_bytes,
    normal,
    small_weights,
    token_errors,
)
from tests.v4 import v4_config


def test_it_is_the_v_half_of_kv_b_proj_and_then_o_proj():
    arrays = jax.device_get(random_arrays(jax.random.key(0), SMALL_V3, F32, False))
    latents, value_up = (
        normal(5, 3, 128, dtype=F32),
        arrays["kv_b_proj"].reshape(3, 80, 128)[:, 48:],
    )
    want = np.einsum("thl,hvl->thv", latents, value_up).reshape(5, -1) @ arrays["o_proj"].T
    got = mla.project_out(latents, mla.make_weights(SMALL_V3, **arrays))
    assert token_errors(got, want).max() < 1e-5


def test_a_layer_of_a_stack_matches_the_reference(backend):
    layers, latents = [small_weights(seed=seed) for seed in range(2)], normal(5, 3, 128)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    got = mla.project_out(latents, stacked, 1, **backend)
    assert_close(got, reference.project_out(latents, layers[1]))


@pytest.mark.parametrize(("quant", "rank"), [("fp8_block", 128), ("int8", 72)])
def test_v4s_groups_in_several_strips(quant, rank, monkeypatch, retrace):
    monkeypatch.setattr("mla_jax.ops.quant_matmul.cpu._STRIP_ELEMENTS", 48 * 256)
    config, latents = v4_config(0, o_lora_rank=rank), normal(5, 4, 128)
    weights, (cos, sin) = small_weights(config, quant), mla.rope_tables(config, range(5))
    got = mla.project_out(latents, weights, cos=cos, sin=sin)
    assert_close(got, reference.project_out(latents, weights, cos=cos, sin=sin))


def test_three_ops_make_the_layer():
    weights, x, batch = small_weights(), normal(6, 256), ([[0]], [6], [0, 6])
    tables = mla.rope_tables(SMALL_V3, range(6))
    front = mla.mla_preprocess(x, weights, *tables, mla.init_cache(SMALL_V3, 1), range(6))
    q, scale = (front.q_nope, front.q_rope), SMALL_V3.softmax_scale
    latents = mla.paged_attention(*q, front.cache, *batch, sm_scale=scale).out
    want = mla.attention_layer(x, weights, mla.init_cache(SMALL_V3, 1), *batch).out
    assert_same_bytes(mla.project_out(latents, weights), want)


@pytest.mark.parametrize("tokens", [3, 5])
def test_heads_may_come_first(backend, tokens):
    """With 3 tokens, the shape does not show it."""
    latents, weights = normal(tokens, 3, 128), small_weights()
    got = mla.project_out(latents.swapaxes(0, 1), weights, head_major=True, **backend)
    assert_close(got, reference.project_out(latents, weights))


def test_heads_may_come_first_in_v4_and_without_absorption():
    values, weights = normal(3, 3, 32), small_weights()
    got = mla.project_out(values.swapaxes(0, 1), weights, absorbed=False, head_major=True)
    assert_close(got, reference.project_out(values, weights, absorbed=False))
    latents, weights = normal(3, 3, 128), small_weights(SMALL_V4)
    cos, sin = mla.rope_tables(SMALL_V4, range(3))
    got = mla.project_out(latents.swapaxes(0, 1), weights, head_major=True, cos=cos, sin=sin)
    assert_close(got, reference.project_out(latents, weights, cos=cos, sin=sin))


def test_static_int8_keeps_a_row_of_nan(backend):
    arrays = random_arrays(jax.random.key(0), SMALL_V3, BF16, False)
    arrays["o_proj"] = mla.quantize(arrays["o_proj"], "int8", input_scale=0.03)
    weights, latents = mla.make_weights(SMALL_V3, **arrays), normal(3, 3, 128)
    want = reference.project_out(latents[1:], weights)
    latents[0] = np.nan
    got = mla.project_out(latents, weights, **backend)
    assert jnp.isnan(got[0]).all()
    assert_close(got[1:], want, has_codes=True)


def test_no_tokens(backend):
    assert mla.project_out(normal(0, 3, 128), small_weights(), **backend).shape == (0, 256)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"latents": normal(3, 5, 128)}, r"latents has shape \(3, 5, 128\), .*heads=3"),
        (lambda: {"head_major": True}, r"latents has shape \(5, 3, 128\), expected \[heads=3, tok"),
        (lambda: {"latents": normal(5, 3, 160)}, "latent=128"),
        (lambda: {"weights": small_weights(SMALL_V4)}, "cos and sin are None, but V4's"),
        (lambda: {"weights": dataclasses.replace(small_weights(), output=None)}, "pass o_proj"),
        (lambda: {"layer": 0}, "nothing is stacked"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        mla.project_out(**dict(latents=normal(5, 3, 128), weights=small_weights()) | change())
