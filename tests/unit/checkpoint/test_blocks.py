"""MXFP8, and blocks of other sizes than 128 x 128."""

import functools

import numpy as np
import pytest

import mla_jax as mla
from tests.support import BF16, F32, FP8, INT8, assert_same_bytes
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.values import CONFIG, worst_error
from tests.unit.checkpoint.writing import ATTENTION, E8M0, config_fields, layer_tensors, save

pytestmark = pytest.mark.usefixtures("small_slabs")
MX_GROUP = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}
COMPRESSED_MXFP8 = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": MX_GROUP,
            "input_activations": MX_GROUP | {"dynamic": True},
        }
    },
}


def in_blocks(rng, shape, block, codes=FP8, scales=F32, part="weight_scale"):
    stored = (rng.standard_normal(shape, F32) * 30).astype(codes)
    grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    scale = 2 ** rng.uniform(-1.5, 1.5, grid) / 30 / shape[1] ** 0.5
    scale = scale.astype(E8M0 if scales == np.uint8 else scales)
    spread = np.kron(scale.astype(F32), np.ones(block, F32))[: shape[0], : shape[1]]
    return {"weight": stored, part: scale.view(scales)}, stored.astype(F32) * spread


def saved(folder, settings, **encoding):
    stored, floats = layer_tensors(CONFIG, functools.partial(in_blocks, **encoding))
    return save(folder, config_fields(CONFIG) | {"quantization_config": settings}, stored), floats


def declaring(block):
    return {"quant_method": "fp8", "weight_block_size": list(block)}


@pytest.mark.parametrize(
    ("settings", "encoding", "kept"),
    [
        (COMPRESSED_MXFP8, dict(block=(1, 32), scales=np.uint8), 32),
        ({"quant_method": "mxfp8"}, dict(block=(1, 32), scales=E8M0, part="weight_scale_inv"), 32),
        (declaring((32, 32)), dict(block=(32, 32), scales=E8M0, part="scale"), 32),
        (declaring((1, 128)), dict(block=(1, 128)), 128),
        (declaring((48, 256)), dict(block=(48, 256)), 128),
        (declaring((64, 64)), dict(block=(64, 64)), None),
        (None, dict(block=(64, 64)), None),
        (None, dict(block=(1, 16), codes=INT8), None),
        (declaring((128, 128)), dict(block=(128, 128), codes=INT8), None),
    ],
    ids=lambda value: "" if not isinstance(value, dict) else str(value.get("block", "")),
)
def test_codes_are_kept_where_a_kernel_takes_them(tmp_path, settings, encoding, kept):
    """Activations stay floats, so either way the values are exact."""
    folder, floats = saved(tmp_path, settings, **encoding)
    weights = mla.load_layer(folder, 0, dtype=F32)
    for projection in (weights.down.kv_down, weights.up.q_rope_up, weights.output):
        assert projection.weight.dtype == (FP8 if kept else F32) and projection.quantizer is None
        assert kept is None or projection.scale_block == kept
    assert worst_error(weights, floats) < 1e-5


def test_dequantised_blocks_are_bfloat16_by_default(tmp_path):
    weights = mla.load_layer(saved(tmp_path, declaring((64, 64)), block=(64, 64))[0], 0)
    assert weights.down.kv_down.weight.dtype == BF16


def test_mxfp8_by_name_keeps_the_stored_codes_and_quantises_activations(tmp_path):
    folder, floats = saved(tmp_path, COMPRESSED_MXFP8, block=(1, 32), scales=np.uint8)
    weights = mla.load_layers(folder, [0], quant="mxfp8")
    assert all(p.has_block_inputs for p in (*weights.down.projections, weights.output))
    assert_same_bytes(weights, mla.load_layers(folder, [0]))
    for quant in ("mxfp8", "fp8_block_w8a8"):
        converted = mla.load_layer(folder, 0, quant=quant)
        assert converted.output.has_microscales == (quant == "mxfp8")
        assert 0.02 < worst_error(converted, floats) < 0.08
    reader, want = mla.CheckpointReader(folder), floats["o_proj"]
    read, _ = reader.read_projection(f"{ATTENTION}o_proj", want.shape, F32)
    np.testing.assert_array_equal(read, want)


def test_floats_and_other_blocks_become_mxfp8(tmp_path):
    for name, encode in (("floats", writing.plain), ("blocks", writing.fp8_blocks)):
        stored, floats = layer_tensors(CONFIG, encode)
        folder = save(tmp_path / name, config_fields(CONFIG), stored)
        weights = mla.load_layer(folder, 0, quant="mxfp8", dtype=F32)
        assert_same_bytes(weights, mla.make_weights(CONFIG, quant="mxfp8", **floats))


@pytest.mark.parametrize(
    ("settings", "scale", "message"),
    [
        (None, np.full((144, 9), 255, np.uint8), "weight_scale in .* holds NaN or Inf"),
        (None, np.ones((3, 2), F32), r"has shape \(3, 2\), but config.json means \(2, 3\)"),
        (declaring((64, 64)), np.ones((2, 3), F32), r"has shape \(2, 3\), .* means \(3, 5\)"),
        (declaring((0, 64)), np.ones((2, 3), F32), r"blocks of \[0, 64\], expected two positive"),
    ],
)
def test_scales_that_fit_no_block(tmp_path, settings, scale, message):
    stored, module = layer_tensors(CONFIG, writing.plain)[0], f"{ATTENTION}q_a_proj"
    stored |= {f"{module}.weight": np.ones((144, 272), FP8), f"{module}.weight_scale": scale}
    save(tmp_path, config_fields(CONFIG) | {"quantization_config": settings}, stored)
    with pytest.raises(ValueError, match=message):
        mla.load_layer(tmp_path, 0)
