"""Every type with a latent in transformers is matched, or is refused on purpose."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import mla_jax as mla
from mla_jax.checkpoint.model_types import ALIASES, MODEL_TYPES, REFUSED
from tests.integration.parity import models
from tests.support import F32, SLOW, sampled, token_errors

TOKENS, PAGE_SIZE = 50, 8
TYPES = [*models.ABSORBED, *models.OTHERS]
# Near the mean square of what it is added to, so that a norm with the wrong one shows.
FIELDS = dict(rms_norm_eps=0.3)
# With few heads many keys score exactly 0, and transformers breaks ties in any order.
SPARSE = dict(index_topk=16, index_n_heads=32)
# Each option, at what V3 has. Some change only the selection.
NEIGHBOURS = [
    ("kimi_linear", dict(mla_use_nope=False, rope_theta=1e4)),
    ("longcat_flash", dict(mla_scale_q_lora=False)),
    ("longcat_flash", dict(mla_scale_kv_lora=False)),
    ("hy_v4", dict(indexer_rope_last=False)),
    ("hy_v4", dict(indexer_rope_interleave=False)),
    ("hy_v4", dict(indexer_norm_eps=1e-6)),
    ("hy_v4_vl_text", dict(latent_norm_eps=1e-6)),
    ("glm5_next_text", dict(latent_norm_eps=1e-6)),
    ("axk2", dict(indexer_rope_interleave=True)),
    ("axk1", dict(rope_interleave=True)),
]


def save_and_record(folder, model_type, **fields):
    is_sparse = "index_topk" in (models.ABSORBED | models.OTHERS)[model_type]
    model = models.build(model_type, **FIELDS | (SPARSE if is_sparse else {}) | fields)
    model.save_pretrained(folder)
    return models.record_mla(model, TOKENS)


def run(weights, x, step, indices):
    """In calls of `step` tokens. Also gives any selection."""
    cache = mla.init_cache(weights.config, 8, PAGE_SIZE, F32)
    table, results = [[5, 2, 7, 0, 3, 6, 1]], []
    for start in range(0, TOKENS, step):
        rows = slice(start, start + step)
        batch, given = (table, [rows.stop], [0, step]), None if indices is None else indices[rows]
        results.append(mla.attention_layer(x[rows], weights, cache, *batch, given))
        cache = results[-1].cache
    out = np.concatenate([result.out for result in results])
    return out, None if results[0].indices is None else np.concatenate([r.indices for r in results])


def worst_error(folder, records, step, **overrides):
    indices, errors = None, []
    for layer, seen in records.items():
        weights = mla.load_layer(folder, layer, **overrides)
        given = indices if weights.config.indexer_type == "shared" else None
        out, indices = run(weights, seen["x"][0].numpy(), step, given)
        errors.append(token_errors(out, seen["out"][0].numpy()).max())
        if "indices" in seen and not overrides:
            np.testing.assert_array_equal(np.sort(indices), np.sort(seen["indices"]))
    return max(errors)


@pytest.mark.parametrize("model_type", TYPES)
def test_in_one_prefill_and_in_decode(tmp_path, model_type):
    records = save_and_record(tmp_path, model_type)
    assert mla.CheckpointReader(tmp_path).mla_layers == list(records)
    assert worst_error(tmp_path, records, TOKENS) < 1e-4
    assert worst_error(tmp_path, records, 1) < 1e-4


@SLOW
@pytest.mark.parametrize(("model_type", "overrides"), NEIGHBOURS, ids=str)
def test_a_neighbours_maths_would_not_pass(tmp_path, model_type, overrides):
    records = save_and_record(tmp_path, model_type)
    assert worst_error(tmp_path, records, TOKENS, **overrides) > 1e-2


@SLOW
def test_nor_would_mistral4_without_its_factor_on_q(tmp_path):
    records = save_and_record(tmp_path, "mistral4")
    yarn = dataclasses.replace(mla.load_config(tmp_path, 0).rope_scaling, llama_4_scaling_beta=None)
    assert worst_error(tmp_path, records, TOKENS, rope_scaling=yarn) > 1e-2


@sampled(
    1,
    rope=[
        dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
        dict(rope_type="linear"),
    ],
)
def test_other_kinds_of_rope(tmp_path, rope):
    trained = {} if rope["rope_type"] == "linear" else dict(original_max_position_embeddings=64)
    parameters = dict(rope_theta=1e3, factor=8.0) | rope | trained
    records = save_and_record(tmp_path, "deepseek_v3", rope_parameters=parameters)
    assert worst_error(tmp_path, records, TOKENS) < 1e-4
    assert worst_error(tmp_path, records, TOKENS, rope_scaling=None) > 1e-2


def types_with_a_latent():
    """By their source, since to import every model would take minutes."""
    root = Path(transformers.__file__).parent / "models"
    texts = [path.read_text() for path in root.glob("*/configuration_*.py")]
    source = "".join(text for text in texts if "kv_lora_rank" in text)
    named = [kind for kind, name in CONFIG_MAPPING_NAMES.items() if f"class {name}(" in source]
    return {kind for kind in named if hasattr(transformers.CONFIG_MAPPING[kind], "kv_lora_rank")}


def test_the_table_takes_or_refuses_every_type_of_transformers():
    """If this fails, transformers has a new one: give it a record and a case here, or a reason."""
    found = types_with_a_latent()
    assert found - REFUSED.keys() == set(TYPES) and found >= REFUSED.keys()
    assert set(TYPES) == MODEL_TYPES.keys() - {"deepseek_v4", "kimi_k2"}


@pytest.mark.parametrize("model_type", [*TYPES, "deepseek_v4"])
def test_the_defaults_are_transformers_own(tmp_path, model_type):
    full, bare = tmp_path / "full", tmp_path / "bare"
    transformers.AutoConfig.for_model(model_type).save_pretrained(full)
    bare.mkdir()
    fields = {"model_type": model_type, "rope_theta": 1e4, "qk_rope_head_dim": 64}
    if model_type != "deepseek_v4":
        del fields["qk_rope_head_dim"]
    if "rope_theta" in MODEL_TYPES[model_type].defaults:
        del fields["rope_theta"]
    (bare / "config.json").write_text(json.dumps(fields))
    ours, theirs = mla.CheckpointReader(bare), mla.CheckpointReader(full)
    assert ours.mla_layers == theirs.mla_layers != []
    assert [ours.config(n) for n in ours.mla_layers] == [theirs.config(n) for n in ours.mla_layers]


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("dots3_note", "k_rope_only_layernorm"), ("mistral_large4", "lerope.alpha")],
)
def test_a_refusal_has_its_reason(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"model_type is '{ALIASES[model_type]}', .*{reason}"):
        mla.load_layers(tmp_path)


@pytest.mark.parametrize("model_type", ["glm5_next", "hy_v4_vl"])
def test_a_whole_models_config_is_its_language_models(tmp_path, model_type):
    whole = transformers.AutoConfig.for_model(model_type)
    whole.save_pretrained(tmp_path / "whole")
    whole.text_config.save_pretrained(tmp_path / "text")
    assert mla.load_config(tmp_path / "whole", 3) == mla.load_config(tmp_path / "text", 3)
