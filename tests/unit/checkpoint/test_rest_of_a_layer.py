"""Draft layers, a cache's scale, and the tensors of attention that are not loaded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.mesh.cases import CONFIG, parallel
from tests.support import F32, FP8, SMALL_V3, SMALL_V4, assert_same_bytes, changed, normal
from tests.unit.checkpoint.writing import (
    ATTENTION,
    V4_YARN,
    config_fields,
    layer_tensors,
    plain,
    renamed_as_deepseek,
    save,
)


def scalar(value, *shape):
    return np.full(shape, value, F32)


@pytest.mark.parametrize(
    ("prefix", "key"),
    [
        ("model.layers.2.", "num_nextn_predict_layers"),
        ("model.layers.2.", "num_mtp_layers"),
        ("mtp.layers.0.", "num_nextn_predict_layers"),
        ("model.mtp_layers.0.", "num_nextn_predict_layers"),
    ],
)
def test_a_draft_layer_follows_the_others(tmp_path, prefix, key):
    stored, floats = layer_tensors(SMALL_V3, plain, f"{prefix}self_attn.", seed=1)
    save(tmp_path, config_fields(SMALL_V3) | {key: 1}, layer_tensors(SMALL_V3, plain)[0] | stored)
    assert_same_bytes(mla.load_layer(tmp_path, 2), mla.make_weights(SMALL_V3, **floats))


@pytest.mark.parametrize(
    ("kinds", "draft"),
    [
        ({"compress_ratios": [4, 128, 0]}, 0),
        ({"compress_ratios": [4, 128]}, 0),
        ({"layer_types": ["compressed_sparse_attention"] * 2}, 0),
        ({"compress_ratios": [4, 128, 0, 0]}, 1),
    ],
    ids=str,
)
def test_v4s_draft_layer_has_its_own_names_and_plain_rope(tmp_path, kinds, draft):
    stored, floats = layer_tensors(SMALL_V4, plain, f"mtp.{draft}.attn.", seed=1)
    stored[f"mtp.{draft}.attn_norm.weight"] = floats["input_layernorm"] = normal(256, dtype=F32)
    stored |= layer_tensors(SMALL_V4, plain, "layers.0.attn.")[0]
    fields = config_fields(SMALL_V4) | {"num_nextn_predict_layers": 1, "rope_scaling": V4_YARN}
    save(tmp_path, fields | kinds, renamed_as_deepseek(stored))
    weights = mla.load_layer(tmp_path, 2 + draft, input_norm=True)
    assert weights.config == SMALL_V4
    assert_same_bytes(weights, mla.make_weights(SMALL_V4, **floats))
    assert mla.load_layer(tmp_path, 0).config.rope_theta == 160_000


def test_a_draft_layer_that_was_left_out(tmp_path):
    fields = config_fields(SMALL_V3) | {"num_nextn_predict_layers": 1}
    with pytest.raises(ValueError, match=r"no tensor under model\.layers\.2\. or mtp\.0\."):
        mla.load_layer(save(tmp_path, fields, layer_tensors(SMALL_V3, plain)[0]), 2)


def load_with(folder, others, config=SMALL_V3, **options):
    """Returns the weights, and the floats of all but `others`."""
    stored, floats = layer_tensors(config, plain)
    stored |= {ATTENTION + name: tensor for name, tensor in others.items()}
    fields = config_fields(config) | {"compress_ratios": [0, 0]}
    return mla.load_layer(save(folder, fields, stored), 0, **options), floats


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (SMALL_V3, ["rotary_emb.inv_freq", "q_scale", "prob_output_scale"]),
        (
            changed(SMALL_V3, index_topk=64, indexer_type="shared"),
            ["indexer.wk.weight", "indexer.k_scale"],
        ),
        (
            SMALL_V4,
            ["attn_sink", "wo_a.weight", "wo_b.scale", "compressor.ape", "indexer.wq_b.scale"],
        ),
    ],
)
def test_tensors_that_no_result_depends_on(tmp_path, config, names):
    others = dict.fromkeys(names, scalar(3, 1))
    weights, floats = load_with(tmp_path, others, config, prolog_only=config is SMALL_V4)
    assert weights.kv_scale is None
    assert_same_bytes(weights, mla.make_weights(config, **floats))


def test_v4_refuses_a_tensor_that_it_does_not_know(tmp_path):
    with pytest.raises(
        ValueError, match=r"\['q_b_norm.weight'\], expected only those of deepseek_v4"
    ):
        load_with(tmp_path, {"q_b_norm.weight": scalar(1, 128)}, SMALL_V4)


@pytest.mark.parametrize(
    ("config", "others"),
    [
        (
            SMALL_V3,
            {"k_scale": scalar(0.25, 1), "v_scale": scalar(0.1, 1), "q_scale": scalar(9, 1)},
        ),
        (SMALL_V3, {"k_scale": scalar(0.1, 1), "v_scale": scalar(0.25, 1)}),
        (SMALL_V3, {"kv_scale": scalar(0.25)}),
        (SMALL_V3, {"k_scale": np.array([0.1, 0.25, 0.2], F32).reshape(3, 1, 1)}),
        (SMALL_V3, {"k_proj.k_scale": scalar(0.25), "v_proj.v_scale": scalar(0.2)}),
        (SMALL_V3, {"kv_a_proj_with_mqa.k_scale": scalar(0.25)}),
        (SMALL_V4, {"k_scale": scalar(0.25, 1), "k_zero_point": np.zeros(1, FP8)}),
    ],
)
def test_a_calibrated_scale_is_kept(tmp_path, config, others):
    weights, floats = load_with(tmp_path, others, config)
    assert_same_bytes(weights.kv_scale, scalar(0.25))
    assert_same_bytes(weights, mla.make_weights(config, kv_scale=0.25, **floats))
    assert "kv_scale" in repr(weights)


@pytest.mark.parametrize(
    "others",
    [
        {"k_scale": scalar(0)},
        {"k_scale": scalar(np.nan), "v_scale": scalar(0.25)},
        {"k_scale": scalar(0.25), "k_zero_point": np.ones(1, np.int8)},
        {"k_proj.k_scale": scalar(0.25), "k_proj.k_bias": scalar(1)},
    ],
)
def test_a_scale_that_no_cache_could_use_never_reaches_one(tmp_path, others):
    weights, _ = load_with(tmp_path, others)
    assert weights.kv_scale is None
    with pytest.raises(ValueError, match="scale is missing"):
        mla.init_cache(weights.config, 1, dtype=FP8, scale=weights.kv_scale)


@pytest.mark.parametrize(
    ("scheme", "name", "for_fp8", "for_int8"),
    [
        (None, "k_scale", 0.25, None),
        ({"num_bits": 8, "type": "float"}, "k_scale", 0.25, None),
        ({"num_bits": 8, "type": "int"}, "k_scale", None, 0.25),
        ({"num_bits": 4, "type": "float"}, "k_scale", None, None),
        (None, "fa_k.scale", None, 0.25),
    ],
    ids=str,
)
def test_a_scale_is_only_for_the_dtype_that_it_was_made_for(
    tmp_path, scheme, name, for_fp8, for_int8
):
    stored = layer_tensors(SMALL_V3, plain)[0] | {ATTENTION + name: scalar(0.25, 1, 1)}
    stored[ATTENTION + "fa_k.offset"] = np.zeros((1, 1), np.int8)
    settings = {"quantization_config": {"kv_cache_scheme": scheme}}
    save(tmp_path, config_fields(SMALL_V3) | settings, stored)
    assert mla.load_layer(tmp_path, 0).kv_scale == for_fp8
    assert mla.load_layer(tmp_path, 0, kv_dtype="int8").kv_scale == for_int8
    assert mla.load_layers(tmp_path, [0], kv_dtype="int8").kv_scale == for_int8


def test_a_stack_has_a_scale_for_each_layer_if_all_have_one(tmp_path):
    stored, ops = {}, parallel(1, 2)
    for layer, scale in enumerate([0.5, 0.125, None]):
        attention = f"model.layers.{layer}.self_attn."
        stored |= layer_tensors(CONFIG, plain, attention, layer)[0]
        stored |= {attention + "k_scale": scalar(scale, 1)} if scale else {}
    save(tmp_path, config_fields(CONFIG) | {"num_nextn_predict_layers": 1}, stored)
    assert mla.load_layers(tmp_path, range(3)).kv_scale is None
    layers = [mla.load_layer(tmp_path, layer) for layer in range(3)]
    assert [layer.kv_scale for layer in layers] == [0.5, 0.125, None]
    assert jax.jit(lambda weights: weights.kv_scale)(layers[2]) is None
    assert jax.tree.map(lambda *a: jnp.stack(a), *layers[:2]).kv_scale.tolist() == [0.5, 0.125]

    weights = ops.load_layers(tmp_path)
    cache = ops.init_cache(CONFIG, 1, dtype=FP8, scale=weights.kv_scale, num_layers=2)
    result = ops.attention_layer(normal(2, 256), weights, cache, [[0]], [2], [0, 2], layer=1)
    jax.block_until_ready(result)
    assert result.cache.scale.tolist() == weights.kv_scale.tolist() == [0.5, 0.125]
