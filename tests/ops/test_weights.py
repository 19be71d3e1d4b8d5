import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.synthetic import random_arrays
from tests.support import (
    F32,
    INT8,
    NO_FLOAT32_ON_GPU,
    SMALL_V3,
    SMALL_V4,
    changed,
    normal,
    token_errors,
)

POSITIONS = np.array([0, 1, 7, 100, 4000, 9000])


def tensors(config, input_norm=False):
    arrays = random_arrays(jax.random.key(1), config, F32, input_norm)
    return {name: np.array(array) for name, array in arrays.items()}


def rms(values, gamma=1):
    return values / np.sqrt((values**2).mean(-1, keepdims=True) + 1e-6) * gamma


def rotated(config, values):
    """In the checkpoint's own channel order, as complex numbers. `values` is [T, heads, rope]."""
    cos, sin = mla.rope_tables(changed(config, rope_order="pairs"), POSITIONS)
    turn = (np.asarray(cos) + 1j * np.asarray(sin))[:, None, ::2]
    real, imaginary = (
        (values[..., ::2], values[..., 1::2]) if config.rope_interleave else np.split(values, 2, -1)
    )
    turned = (real + 1j * imaginary) * turn
    return np.concatenate([turned.real, turned.imag], -1)


def textbook_scores(config, t, x):
    """Keys are expanded for each head, and nothing is absorbed or permuted."""
    if "input_layernorm" in t:
        x = rms(x, t["input_layernorm"])
    q = (
        x @ t["q_proj"].T
        if "q_proj" in t
        else rms(x @ t["q_a_proj"].T, t["q_a_layernorm"]) @ t["q_b_proj"].T
    )
    q, kv = q.reshape(len(x), 3, 80), x @ t["kv_a_proj_with_mqa"].T
    keys = (rms(kv[:, :128], t["kv_a_layernorm"]) @ t["kv_b_proj"].T).reshape(len(x), 3, -1)[
        ..., :48
    ]
    k_rope = rotated(config, kv[:, None, 128:])[:, 0]
    return np.einsum("qhd,khd->qhk", q[..., :48], keys) + rotated(config, q[..., 48:]) @ k_rope.T


def our_scores(weights, x):
    out = mla.mla_preprocess(x, weights, *mla.rope_tables(weights.config, POSITIONS))
    return out.q_nope @ out.latent.T + out.q_rope @ out.k_rope.T


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"rope_order": "pairs"},
        {"rope_interleave": False},
        {"rope_interleave": False, "rope_order": "pairs"},
        {"q_lora_rank": None},
    ],
    ids=str,
)
def test_from_tensors_to_scores(fields):
    config, x = changed(SMALL_V3, **fields), normal(6, 256, dtype=F32)
    arrays = tensors(config, input_norm=bool(fields))
    scores = our_scores(mla.make_weights(config, **arrays), x)
    assert token_errors(scores, textbook_scores(config, arrays, x)).max() < 1e-5


def test_scales_move_with_their_rope_channels():
    arrays, x = tensors(SMALL_V3), normal(6, 256, dtype=F32)
    for name in ("q_b_proj", "kv_a_proj_with_mqa"):
        arrays[name] *= np.resize(F32.type([0.3, 1, 3]), len(arrays[name]))[:, None]
    scores = our_scores(mla.make_weights(SMALL_V3, quant="int8", **arrays), x)
    assert token_errors(scores, textbook_scores(SMALL_V3, arrays, x)).max() < 0.04


@pytest.mark.parametrize("rope_order", ["pairs", "halves"])
def test_from_v4_tensors_to_scores(rope_order):
    config, x = changed(SMALL_V4, rope_order=rope_order), normal(6, 256, dtype=F32)
    t = tensors(config)
    q = rms((rms(x @ t["q_a_proj"].T, t["q_a_norm"]) @ t["q_b_proj"].T).reshape(6, 3, 128))
    kv = rms(x @ t["kv_proj"].T, t["kv_norm"])[:, None]
    q, kv = (np.concatenate([v[..., :96], rotated(config, v[..., 96:])], -1) for v in (q, kv))
    out = mla.mla_prolog(x, mla.make_weights(config, **t), *mla.rope_tables(config, POSITIONS))
    assert token_errors(out.q @ out.kv.T, q @ kv[:, 0].T).max() < 1e-5


