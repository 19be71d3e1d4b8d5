"""A projection's tensors decide its format, whatever the settings say of the rest of the model."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from tests.support import BF16, F32, FP8, INT8, SMALL_V3, SMALL_V4, assert_same_bytes, changed
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.values import CONFIG, LIMITS, worst_error
from tests.unit.checkpoint.writing import ATTENTION, config_fields, layer_tensors, save

FP4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "group_size": 16}}
STATIC_FP8 = functools.partial(writing.tensor_fp8, input_scale=np.array(0.02, F32))
TRANSFORMERS_STATIC_FP8 = functools.partial(
    writing.tensor_fp8, activation_scale=np.array(0.02, F32)
)


pytestmark = pytest.mark.usefixtures("small_slabs")


def written(folder, encode, settings, config=CONFIG):
    """Returns the floats that the checkpoint stands for."""
    stored, floats = layer_tensors(config, encode)
    save(folder, config_fields(config) | {"quantization_config": settings}, stored)
    return floats


def groups(*listed):
    named = {f"group_{i}": group for i, group in enumerate(listed)}
    return {"quant_method": "compressed-tensors", "config_groups": named}


def group(*targets, kind="float", **inputs):
    eight = {"num_bits": 8, "type": kind}
    activations = eight | inputs if inputs else None
    return {"targets": list(targets), "weights": eight, "input_activations": activations}


def quark(everywhere, by_pattern=None):
    """Each argument gives the dtype of static activations, or None for floats."""

    def settings(dtype):
        return {"input_tensors": dtype and {"dtype": dtype, "is_dynamic": False}, "weight": [{}]}

    layers = {pattern: settings(dtype) for pattern, dtype in (by_pattern or {}).items()}
    return {"global_quant_config": settings(everywhere), "layer_quant_config": layers}


def rotation(location, *targets, **others):
    use = {"targets": list(targets), "location": location, **others}
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": [use]}}}}


def inputs_of(projection):
    if projection.quantizer is None:
        return "floats"
    return "dynamic" if projection.quantizer.affine is None else "static"


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": {"a": FP4_GROUP}},
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "fp8", "weight_block_size": [1, 32]},
        {"bits": 4},
        rotation("weight_input", "Linear"),
        rotation("input", "re:.*down_proj$"),
        rotation("input", "Linear", ignore=["re:.*self_attn.*"]),
    ],
    ids=str,
)
def test_floats_load_under_any_method(tmp_path, settings):
    floats = written(tmp_path, writing.plain, settings)
    assert_same_bytes(mla.load_layer(tmp_path, 0), mla.make_weights(CONFIG, **floats))


@pytest.mark.parametrize(
    "settings", [rotation("input", "Linear"), rotation("q_attn", "DeepseekV3Attention")], ids=str
)
def test_floats_that_need_rotated_activations_are_refused(tmp_path, settings):
    written(tmp_path, writing.plain, settings)
    with pytest.raises(ValueError, match=r"transform_config \(R\) rotates the activations of"):
        mla.load_layer(tmp_path, 0)


def modelopt_blocks(rng, shape):
    parts, weight = writing.fp8_blocks(rng, shape, "weight_scale")
    return parts | {"weight_scale": parts["weight_scale"][:, None, :, None]}, weight


@pytest.mark.parametrize(
    ("encode", "settings", "kind", "limit"),
    [
        (writing.fp8_blocks, {"quant_method": "w4afp8"}, "floats", None),
        (writing.fp8_blocks, None, "floats", None),
        (
            writing.fp8_blocks,
            writing.FP8_SETTINGS | {"config_groups": {"a": FP4_GROUP}},
            "floats",
            None,
        ),
        (modelopt_blocks, {"quant_method": "modelopt"}, "floats", None),
        (STATIC_FP8, {"quant_method": "fp8", "activation_scheme": "static"}, "static", "fp8"),
        (STATIC_FP8, None, "static", "fp8"),
        (STATIC_FP8, {"quant_method": "fp8", "activation_scheme": "dynamic"}, "dynamic", "fp8"),
        (writing.tensor_fp8, {"quant_method": "fp8"}, "dynamic", "fp8"),
        (writing.channel_fp8, {"quant_method": "fbgemm_fp8"}, "dynamic", "fp8"),
        (writing.channel_fp8, groups(FP4_GROUP, group("Linear")), "floats", None),
        (writing.tensor_fp8, quark(None), "floats", None),
        (STATIC_FP8, quark(None, {"*self_attn*": "fp8_e4m3"}), "static", "fp8"),
        (writing.tensor_fp8, quark("fp4", {"*self_attn*": None}), "floats", None),
        (TRANSFORMERS_STATIC_FP8, {"activation_scheme": "static"}, "static", "fp8"),
        (writing.channel_int8, groups(group("Linear", kind="int")), "floats", None),
    ],
)
def test_8_bit_weights_stay_8_bit(tmp_path, encode, settings, kind, limit):
    floats = written(tmp_path, encode, settings)
    weights = mla.load_layer(tmp_path, 0, dtype=F32)
    for projection in (*weights.down.projections, *weights.up.projections):
        assert (projection.weight.itemsize, inputs_of(projection)) == (1, kind)
    assert worst_error(weights, floats) < LIMITS[limit]
    assert worst_error(mla.load_layer(tmp_path, 0, quant="float", dtype=F32), floats) < LIMITS[None]


def test_a_static_scale_is_the_one_that_is_stored(tmp_path):
    written(tmp_path, STATIC_FP8, {"quant_method": "fp8", "activation_scheme": "static"})
    assert mla.load_layer(tmp_path, 0).down.kv_down.quantizer.affine.tolist() == [
        [F32.type(0.02), 0]
    ]
    written(tmp_path, writing.tensor_fp8, {"quant_method": "fp8", "activation_scheme": "static"})
    with pytest.raises(ValueError, match="has no tensor .*q_a_proj.input_scale"):
        mla.load_layer(tmp_path, 0)


def test_weights_alone_keep_their_codes_when_activations_are_to_be_quantised(tmp_path):
    written(tmp_path, writing.channel_fp8, groups(group("Linear")))
    alone, both = (mla.load_layer(tmp_path, 0, quant=quant) for quant in (None, "fp8"))
    assert inputs_of(both.down.kv_down) == "dynamic"
    assert_same_bytes(both, alone)


@pytest.mark.parametrize(
    "target",
    [
        r"re:.*attn.*(fused_wqa_wkv|wq_b)$",
        r"re:.*self_attn\.(q_a_proj|q_b_proj|kv_proj)$",
        r"re:model\.layers\.0\.attn\.(wq_a|wq_b|wkv)",
    ],
)
def test_targets_in_another_librarys_names(tmp_path, target):
    """The other group would quantise activations."""
    stored, floats = layer_tensors(SMALL_V4, writing.channel_fp8, "layers.0.attn.")
    fields = config_fields(SMALL_V4) | {"compress_ratios": [0, 0]}
    fields["quantization_config"] = groups(group("Linear", dynamic=True), group(target))
    save(tmp_path, fields, writing.renamed_as_deepseek(stored))
    assert worst_error(mla.load_layer(tmp_path, 0), floats) < LIMITS[None]


@pytest.mark.parametrize("target", ["re:.*kv_a_proj_with_mqa$", "re:.*(kv_a_proj.*|wq_b)$"])
def test_a_pattern_for_one_projection_takes_no_other(tmp_path, target):
    written(tmp_path, STATIC_FP8, groups(group("Linear", dynamic=False), group(target)))
    weights = mla.load_layer(tmp_path, 0)
    projections = weights.down.kv_down, weights.down.q_down, weights.up.q_nope_up
    assert list(map(inputs_of, projections)) == ["floats", "static", "static"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (quark("uint8"), "input_tensors of dtype 'uint8', expected its weight's 'int8'"),
        (groups(group("Linear", kind="int", num_bits=4)), r"num_bits and type \(4, 'int'\)"),
    ],
)
def test_activations_of_another_type_than_the_weights(tmp_path, settings, message):
    written(tmp_path, writing.channel_int8, settings)
    with pytest.raises(ValueError, match=message):
        mla.load_layer(tmp_path, 0)


def test_targets_in_unknown_names_matter_only_if_the_groups_differ(tmp_path):
    floats = written(tmp_path, writing.channel_fp8, groups(group("re:.*mixer"), FP4_GROUP))
    assert worst_error(mla.load_layer(tmp_path, 0, dtype=F32), floats) < LIMITS[None]
    written(tmp_path, writing.channel_fp8, groups(group("mixer"), group("other", dynamic=True)))
    with pytest.raises(
        ValueError, match="none of the config_groups .* targets it, and they differ"
    ):
        mla.load_layer(tmp_path, 0)


@pytest.mark.parametrize("modelopt", [True, False], ids=["modelopt", "compressed-tensors"])
def test_nvfp4_is_dequantised(tmp_path, modelopt):
    floats = written(tmp_path, functools.partial(writing.nvfp4, modelopt=modelopt), None)
    assert worst_error(mla.load_layer(tmp_path, 0, dtype=F32), floats) < LIMITS[None]
    for quant, dtype, limit in ((None, BF16, 6e-3), ("int8", INT8, 0.03)):
        weights = mla.load_layer(tmp_path, 0, quant=quant)
        assert weights.output.weight.dtype == dtype
        assert worst_error(weights, floats) < limit


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("weight_scale", np.full((144, 17), np.nan, FP8), "weight_scale in .* holds NaN"),
        ("weight_scale", np.ones((144, 8), FP8), r"weight_scale in .* shape \(144, 8\)"),
        ("weight_scale_2", np.zeros((), F32), "weight_scale_2 is 0.0, expected a positive"),
        ("pre_quant_scale", np.ones(272, F32), r"has the tensors \['pre_quant_scale'\]"),
    ],
)
def test_damaged_nvfp4(tmp_path, part, value, message):
    stored = layer_tensors(CONFIG, writing.nvfp4)[0] | {f"{ATTENTION}q_a_proj.{part}": value}
    with pytest.raises(ValueError, match=message):
        mla.load_layer(save(tmp_path, config_fields(CONFIG), stored), 0)


def test_a_checkpoint_without_rope(tmp_path):
    config = changed(CONFIG, model_type="glm_moe_dsa", qk_rope_head_dim=0, rope_scaling=None)
    stored, floats = layer_tensors(config, writing.plain)
    save(tmp_path, config_fields(config) | {"rope_theta": None}, stored)
    weights = mla.load_layer(tmp_path, 0)
    assert weights.config == config
    assert_same_bytes(weights, mla.make_weights(config, **floats))


def ones(dtype, *shape):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("parts", "settings", "name"),
    [
        (
            {"qweight": ones(np.int32, 256, 16), "scales": ones(F32, 2, 128)},
            {"quant_method": "awq"},
            r"packed integers, as AWQ and GPTQ store them \(quant_method is 'awq'\)",
        ),
        (
            {"weight_packed": ones(np.int32, 128, 32), "weight_scale": ones(BF16, 128, 8)},
            None,
            "the packed integers of compressed-tensors",
        ),
        (
            {"weight_packed": ones(np.uint8, 128, 128), "weight_scale": ones(np.uint8, 128, 8)},
            None,
            "MXFP4",
        ),
        (
            {"weight": ones(np.uint8, 128, 128), "weight_scale": ones(np.uint8, 128, 8)},
            None,
            "MXFP4",
        ),
        (
            {"weight": ones(INT8, 128, 128), "scale": ones(jnp.float8_e8m0fnu, 128, 8)},
            None,
            "MXFP4",
        ),
        ({"weight": ones(INT8, 128, 128), "weight_scale": ones(F32, 128, 2)}, None, "4-bit codes"),
        (
            {"weight": ones(np.uint8, 64, 256), "weight_scale": ones(F32, 128, 2)},
            None,
            "4-bit codes",
        ),
        ({"weight": ones(np.int32, 256, 16)}, None, "integers packed into 32-bit words"),
        (
            {"weight": ones(np.uint8, 16384, 1), "weight.absmax": ones(F32, 512)},
            None,
            "bitsandbytes' 4 bits",
        ),
        (
            {"weight": ones(INT8, 64, 256), "weight_offset": ones(F32, 128, 1)},
            {"model_quant_type": "W4A8", f"{ATTENTION}q_a_proj.weight": "W4A8_DYNAMIC"},
            "msmodelslim's W4A8_DYNAMIC",
        ),
    ],
)
def test_a_format_that_we_do_not_read_is_named(tmp_path, parts, settings, name):
    stored, module = layer_tensors(SMALL_V3, writing.plain)[0], f"{ATTENTION}q_a_proj"
    del stored[f"{module}.weight"]
    stored |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
    save(tmp_path, config_fields(SMALL_V3) | {"quantization_config": settings}, stored)
    with pytest.raises(ValueError, match=f"{module} is stored as {name}"):
        mla.load_layer(tmp_path, 0)
