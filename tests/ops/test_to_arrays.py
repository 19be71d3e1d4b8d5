"""`to_arrays`, and `make_weights` from a trainer's arrays."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.models.presets import PRESETS
from pallas_kernels.common.records import nbytes
from tests.shapes import V3, spec, weight_shapes
from tests.support import BF16, F32, SMALL_V3, assert_same_bytes, changed, sampled
from tests.weights import FAMILIES, KINDS, assert_same_weights, float_arrays, stack, weights_of


@sampled(len(KINDS), kind=KINDS, family=FAMILIES)
def test_make_weights_undoes_it(family, kind):
    weights = weights_of(family, kind)
    assert_same_weights(mla.make_weights(weights.config, **weights.to_arrays()), weights)


@sampled(3, kind=KINDS[::-1], family=["v4 ratio 4", "sparse", "longrope"])
def test_and_so_it_does_for_a_stack(family, kind):
    weights = stack([weights_of(family, kind, seed) for seed in range(2)])
    assert_same_weights(mla.make_weights(weights.config, **weights.to_arrays()), weights)


@pytest.mark.parametrize("family", FAMILIES)
def test_floats_come_back_as_they_were_given(family):
    arrays = float_arrays(FAMILIES[family], extras=True)
    got = mla.make_weights(FAMILIES[family], **arrays).to_arrays()
    assert got.keys() == arrays.keys()
    assert_same_bytes(got, arrays)


@pytest.mark.parametrize(("quant", "limit"), [("int8", 0.01), ("fp8_block", 0.04), ("mxfp8", 0.04)])
def test_a_stack_in_8_bits_is_its_layers_and_can_be_seen_in_floats(quant, limit):
    config = FAMILIES["sparse"]
    arrays, options = float_arrays(config, layers=(2,), extras=True), dict(quant=quant, dtype=BF16)
    weights = mla.make_weights(config, kv_scale=[0.5, 2], **options, **arrays)
    layers = [
        mla.make_weights(config, kv_scale=scale, **options, **{n: a[i] for n, a in arrays.items()})
        for i, scale in enumerate([0.5, 2])
    ]
    assert_same_weights(weights, stack(layers))
    assert isinstance(weights.to_arrays()["q_b_proj"], mla.Projection)
    floats = weights.to_arrays(F32)
    assert floats.pop("kv_scale").tolist() == [0.5, 2] and floats.keys() == arrays.keys()
    for name, want in arrays.items():
        assert np.linalg.norm(floats[name] - want) < limit * np.linalg.norm(want), name


def test_codes_come_from_the_floats_before_they_are_narrowed():
    arrays = float_arrays(SMALL_V3)
    got = mla.make_weights(SMALL_V3, quant="int8", dtype=BF16, **arrays).to_arrays()
    assert_same_bytes(got["q_a_proj"], mla.quantize(arrays["q_a_proj"], "int8"))
    assert_same_bytes(got["kv_b_proj"], arrays["kv_b_proj"].astype(BF16))
    assert got["kv_a_layernorm"].dtype == F32


@pytest.mark.parametrize("quant", [None, "fp8_block"])
def test_float32_arrays_give_the_weights_that_the_kernels_take(quant):
    """They have the very form for which tests/compile compiles the layer."""
    arrays = jax.eval_shape(lambda weights: weights.to_arrays(F32), weight_shapes(V3, None))
    arrays = {name: spec((4, *like.shape), F32) for name, like in arrays.items()}

    def make(arrays):
        return mla.make_weights(V3, quant=quant, dtype=BF16, **arrays)

    weights = jax.eval_shape(make, arrays)
    want = jax.tree.map(lambda like: spec((4, *like.shape), like.dtype), weight_shapes(V3, quant))
    assert jax.tree.flatten(weights) == jax.tree.flatten(want)


def test_a_stack_s_temporaries_are_one_layer_s():
    def temporaries(layers):
        arrays = {n: spec((layers, *a.shape), F32) for n, a in float_arrays(SMALL_V3).items()}
        make = jax.jit(lambda arrays: mla.make_weights(SMALL_V3, quant="fp8_block", **arrays))
        program = make.lower(arrays).compile()
        return program.memory_analysis().temp_size_in_bytes, nbytes(arrays)

    (few, _), (many, given) = temporaries(2), temporaries(64)
    assert many - few < given / 4  # A CPU holds the codes twice.


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(kv_a_layernorm=np.ones(128)), ValueError, r"has shape \(128,\), .* axis of 2 layers"),
        (dict(o_proj=np.ones((2, 256, 95))), ValueError, r"o_proj has shape \(256, 95\), expected"),
        (dict(kv_scale=[1, 2, 3]), ValueError, "kv_scale has 3 values, expected 1 or 2"),
        (dict(dtype=jnp.int8), TypeError, "dtype is int8, expected bfloat16"),
        (dict(parallel="model"), TypeError, "parallel must be a Parallel"),
        (dict(o_proj=None, o_proj_bias=np.ones((2, 256))), ValueError, r"missing .*'o_proj'"),
        (dict(kv_b_proj_bias=np.ones((2, 240))), ValueError, "kv_b_proj has a bias, expected none"),
    ],
)
def test_bad_stacks(changes, error, message):
    with pytest.raises(error, match=message):
        mla.make_weights(SMALL_V3, **float_arrays(SMALL_V3, layers=(2,)) | changes)


@pytest.mark.parametrize("layers", [(), (2,)])
def test_arrays_in_host_memory(layers):
    arrays = float_arrays(SMALL_V3, layers=layers)
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    got = mla.make_weights(SMALL_V3, **jax.device_put(arrays, host))
    assert_same_weights(got, mla.make_weights(SMALL_V3, **arrays))
    assert {array.sharding.memory_kind for array in jax.tree.leaves(got)} == {"device"}


def test_two_biases_are_refused():
    arrays = float_arrays(SMALL_V3, extras=True)
    arrays["o_proj"] = mla.quantize(arrays["o_proj"], "int8", bias=arrays["o_proj_bias"])
    with pytest.raises(ValueError, match="o_proj_bias was given, but o_proj has a bias already"):
        mla.make_weights(SMALL_V3, **arrays)


def test_a_config_survives_json():
    from_numpy = changed(SMALL_V3, rope_theta=np.float32(5e4), hidden_size=np.int64(64))
    for config in (*PRESETS.values(), *FAMILIES.values(), from_numpy):
        again = mla.Config(**json.loads(json.dumps(dataclasses.asdict(config))))
        assert again == config and hash(again) == hash(config)