@NO_FLOAT32_ON_GPU
def test_projections_keep_their_own_quantisers(backend):
    arrays, x = tensors(SMALL_V3), normal(6, 256, dtype=F32)
    mixed = arrays | {
        "q_a_proj": mla.quantize(arrays["q_a_proj"], "int8", input_scale=0.03, input_offset=5),
        "kv_b_proj": mla.quantize(arrays["kv_b_proj"], "int8"),
    }
    out = mla.mla_preprocess(x, mla.make_weights(SMALL_V3, **mixed), None, None, **backend)
    plain = mla.mla_preprocess(x, mla.make_weights(SMALL_V3, **arrays), None, None)
    assert token_errors(out.latent, plain.latent).max() < 1e-5
    assert 1e-3 < token_errors(out.q_nope, plain.q_nope).max() < 0.02


def test_each_weight_is_held_once():
    arrays = tensors(SMALL_V3)
    held = jax.tree.leaves(mla.make_weights(SMALL_V3, **arrays))
    assert sum(leaf.nbytes for leaf in held) == sum(array.nbytes for array in arrays.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_b_proj": None}, r"missing arrays \['kv_b_proj'\]"),
        ({"q_proj": normal(240, 256)}, r"unknown arrays \['q_proj'\]"),
        ({"q_b_proj": normal(128, 240)}, r"q_b_proj has shape \(128, 240\), expected \[out=240"),
        ({"q_a_proj": normal(128, 256, dtype=INT8)}, "q_a_proj has dtype int8.*need their scale"),
        ({"kv_a_layernorm": normal(160)}, "kv_a_layernorm has shape"),
        ({"input_layernorm_bias": normal(256)}, "missing arrays .*input_layernorm"),
        ({"quant": "int4"}, "quant is 'int4'"),
    ],
)
def test_make_weights_refuses(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.make_weights(SMALL_V3, **tensors(SMALL_V3) | change)


@pytest.mark.parametrize(
    ("dtype", "quant", "options", "message"),
    [
        (INT8, "int8", {}, "scale is required"),
        (INT8, "int8", {"scale": np.ones(3)}, r"scale has shape \(3,\), expected one value or"),
        (INT8, None, {}, "has dtype int8"),
        (F32, "int8", {"scale": 1.0}, "scale was given, but w is float32"),
        (F32, "int8", {"input_offset": 1}, "without input_scale"),
        (F32, "int8", {"input_scale": 0}, "input_scale is 0.0"),
        (F32, "int8", {"input_scale": 1, "input_offset": 0.5}, "expected a whole number"),
        (F32, None, {"input_scale": 1}, "input_scale was given with quant=None"),
        (F32, None, {"bias": np.ones(8)}, "bias has shape"),
    ],
)
def test_quantize_refuses(dtype, quant, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.quantize(normal(4, 8, dtype=dtype), quant, **options)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {}, "name is 'llama', expected 'deepseek-v2-lite'"),
        ("glm-5", {"hidden_size": 0}, "hidden_size is 0"),
        ("glm-5", {"kv_lora_rank": None}, "kv_lora_rank is None"),
        ("glm-5", {"qk_rope_head_dim": 7}, "expected an even number"),
        ("glm-5", {"rope_order": "odd"}, "rope_order is 'odd'"),
        ("glm-5", {"rope_scaling": {"type": "yarn"}}, "rope_scaling must be a RopeScaling"),
        ("deepseek-v4", {"head_dim": 32}, "at most head_dim=32"),
        ("minicpm3", {"qk_rope_head_dim": 64}, "short_factor has 16 values, expected 32"),
    ],
)
def test_bad_configs(name, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mla.preset(name, **fields)
