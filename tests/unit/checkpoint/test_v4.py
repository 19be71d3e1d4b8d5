"""Loading all of a V4 layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.checkpoint.config_json import layer_config
from mla_jax.models.compressor import FLOAT_MATRICES
from mla_jax.models.v4 import V4Weights
from tests.support import F32, FP8, INT8, assert_same_bytes, normal, token_errors
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.writing import (
    FP8_SETTINGS,
    V4_YARN,
    config_fields,
    layer_tensors,
    plain,
    save,
)
from tests.v4 import RATIOS, v4_config

# For each name in `make_weights`: DeepSeek's, and that of transformers.
NAMES = {
    "sinks": ("attn_sink", "sinks"),
    "o_a_proj": ("wo_a", "o_a_proj"),
    "o_b_proj": ("wo_b", "o_b_proj"),
    "compressor_kv_proj": ("compressor.wkv", "compressor.kv_proj"),
    "compressor_gate_proj": ("compressor.wgate", "compressor.gate_proj"),
    "compressor_position_bias": ("compressor.ape", "compressor.position_bias"),
    "compressor_kv_norm": ("compressor.norm", "compressor.kv_norm"),
    "indexer_kv_proj": ("indexer.compressor.wkv", "compressor.indexer.kv_proj"),
    "indexer_gate_proj": ("indexer.compressor.wgate", "compressor.indexer.gate_proj"),
    "indexer_position_bias": ("indexer.compressor.ape", "compressor.indexer.position_bias"),
    "indexer_kv_norm": ("indexer.compressor.norm", "compressor.indexer.kv_norm"),
    "indexer_q_b_proj": ("indexer.wq_b", "compressor.indexer.q_b_proj"),
    "indexer_weights_proj": ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
}
OFFICIAL = functools.partial(writing.fp8_blocks, part="scale", dtype=writing.E8M0)
FIELDS = config_fields(v4_config(4)) | {"rope_theta": 10_000, "rope_scaling": V4_YARN}


def whole_layer(ratio, layer, encode=plain, as_deepseek=True, special=None):
    """`special` has the encoders of the matrices that are stored otherwise."""
    config, rng = v4_config(ratio), np.random.default_rng([layer, 1])
    parent = f"layers.{layer}." if as_deepseek else f"model.layers.{layer}."
    prefix = parent + ("attn." if as_deepseek else "self_attn.")
    stored, floats = layer_tensors(config, encode, prefix, layer)
    stored = writing.renamed_as_deepseek(stored) if as_deepseek else stored
    input_norm = "attn_norm" if as_deepseek else "input_layernorm"
    stored[f"{parent}{input_norm}.weight"] = np.ones(256, F32)
    matrices, norms, tables = V4Weights.further_shapes(config)
    for name in (*matrices, *norms, *tables):
        module = prefix + NAMES[name][0 if as_deepseek else 1]
        if name in tables:
            stored[module] = floats[name] = rng.standard_normal(tables[name], F32)
        elif name in norms:
            floats[name] = rng.uniform(0.5, 1.5, norms[name]).astype(F32)
            stored[f"{module}.weight"] = floats[name]
        else:
            parts, floats[name] = (special or {}).get(name, encode)(rng, matrices[name])
            stored |= {f"{module}.{part}": array for part, array in parts.items()}
    return stored, floats


def save_model(folder, ratios, change=lambda stored: stored, fields=None, **options):
    """Returns each layer's floats."""
    layers = [whole_layer(ratio, layer, **options) for layer, ratio in enumerate(ratios)]
    stored = {name: tensor for own, _ in layers for name, tensor in own.items()}
    own_fields = {"num_hidden_layers": len(ratios), "compress_ratios": [*ratios, 0]}
    save(folder, FIELDS | own_fields | (fields or {}), change(stored), shards=2)
    return [floats for _, floats in layers]


def prefill(weights):
    cache, batch = (
        mla.init_cache(weights.config, 1, dtype=F32, window_pages=2),
        ([[0]], [140], [0, 140]),
    )
    # With every entry selected, a rounded score cannot change the result.
    indices = None if weights.config.index_topk is None else np.tile(np.arange(35), (140, 1))
    x = normal(140, 256, dtype=F32)
    return mla.attention_layer(x, weights, cache, *batch, indices, window_table=[[0, 1]]).out


@pytest.mark.parametrize("as_deepseek", [True, False], ids=["deepseek", "transformers"])
def test_every_kind_under_either_names(tmp_path, as_deepseek):
    for layer, floats in enumerate(save_model(tmp_path, RATIOS, as_deepseek=as_deepseek)):
        weights = mla.load_layer(tmp_path, layer)
        assert weights.config == v4_config(RATIOS[layer]) == mla.load_config(tmp_path, layer)
        assert_same_bytes(weights, mla.make_weights(weights.config, **floats))


def assert_runs_as(weights, floats):
    want = prefill(mla.make_weights(weights.config, **floats))
    assert token_errors(prefill(weights), want).max() < 1e-4


def test_the_official_format_keeps_its_codes(tmp_path):
    fields, special = (
        {"quantization_config": FP8_SETTINGS},
        dict.fromkeys(FLOAT_MATRICES, plain),
    )
    (floats,) = save_model(tmp_path, [4], fields=fields, encode=OFFICIAL, special=special)
    weights = mla.load_layer(tmp_path, 0)
    for projection in (weights.group_down, weights.output, weights.index_q_up):
        assert projection.weight.dtype == FP8
    assert_runs_as(weights, floats)


