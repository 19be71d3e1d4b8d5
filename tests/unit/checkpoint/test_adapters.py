"""tests/integration/parity compares adapters with peft."""

import numpy as np
import pytest

import mla_jax as mla
from tests.support import BF16, F32, FP8, INT8, SMALL_V3, assert_same_bytes
from tests.unit.checkpoint.writing import fp8_blocks, plain, save_layers, write_adapter

LAYER = "base_model.model.model.layers.0."
ONES = np.ones((4, 256), F32)


@pytest.fixture(scope="module")
def fp8_model(tmp_path_factory):
    return save_layers(tmp_path_factory.mktemp("model"), SMALL_V3, [fp8_blocks] * 2)


def test_what_is_adapted_stays_in_floats_and_keeps_a_small_update(tmp_path, fp8_model):
    """The adapter leaves layer 0 out, which still shares the stack."""
    targets = ["q_b_proj", "kv_b_proj", "o_proj"]
    adapter, updates = write_adapter(tmp_path, SMALL_V3, targets, layers=[1], size=1e-3)
    base = mla.load_layers(fp8_model, quant="float", dtype=F32).to_arrays()
    got = mla.load_layers(fp8_model, adapter=adapter, dtype=F32).to_arrays()
    for name in targets:
        assert_same_bytes(got[name][0], base[name][0])
        np.testing.assert_allclose(got[name][1] - base[name][1], updates[1, name], atol=2e-7)
    assert_same_bytes(got["q_a_proj"], mla.load_layers(fp8_model).to_arrays()["q_a_proj"])
    assert got["q_a_proj"].weight.dtype == FP8
    assert mla.load_layer(fp8_model, 1, adapter=adapter).to_arrays()["o_proj"].dtype == BF16


@pytest.mark.parametrize(("quant", "codes"), [("int8", INT8), ("fp8_block", FP8)])
def test_with_quant_the_merged_weights_are_quantised(tmp_path, fp8_model, quant, codes):
    adapter, _ = write_adapter(tmp_path, SMALL_V3, ["q_a_proj"])
    floats = mla.load_layer(fp8_model, 0, adapter=adapter, dtype=F32).to_arrays()["q_a_proj"]
    got = mla.load_layer(fp8_model, 0, adapter=adapter, quant=quant).to_arrays()["q_a_proj"]
    assert got.weight.dtype == codes
    assert_same_bytes(got, mla.quantize(floats, quant))


def test_a_named_adapter_takes_the_place_of_one_beside_the_weights(tmp_path):
    base, both = (save_layers(tmp_path / name, SMALL_V3, [plain]) for name in ("base", "both"))
    write_adapter(both, SMALL_V3, ["o_proj"])
    other, _ = write_adapter(tmp_path / "other", SMALL_V3, ["kv_b_proj"])
    assert_same_bytes(mla.load_layers(both), mla.load_layers(base, adapter=both))
    assert_same_bytes(mla.load_layers(both, adapter=other), mla.load_layers(base, adapter=other))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(peft_type="IA3"), "peft_type is 'IA3', expected 'LORA'"),
        (dict(peft_type="ADALORA"), "peft_type is 'ADALORA'"),
        (dict(alora_invocation_tokens=[5]), "alora_invocation_tokens is set, for Activated LoRA"),
        (dict(layer_replication=[[0, 2]]), "layer_replication is set"),
        (dict(use_qalora=True), "use_qalora is set"),
        (dict(use_bdlora={"nblocks": 2}), "use_bdlora is set, for a variant of LoRA"),
        (dict(future_config={"on": True}), "future_config is set"),
        (dict(init_lora_weights="pissa_niter_4"), "'pissa_niter_4', which changes the base"),
        (dict(init_lora_weights="loftq"), "'loftq', which changes the base"),
        (dict(use_dora=True), "has no tensor .*lora_magnitude_vector"),
        (dict(r=8), r"has shape \(4, 96\), expected \(8, 96\), for a rank of 8"),
        (dict(lora_alpha="8"), "adapter_config.json: lora_alpha is '8'"),
        (dict(rank_pattern={"(": 2}), "is no pattern"),
        (dict(target_modules=["q_a_proj"]), "o_proj has tensors, but is not among the targets"),
        (dict(exclude_modules=".*o_proj"), "not among the targets"),
        (dict(target_parameters=["o_proj.weight"]), "target_parameters has .*o_proj.weight"),
        (dict(layers_to_transform=1), "not among the targets"),
        (dict(extra={f"{LAYER}self_attn.k_proj.lora_A.weight": ONES}), r"has \['k_proj.lora_A"),
        (dict(extra={f"{LAYER}self_attn.o_proj.lora_E": ONES}), r"the tensors \['lora_E'\]"),
        (
            dict(target_modules=None, extra={f"{LAYER}self_attn.q_a_proj.lora_A.weight": ONES}),
            "no tensor .*lora_B",
        ),
        (dict(extra={f"{LAYER}self_attn.o_proj.lora_B.weight": ONES.T * np.nan}), "holds NaN"),
        (dict(layers=[], extra={"base_model.model.h.0.lora_A.weight": ONES}), "some of a layer"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, fp8_model, settings, message):
    adapter, _ = write_adapter(tmp_path, SMALL_V3, ["o_proj"], **settings)
    with pytest.raises(ValueError, match=message):
        mla.load_layer(fp8_model, 0, adapter=adapter)


def test_missing_and_pickled_files(tmp_path, fp8_model):
    with pytest.raises(TypeError, match="adapter must be a path or a string, got True"):
        mla.load_layer(fp8_model, 0, adapter=True)
    with pytest.raises(FileNotFoundError, match="has no adapter_config.json"):
        mla.load_layer(fp8_model, 0, adapter=tmp_path)
    write_adapter(tmp_path, SMALL_V3, ["o_proj"])
    with pytest.raises(ValueError, match="has an adapter but no config.json"):
        mla.load_layer(tmp_path, 0)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ValueError, match="only adapter_model.bin, a pickle"):
        mla.load_layer(fp8_model, 0, adapter=tmp_path)


@pytest.mark.parametrize(
    "name", [f"{LAYER}mlp.experts.lora_A.weight", "base_model.model.lm_head.weight"]
)
def test_a_reader_refuses_what_it_could_not_apply_and_a_loader_never_meets(
    tmp_path, fp8_model, name
):
    adapter, _ = write_adapter(tmp_path, SMALL_V3, ["o_proj"], extra={name: ONES})
    assert mla.load_layer(fp8_model, 0, adapter=adapter).output.weight.dtype == BF16
    with pytest.raises(ValueError, match="changes (model.layers.0.mlp.experts|lm_head), expected"):
        mla.CheckpointReader(fp8_model, adapter=adapter)
