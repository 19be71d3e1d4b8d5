"""The indexers of V3.2 and GLM-5, and which layers have one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.checkpoint.config_json import layer_config
from mla_jax.quant.projections import float_weight
from tests.support import SMALL_V3, SMALL_V32, assert_same_bytes, changed, normal, small_weights
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.writing import ATTENTION, F32, config_fields, plain, save

GLM = changed(SMALL_V32, model_type="glm_moe_dsa", indexer_rope_interleave=True)


def tensors(config=SMALL_V32, encode=plain, **options):
    main, floats = writing.layer_tensors(config, encode, **options)
    own, own_floats = writing.indexer_tensors(config, encode, **options)
    return main | own, floats | own_floats


def fields_of(config, **changes):
    fields = config_fields(config)
    del fields["indexer_types"]
    return fields | changes


@pytest.mark.parametrize("quant", [None, "int8"])
def test_floats(tmp_path, quant):
    stored, floats = tensors()
    # A quantiser's scales for the indexer's cache change no result.
    stored[f"{ATTENTION}indexer.k_scale"] = np.ones(1, F32)
    weights = mla.load_layer(save(tmp_path, fields_of(SMALL_V32), stored), 0, quant=quant)
    assert weights.config == SMALL_V32 and weights.kv_scale is None
    assert_same_bytes(weights, mla.make_weights(SMALL_V32, quant=quant, **floats))
    assert weights.indexer.q_up.weight.dtype == (quant or F32)
    assert weights.indexer.head_weights.weight.dtype == F32


def test_the_official_fp8_blocks_keep_their_codes(tmp_path):
    stored, floats = tensors(encode=writing.fp8_blocks)
    fields = fields_of(SMALL_V32, quantization_config=writing.FP8_SETTINGS)
    own = mla.load_layer(save(tmp_path, fields, stored), 0).indexer
    for projection, name in ((own.q_up, "indexer_wq_b"), (own.k_down, "indexer_wk")):
        assert projection.weight.dtype == writing.FP8
        np.testing.assert_allclose(float_weight(projection), floats[name], rtol=1e-6)


@pytest.mark.parametrize(
    ("remove", "add", "message"),
    [
        ("wk.weight", None, "has no tensor .*indexer.wk.weight"),
        ("k_norm.bias", None, "has no tensor .*indexer.k_norm.bias"),
        (None, "q_norm.weight", r"has the tensors \['indexer.q_norm.weight'\]"),
        ("wq_b.weight", "wq_b.weight", r"wq_b.weight.* has shape \(1,\), but config.json means"),
    ],
)
def test_a_broken_indexer_is_refused(tmp_path, remove, add, message):
    stored, _ = tensors()
    stored.pop(f"{ATTENTION}indexer.{remove}", None)
    stored |= {f"{ATTENTION}indexer.{add}": np.ones(1, F32)} if add else {}
    with pytest.raises(ValueError, match=message):
        mla.load_layer(save(tmp_path, fields_of(SMALL_V32), stored), 0)


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({}, "FFFFFFFFF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSSFSF"),
        ({"index_topk_freq": 2}, "FFSFSFSFF"),
        ({"index_topk_pattern": "FSSFSSFS", "index_topk_freq": 2}, "FSSFSSFSF"),
        ({"indexer_types": ["full"] + ["shared"] * 8, "index_topk_pattern": "F" * 8}, "FSSSSSSSS"),
    ],
    ids=str,
)
def test_which_layers_share(changes, kinds):
    """The last is a draft layer."""
    fields = fields_of(GLM, num_hidden_layers=8, num_nextn_predict_layers=1, **changes)
    assert "".join(layer_config(fields, n).indexer_type[0].upper() for n in range(9)) == kinds


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_types": ["full"]}, "indexer_types has no entry for layer 1"),
        ({"index_topk_pattern": "FX"}, r"index_topk_pattern\[1\] is 'X', expected 'full'"),
        ({"index_n_heads": 0}, "index_n_heads is 0, expected a positive integer"),
        ({"index_head_dim": 16}, "index_head_dim is 16, expected at least .*32 channels"),
        ({"indexer_rope_interleave": False}, "pass indexer_rope_interleave=True to match its code"),
    ],
    ids=str,
)
def test_bad_settings(changes, message):
    with pytest.raises(ValueError, match=message):
        layer_config(fields_of(GLM, **changes), 1)


def test_overrides_settle_the_rope_and_add_a_missing_index_topk(tmp_path):
    fields = fields_of(SMALL_V32, model_type="deepseek_v3", indexer_rope_interleave=True)
    del fields["index_topk"]
    folder = save(tmp_path, fields, tensors()[0])
    config = mla.load_layer(folder, 0, index_topk=9).config
    assert (config.index_topk, config.index_n_heads, config.indexer_rope_interleave) == (
        9,
        16,
        True,
    )
    config = mla.load_layer(folder, 0, index_topk=9, indexer_rope_interleave=False).config
    assert not config.indexer_rope_interleave


@pytest.fixture
def two_kinds(tmp_path):
    stored = {}
    for n in range(3):
        make = writing.layer_tensors if n == 1 else tensors
        stored |= make(GLM, plain, prefix=f"model.layers.{n}.self_attn.", seed=n)[0]
    return save(tmp_path, fields_of(GLM, num_hidden_layers=3, index_topk_pattern="FSF"), stored)


def test_full_and_shared_layers_stack_apart(two_kinds):
    with pytest.raises(ValueError, match=r"layers \[0, 2\] have indexer_type=full\n.*\[1\] have"):
        mla.load_layers(two_kinds)
    stack, want = mla.load_layers(two_kinds, [0, 2]), mla.load_layer(two_kinds, 2)
    assert want.indexer is not None
    assert_same_bytes(jax.tree.map(lambda array: array[1], stack), want)
    assert mla.load_layers(two_kinds, [1]).indexer is None


def test_both_kinds_share_a_stack_without_their_indexers(two_kinds):
    layers = [mla.load_layer(two_kinds, layer, indexer_type="shared") for layer in range(3)]
    stack, x = jax.tree.map(lambda *a: jnp.stack(a), *layers), normal(5, 256, dtype=F32)
    assert_same_bytes(stack, mla.load_layers(two_kinds, indexer_type="shared"))

    def run(weights, pages, layer=None):
        cache = mla.init_cache(weights.config, 2, 16, dtype=F32, num_layers=weights.num_layers)
        return mla.attention_layer(x, weights, cache, [pages], [5], [0, 5], layer=layer).out

    for layer in range(3):
        want = run(mla.load_layer(two_kinds, layer), [1])
        np.testing.assert_allclose(run(stack, [1], layer), want, atol=1e-5)
    # Two pages hold more than index_topk keys, where dense attention would be wrong.
    with pytest.raises(ValueError, match="indices is None, but this is a shared layer"):
        run(stack, [1, 0], layer=0)


@pytest.mark.parametrize("load", [mla.load_layer, mla.load_layers])
def test_only_v4_has_a_prolog_to_load(two_kinds, load):
    layers = 0 if load is mla.load_layer else [0]
    with pytest.raises(ValueError, match="prolog_only is True for a glm_moe_dsa checkpoint"):
        load(two_kinds, layers, prolog_only=True)


def test_make_weights_takes_all_of_an_indexer_or_none():
    floats = tensors()[1]
    with pytest.raises(ValueError, match=r"unknown arrays \['indexer_wq_b'"):
        mla.make_weights(SMALL_V3, **floats)
    with pytest.raises(ValueError, match=r"missing arrays \['indexer_k_norm_bias'\]"):
        mla.make_weights(SMALL_V32, **floats | {"indexer_k_norm_bias": None})


def test_an_indexer_leaves_the_other_random_weights_as_they_are():
    assert_same_bytes(changed(small_weights(SMALL_V32), indexer=None), small_weights(SMALL_V3))