@pytest.mark.parametrize("encode", [writing.channel_int8, writing.msmodelslim_static])
def test_compressors_and_groups_take_floats_whatever_their_format(tmp_path, encode):
    special = dict.fromkeys([*FLOAT_MATRICES, "o_a_proj"], encode)
    (floats,) = save_model(tmp_path, [4], special=special)
    weights = mla.load_layer(tmp_path, 0, dtype=F32)
    assert weights.compressor.projection.weight.dtype == F32
    assert weights.group_down.weight.dtype == INT8
    assert_runs_as(weights, floats)


def test_layers_stack_by_kind(tmp_path):
    save_model(tmp_path, [0, 4, 128, 4])
    with pytest.raises(ValueError, match=r"layers \[1, 3\] have .*compress_ratio=4\n.*\[2\] have"):
        mla.load_layers(tmp_path)
    want = jax.tree.map(lambda *a: jnp.stack(a), *(mla.load_layer(tmp_path, n) for n in (1, 3)))
    assert_same_bytes(mla.load_layers(tmp_path, [1, 3]), want)


def test_a_config_needs_no_weights(tmp_path):
    save_model(tmp_path, [0, 128])
    for path in tmp_path.glob("model*"):
        path.unlink()
    assert mla.load_config(tmp_path, 1, rope_order="halves") == v4_config(128, rope_order="halves")
    with pytest.raises(ValueError, match="layer is 9, expected"):
        mla.load_config(tmp_path, 9)


def test_the_prologs_of_both_compressed_kinds_share_a_stack(tmp_path):
    save_model(tmp_path, [4, 128])
    stack, x = mla.load_layers(tmp_path, prolog_only=True), normal(2, 256)
    assert stack.output is None
    want = mla.mla_prolog(x, mla.load_layer(tmp_path, 1), None, None)
    assert_same_bytes(mla.mla_prolog(x, stack, None, None, layer=1), want)


def test_prologs_stack_by_hand_and_keep_their_rope(tmp_path):
    save_model(tmp_path, [4, 128])
    prologs = [mla.load_layer(tmp_path, layer, prolog_only=True) for layer in range(2)]
    stack, x = jax.tree.map(lambda *a: jnp.stack(a), *prologs), normal(2, 256)
    tables = mla.rope_tables(stack.config, [3, 9000])
    for layer in range(2):
        whole = mla.load_layer(tmp_path, layer)
        want = mla.mla_prolog(x, whole, *mla.rope_tables(whole.config, [3, 9000]))
        assert_same_bytes(mla.mla_prolog(x, stack, *tables, layer=layer), want)


@pytest.mark.parametrize("ratio", RATIOS)
def test_a_prolog_given_to_the_layer_names_the_cure(tmp_path, ratio):
    save_model(tmp_path, [ratio])
    with pytest.raises(ValueError, match="load them without prolog_only"):
        prefill(mla.load_layer(tmp_path, 0, prolog_only=True))


def test_a_layer_with_some_tensors_missing_is_refused_unless_its_prolog_is_asked_for(tmp_path):
    save_model(tmp_path, [4], lambda stored: {n: t for n, t in stored.items() if "wgate" not in n})
    with pytest.raises(ValueError, match="no compressor_gate_proj, indexer_gate_proj, .* prolog_"):
        mla.load_layer(tmp_path, 0)
    weights = mla.load_layer(tmp_path, 0, prolog_only=True)
    with pytest.raises(ValueError, match="weights have only the prolog's tensors"):
        prefill(weights)


@pytest.mark.parametrize(
    ("ratio", "fields", "extra", "message"),
    [
        (4, {"compress_ratios": [0]}, {}, r"compressor.ape.*deepseek_v4 with compress_ratio=0"),
        (4, {"compress_ratios": [128]}, {}, "indexer.wq_b.weight.*with compress_ratio=128"),
        (128, {"compress_ratios": [64]}, {}, r"ape in .* \(128, 128\), but .* \(64, 128\)"),
        (0, {"o_groups": 4}, {}, r"wo_a.weight in .* but config.json means \(512, 128\)"),
        (4, {}, {"compressor.k_norm.weight": np.ones(4, F32)}, "compressor.k_norm.weight"),
        (0, {}, {"attn_sink": np.full(4, np.nan, F32)}, "attn_sink in .* holds NaN"),
        (4, {"compress_ratios": [2]}, {}, "compress_ratio is 2, expected 0, or 4 or more"),
    ],
)
def test_a_checkpoint_that_contradicts_itself(tmp_path, ratio, fields, extra, message):
    others = {f"layers.0.attn.{name}": tensor for name, tensor in extra.items()}
    save_model(tmp_path, [ratio], lambda stored: stored | others, fields)
    with pytest.raises(ValueError, match=message):
        mla.load_layer(tmp_path, 0)


SPARSE, DENSE = "compressed_sparse_attention", "heavily_compressed_attention"


@pytest.mark.parametrize(
    ("fields", "ratios"),
    [
        ({}, [128, 128, 128, 4, 128]),
        ({"layer_types": [SPARSE, "sliding_attention", DENSE] * 2}, [4, 0, 128, 4, 0]),
        ({"layer_types": [DENSE] * 5, "compress_rates": {DENSE: 32, SPARSE: 4}}, [32] * 5),
        ({"compress_rate_hca": 16}, [16, 16, 16, 4, 16]),
    ],
)
def test_ratios_as_transformers_reads_them(fields, ratios):
    fields = FIELDS | {"num_hidden_layers": 5} | fields
    assert [layer_config(fields, layer).compress_ratio for layer in range(5)] == ratios


def test_a_selecting_layer_of_another_ratio_is_refused():
    with pytest.raises(ValueError, match=f"gives {SPARSE} a ratio of 8, expected 4"):
        layer_config(FIELDS | {"layer_types": [SPARSE] * 2, "compress_rates": {SPARSE: 8}}, 0)
